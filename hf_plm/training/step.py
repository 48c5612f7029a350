"""One optimizer step, and one evaluation, with all ranks agreeing on every count and every error."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn
from tqdm.auto import tqdm

from hf_plm.batching.batch import Microbatch
from hf_plm.batching.loader import Feed, Placement
from hf_plm.errors import DataError, UsageError


def summed(accelerator: Accelerator, *values: Any) -> list[float]:
    """Each value, added up over all ranks."""
    if accelerator.num_processes == 1:
        return [float(value) for value in values]
    tensors = [torch.as_tensor(value, dtype=torch.float64, device=accelerator.device) for value in values]
    return accelerator.reduce(torch.stack(tensors), "sum").tolist()


def with_progress(accelerator: Accelerator, items: Iterable[Any], title: str, total: int) -> Iterable[Any]:
    """The items, with a bar on the first rank's terminal."""
    return tqdm(items, title, total, leave=False, delay=1, disable=None if accelerator.is_main_process else True)


def settle_bad_rows(microbatches: Iterable[Microbatch], skipped: Callable[[list[DataError]], None] | None) -> None:
    """On every rank alike, report the rows that some rank could not load or, with no way to skip, raise the first."""
    everyone = gather_object([(batch.fatal, batch.errors) for batch in microbatches])
    errors = [error for _, errors in everyone for error in errors]
    if fatal := next((fatal for fatal, _ in everyone if fatal), None):
        raise fatal
    if skipped is None:
        raise errors[0]
    skipped(errors)


def take_step(
    accelerator: Accelerator,
    objective: nn.Module,
    optimizer: Any,
    microbatches: list[Microbatch],
    num_targets: float,
    place: Placement,
    step: int,
    max_grad_norm: float,
) -> dict[str, float]:
    """Update the weights by the mean loss over `num_targets`, the count in all microbatches of all ranks."""
    losses, correct = [], []
    for slot, batch in zip(place.own_slots, microbatches, strict=True):
        if not batch.num_targets and place.ranks == 1:
            continue
        torch.manual_seed(place.seed_for(step, slot, 1))
        # Holding gradients back under FSDP would keep them unsharded.
        holds_back = slot != place.own_slots[-1] and not accelerator.is_fsdp2
        with accelerator.no_sync(objective) if holds_back else nullcontext():
            moved = batch.to(accelerator.device)
            with accelerator.autocast():
                sums = objective(moved.inputs, moved.targets)
            accelerator.backward(sums.loss * (place.ranks / num_targets))  # Ranks' gradients are averaged.
        losses.append((sums.loss.detach(), batch.origins))
        correct.append(sums.correct)

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        # AdamW passes over a missing gradient but not a zero one, and a text-only step gives either, by rank count.
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    norm = accelerator.clip_grad_norm_(objective.parameters(), max_grad_norm or math.inf)
    loss, right = summed(accelerator, sum(loss for loss, _ in losses), sum(correct))
    grad_norm = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
    # With loss scaling, overflowing gradients are expected: the step is passed over and the scale falls.
    if not math.isfinite(loss) or not (math.isfinite(grad_norm) or accelerator.scaler):
        suspects = [origins for own, origins in losses if math.isfinite(loss) or not own.isfinite()]
        rows = [row for origins in gather_object(suspects) for row in origins]
        raise UsageError(
            f"At step {step} the loss is {loss / num_targets} and the gradient norm {grad_norm}, on these rows: "
            f"{'; '.join(rows[:20])}{f' and {len(rows) - 20} more' * (len(rows) > 20)}. The weights were not updated. "
            "Look at the rows, lower learning_rate, or use a wider precision."
        )
    optimizer.step()
    optimizer.zero_grad()
    return {
        "loss": loss / num_targets,
        "accuracy": right / num_targets,
        **({"grad_norm": grad_norm} if math.isfinite(grad_norm) else {}),
    }


def evaluate(
    accelerator: Accelerator, objective: nn.Module, feed: Feed, skipped: Callable[[list[DataError]], None] | None
) -> dict[str, float]:
    """The mean loss and accuracy per target, with each row counted once."""
    totals = torch.zeros(
        2, dtype=torch.float32 if accelerator.device.type == "mps" else torch.float64, device=accelerator.device
    )
    num_targets, troubled = 0, []
    was_training = objective.training
    objective.eval()
    with torch.no_grad(), closing(feed.steps()) as steps:
        for (batch,) in with_progress(accelerator, steps, "Evaluating", feed.total_steps):
            moved = batch.to(accelerator.device)
            with accelerator.autocast():
                sums = objective(moved.inputs, moved.targets)
            totals += torch.stack([value.to(totals.dtype) for value in sums])
            num_targets += batch.num_targets
            if batch.errors:
                troubled.append(batch._replace(inputs={}, targets={}))
    objective.train(was_training)
    loss, correct, count, trouble = summed(accelerator, *totals, num_targets, len(troubled))
    if trouble:
        settle_bad_rows(troubled, skipped)
    if not count:
        raise DataError("none of the held-out rows could be loaded", "Run hf-plm check on them.")
    if not math.isfinite(loss):
        raise UsageError(
            f"The held-out loss is {loss}: the weights have diverged. Lower learning_rate, or use a wider precision."
        )
    return {"loss": loss / count, "accuracy": correct / count}
