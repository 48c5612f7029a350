"""Random input for testing a loss, in Megatron's layout, and our loss on it."""

from collections.abc import Mapping

import torch

from hf_plm.conversation import IGNORE_INDEX
from hf_plm.errors import UsageError, require_at_least
from hf_plm.training.loss import logits_loss


def get_random_microbatch(
    microbatch_size: int,
    max_sequence_length: int,
    vocab_size: int,
    seed: int,
    mask_index: int = -100,
    *,
    mask_share: float = 0.0,
) -> dict[str, dict[str, torch.Tensor]]:
    """Labels and a loss mask, [batch, sequence], and logits with the sequence first; on the GPU if there is one.

    `mask_share` of the positions are taken out of the loss, and their labels become `mask_index`.
    """
    require_at_least(1, microbatch_size=microbatch_size, max_sequence_length=max_sequence_length, vocab_size=vocab_size)
    if not 0 <= mask_share <= 1:
        raise UsageError(f"mask_share is {mask_share}. It is a share, between 0 and 1.")
    # Drawn on the CPU, so that a seed gives the same values on every machine.
    generator = torch.Generator().manual_seed(seed)
    shape = (microbatch_size, max_sequence_length)
    labels = torch.randint(vocab_size, shape, generator=generator)
    logits = torch.randn(max_sequence_length, microbatch_size, vocab_size, generator=generator)
    in_loss = torch.randperm(labels.numel(), generator=generator).view(shape) >= round(mask_share * labels.numel())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return {
        "batch": {
            "labels": labels.masked_fill(~in_loss, mask_index).to(device),
            "loss_mask": in_loss.long().to(device),
        },
        "forward_out": {"token_logits": logits.to(device)},
    }


def masked_token_loss(
    batch: Mapping[str, torch.Tensor], forward_out: Mapping[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss and the number of targets, in Megatron's layout.

    `batch` holds `labels` and `loss_mask`, [batch, sequence]; `forward_out` holds `token_logits`, sequence first.
    """
    labels = batch["labels"].masked_fill(~batch["loss_mask"].bool(), IGNORE_INDEX)
    return logits_loss(forward_out["token_logits"], labels.T).loss, (labels != IGNORE_INDEX).sum()
