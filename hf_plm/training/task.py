"""What a recipe hands the loop, and what the loop hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from hf_plm.batching.loader import Feed
from hf_plm.training.loss import Sums

Loss = Callable[[Any, dict[str, Any], dict[str, Any]], Sums]  # takes the model, and a microbatch's inputs and targets


@dataclass
class Job:
    model: Any  # a transformers model, or a peft one around it
    processor: Any  # saved beside it
    loss: Loss
    feed: Feed
    eval_feed: Feed | None
    starting_weights: str  # their digest; a resumed run must have the same
    identity: dict[str, Any] = field(default_factory=dict)  # of the data; likewise
    rate_of: Callable[[str], float | None] = lambda parameter_name: None  # where it is not the common rate
    sample_answers: Callable[[], list[dict[str, str]]] = list  # each with origin, prediction and expected


@dataclass
class TrainResult:
    """`metrics` holds the last step's and the last evaluation's. An `interrupted` run saved a checkpoint to resume."""

    output_dir: Path | None
    steps: int
    metrics: dict[str, Any] = field(default_factory=dict)
    interrupted: int = 0  # the signal


class Objective(nn.Module):
    """The model and its loss as one module, so that DDP and FSDP see the whole computation."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self._loss = loss
        # FSDP shards by these classes: those of repeated blocks, which timm's models do not declare.
        stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module))
        self._no_split_modules = sorted({type(stack[0]).__name__ for stack in stacks if list(stack[0].children())})

    def forward(self, inputs: dict[str, Any], targets: dict[str, Any]) -> Sums:
        return self._loss(self.model, inputs, targets)
