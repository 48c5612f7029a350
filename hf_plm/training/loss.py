"""Losses as sums, which the loop divides by the targets of a whole step."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_plm.conversation import IGNORE_INDEX

_LOGITS_PER_CHUNK = {"cpu": 2**25, "cuda": 2**28}


class Sums(NamedTuple):
    loss: torch.Tensor
    correct: torch.Tensor


def logits_loss(logits: torch.Tensor, labels: torch.Tensor) -> Sums:
    """Cross-entropy of logits [..., classes] against labels [...], leaving out −100."""
    logits, labels = logits.flatten(0, -2), labels.flatten()
    loss = nn.functional.cross_entropy(logits.float(), labels, ignore_index=IGNORE_INDEX, reduction="sum")
    return Sums(loss, (logits.argmax(-1) == labels).sum())


def head_loss(hidden: torch.Tensor, head: nn.Module, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed cross-entropy of `head(hidden)` and its likeliest tokens, with only one chunk of logits at a time."""
    weight: Any = head.weight
    rows = max(_LOGITS_PER_CHUNK.get(hidden.device.type, 2**25) // weight.shape[0], 1)
    if type(head) is nn.Linear and head.bias is None:
        return _HeadLoss.apply(hidden, weight, labels, rows, torch.is_grad_enabled())

    # A head with an adapter or a bias must be called; its logits are then computed again in the backward pass.
    def chunk_loss(states: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = head(states)
        return logits_loss(logits, targets).loss, logits.argmax(-1)

    chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
    losses, predictions = zip(*(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.stack(losses).sum(), torch.cat(predictions)


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients in the forward pass, while its logits are at hand.

    torch's `linear_cross_entropy` does the same, but gives no predictions, so accuracy would cost a second pass.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, rows: int, training: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        exact = torch.promote_types(dtype, torch.float32)
        for_hidden, for_weight = (training and needed for needed in ctx.needs_input_grad[:2])
        hidden_gradient = torch.empty_like(hidden) if for_hidden else None
        weight_gradient = torch.zeros_like(weight, dtype=exact) if for_weight else None
        loss = hidden.new_zeros((), dtype=exact)
        predictions = torch.empty_like(labels)
        with torch.autocast(device, enabled=False):
            matrix = weight.to(dtype)
            for start in range(0, len(labels), rows):
                chunk = slice(start, start + rows)
                states, targets = hidden[chunk].to(dtype), labels[chunk, None]
                logits = (states @ matrix.T).to(exact)
                highest, predictions[chunk] = logits.max(1)
                right = logits.gather(1, targets)[:, 0]
                # In place from here on: one buffer holds logits, then odds, then the gradient.
                total = logits.sub_(highest[:, None]).exp_().sum(1)
                loss += (total.log() + highest - right).sum()
                if not (for_hidden or for_weight):
                    continue
                logits.div_(total[:, None]).scatter_add_(1, targets, torch.full_like(right[:, None], -1))
                gradient = logits.to(dtype)
                if hidden_gradient is not None:
                    hidden_gradient[chunk] = gradient @ matrix
                if weight_gradient is not None and dtype == exact:
                    weight_gradient.addmm_(gradient.T, states)
                elif weight_gradient is not None:
                    weight_gradient += gradient.T @ states
        ctx.save_for_backward(hidden_gradient, weight_gradient)
        ctx.mark_non_differentiable(predictions)
        return loss, predictions

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), None, None, None
