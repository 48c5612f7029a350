"""MaskGIT's iterative decoding, over any masked model."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from transformers import LogitsProcessor, PreTrainedTokenizerBase, TopKLogitsWarper, TopPLogitsWarper

from hf_plm.decoding.schedules import continue_schedule, cosine_schedule, linear_temp_schedule
from hf_plm.errors import UsageError, quoted, require_at_least, require_choice

_GREEDY_BELOW = 1e-6


@torch.no_grad()
def masked_decode(
    model: torch.nn.Module,
    input_ids: torch.Tensor,
    tokenizer: PreTrainedTokenizerBase,
    *,
    attention_mask: torch.Tensor | None = None,
    num_steps: int = 8,
    schedule: Callable[[int, int], ArrayLike] = cosine_schedule,
    temperature: float | Callable[[np.ndarray], ArrayLike] = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    order: str = "confidence",
    already_filled: int | Sequence[int] = 0,
    seed: int = 0,
) -> torch.Tensor:
    """Replace every mask token with an ordinary one, a few at a time.

    Each step predicts all masked positions, samples them, and keeps as many as the schedule says.

    Args:
        model (`torch.nn.Module`): A masked language model.
        input_ids (`torch.Tensor`): Ids of shape `(batch, length)`.
        tokenizer (`PreTrainedTokenizerBase`): The model's tokenizer.
        attention_mask (`torch.Tensor`, *optional*): 1 for real tokens. By default, padding is found by its id.
        num_steps (`int`, *optional*, defaults to 8): The number of steps.
        schedule (`Callable`, *optional*, defaults to `cosine_schedule`):
            Given `num_steps` and a row's number of masks, it returns how many each step reveals.
        temperature (`float` or `Callable`, *optional*, defaults to 1.0):
            The start of a `linear_temp_schedule`, or a function of a row's token schedule.
        top_k (`int`, *optional*): Sample among this many of the likeliest tokens.
        top_p (`float`, *optional*): Sample among the likeliest tokens that add up to this probability.
        order (`str`, *optional*, defaults to `"confidence"`): Keep the most confident first or, with `"random"`, any.
        already_filled (`int` or `Sequence[int]`, *optional*, defaults to 0):
            For each row, the tokens that an earlier call revealed, so that the schedule goes on from there.
        seed (`int`, *optional*, defaults to 0): Decides what is sampled.

    Returns:
        `torch.Tensor`: A copy of `input_ids` with no mask left.
    """
    require_choice("order", order, ("confidence", "random"))
    require_at_least(1, top_k=top_k)
    if top_p is not None and not 0 < top_p <= 1:
        raise UsageError(f"top_p is {top_p}. It must be above 0, and at most 1.")
    if tokenizer.mask_token_id is None or input_ids.ndim != 2:
        raise UsageError(
            f"The mask token is {tokenizer.mask_token} and the ids' shape {list(input_ids.shape)}. "
            "Give a masked model's tokenizer, and ids of [batch, length]."
        )
    ids = input_ids.clone()
    if attention_mask is None:
        attention_mask = (
            torch.ones_like(ids) if tokenizer.pad_token_id is None else (ids != tokenizer.pad_token_id).long()
        )
    masked = (ids == tokenizer.mask_token_id) & attention_mask.bool()
    filled = np.broadcast_to(already_filled, len(ids)).tolist()
    plans = [
        _plan(masks, done, num_steps, schedule, temperature)
        for masks, done in zip(masked.sum(1).tolist(), filled, strict=True)
    ]
    # A generator for each row, so that its result does not depend on the masks of its neighbours.
    generators = [
        torch.Generator().manual_seed(int(np.random.SeedSequence([seed, row]).generate_state(1)[0]))
        for row in range(len(ids))
    ]
    filters: list[LogitsProcessor] = []
    if top_k:
        filters.append(TopKLogitsWarper(top_k))
    if top_p:
        filters.append(TopPLogitsWarper(top_p))
    special = sorted(
        {
            *tokenizer.all_special_ids,
            *(index for index, token in tokenizer.added_tokens_decoder.items() if token.special),
        }
    )

    was_training = model.training
    model.eval()
    try:
        for step in range(max(map(len, plans), default=0)):
            rows = [row for row, plan in enumerate(plans) if step < len(plan)]
            output = model(input_ids=ids[rows], attention_mask=attention_mask[rows])
            for row, row_logits in zip(rows, getattr(output, "logits", output), strict=True):
                positions = masked[row].nonzero()[:, 0]
                logits = row_logits[positions, : len(tokenizer)].float().cpu()
                logits[:, [index for index in special if index < logits.shape[1]]] = -torch.inf
                count, step_temperature = plans[row][step]
                tokens, confidence = _sample(logits, step_temperature, filters, generators[row])
                if order == "random":
                    confidence = torch.rand(len(tokens), generator=generators[row])
                kept = confidence.topk(count).indices
                ids[row, positions[kept]] = tokens[kept].to(ids)
                masked[row, positions[kept]] = False
    finally:
        model.train(was_training)
    return ids


def _plan(
    masks: int,
    filled: int,
    num_steps: int,
    schedule: Callable[[int, int], ArrayLike],
    temperature: float | Callable[[np.ndarray], ArrayLike],
) -> list[tuple[int, float]]:
    """How many tokens each of a row's steps reveals, and at what temperature."""
    whole = np.asarray(schedule(num_steps, masks + filled))
    temperatures = np.asarray(temperature(whole) if callable(temperature) else linear_temp_schedule(temperature, whole))
    counts = continue_schedule(whole, filled)
    if counts.sum() != masks or len(temperatures) != len(whole):
        raise UsageError(
            f"The schedule {quoted(whole.tolist())} must add up to {masks + filled} tokens, "
            "with one temperature a step."
        )
    return [
        (count, step_temperature)
        for count, step_temperature in zip(
            counts.tolist(), temperatures[len(temperatures) - len(counts) :].tolist(), strict=True
        )
        if count
    ]


def _sample(
    logits: torch.Tensor, temperature: float, filters: list[LogitsProcessor], generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each position, and the model's own probability of it, which no temperature flattens or saturates."""
    if temperature < _GREEDY_BELOW:
        tokens = logits.argmax(1, keepdim=True)
    else:
        scores = logits / temperature
        for keep_likely in filters:
            scores = keep_likely(None, scores)
        tokens = torch.multinomial(scores.softmax(1), 1, generator=generator)
    return tokens[:, 0], logits.log_softmax(1).gather(1, tokens)[:, 0]
