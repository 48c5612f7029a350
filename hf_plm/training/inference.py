"""Running the model in the middle of training, outside its loss, as to generate."""

from collections.abc import Callable
from typing import TypeVar

from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FSDPModule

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
