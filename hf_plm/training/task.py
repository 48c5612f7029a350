"""What a task hands the loop, and what the loop hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, Protocol

from torch import nn
from transformers import PreTrainedModel

from hf_plm.batching.loader import B, StepLoader
from hf_plm.storage import JsonDict
from hf_plm.training.loss import LossOutput
from hf_plm.training.model_setup import Checkpointing


class Processor(Protocol):
    """A `PLMProcessor`, a tokenizer or an image processor."""

    def save_pretrained(self, folder: Path, /) -> object: ...


class SampleAnswer(NamedTuple):
    origin: str
    prediction: str
    expected: str


@dataclass(kw_only=True)
class Task(Generic[B]):
    """Everything that differs from one kind of training to another. `B` is the type of its microbatches."""

    model: PreTrainedModel  # or a peft model around one
    processor: Processor  # saved beside it
    loss: Callable[[nn.Module, B], LossOutput]
    train_loader: StepLoader[B]
    eval_loader: StepLoader[B] | None = None
    pipeline_tag: str  # for the model card

    # A resumed run must have the same of these.
    model_fingerprint: str  # of the starting weights
    data_fingerprints: JsonDict = field(default_factory=dict)  # by `StateKey`

    base_fingerprint: str = ""  # of the weights under an adapter
    checkpointing: Checkpointing | None = None  # what the task chose, if `activation_checkpointing` is not set
    learning_rate_for: Callable[[str], float | None] = lambda parameter_name: None  # None is the common rate
    sample_answers: Callable[[], list[SampleAnswer]] = list


@dataclass
class TrainResult:
    """What `train` returns.

    Args:
        output_dir (`Path` or `None`): Where the run is; `None` for a dry run.
        steps (`int`): The steps done.
        metrics (`dict`): Those of the last step and the last evaluation.
        interrupted (`int`): The number of the signal that stopped the run after it saved a checkpoint, or 0.
    """

    output_dir: Path | None
    steps: int
    metrics: JsonDict = field(default_factory=dict)
    interrupted: int = 0


class ModelWithLoss(nn.Module, Generic[B]):
    """The model and its loss as one module, so that DDP and FSDP see the whole computation."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, B], LossOutput]) -> None:
        super().__init__()
        self.model = model
        self._loss = loss

    def forward(self, batch: B) -> LossOutput:
        output = self._loss(self.model, batch)
        if output.count != batch.num_targets:  # The gradients would be scaled wrongly.
            raise RuntimeError(f"The loss counts {output.count} targets, but its batch says {batch.num_targets}.")
        return output
