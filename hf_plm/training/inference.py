"""Running the model in the middle of training, outside its loss: to generate, or as it was at step 0."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hf_plm.generation.answers import inference
from hf_plm.training.distributed import sync_errors
from hf_plm.training.failures import Watchdog

T = TypeVar("T")


class LoopRunner:
    """The loop's `Runner`. Inside `run`, ranks need not make the same number of forward passes."""

    def __init__(self, accelerator: Accelerator, model_with_loss: nn.Module, watchdog: Watchdog) -> None:
        self._accelerator, self._root, self.note_progress = accelerator, model_with_loss, watchdog.restart
        self._sharded = [module for module in model_with_loss.modules() if isinstance(module, FSDPModule)]

    def run(self, function: Callable[[], T]) -> T:
        with sync_errors(), inference(self._root), self._accelerator.autocast():
            return self._with_whole_weights(function) if self._sharded else function()

    def _with_whole_weights(self, function: Callable[[], T]) -> T:
        root, *blocks = self._sharded
        results = []

        def gathered() -> None:
            for block in blocks:
                block.set_reshard_after_forward(False, recurse=False)
                block.unshard()
            results.append(function())

        root.reshard()  # It stays gathered after an evaluation, and the weights may have been swapped since.
        try:
            self._root.call(gathered)  # type: ignore[operator]
        finally:
            for block in blocks:
                block.set_reshard_after_forward(True, recurse=False)
            for module in self._sharded:
                module.reshard()
        return results[0]


class Reference:
    """The model at step 0. Only the weights that are trained are kept, so under LoRA it is no second model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def remember(self) -> None:
        self._pairs = [(one, _local(one).clone()) for one in self._model.parameters() if one.requires_grad]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Enter this outside autocast, which keeps the weights that it has cast."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for parameter, other in self._pairs:
            own = _local(parameter)
            spare = own.clone()
            own.copy_(other)
            other.copy_(spare)


def _local(parameter: torch.Tensor) -> torch.Tensor:
    tensor = parameter.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """For a while, and in training mode too, which activation checkpointing needs."""
    rates = [
        (module, name, getattr(module, name))
        for module in model.modules()
        for name in vars(module)
        if (name == "p" and isinstance(module, nn.Dropout))
        or ("drop" in name and isinstance(getattr(module, name), float))
    ]
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    try:
        yield
    finally:
        for module, name, rate in rates:
            setattr(module, name, rate)
