"""A model that the caller gives to `train`, and uses afterwards."""

from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel

from hf_plm.config.train import TrainConfig
from hf_plm.models.adapters import has_adapter
from hf_plm.models.devices import DTYPES
from hf_plm.models.quantization import quantizable_layers, rounded_weight
from hf_plm.run_folder import ADAPTER_FOLDER
from hf_plm.training.checkpoint import load_weights


class LentModel:
    """It comes back as the model that was trained, in the saved dtype; or, after an error or a dry run, in its own.

    It is frozen as it came, so that a later run does not inherit `freeze`.
    """

    def __init__(self, model: PreTrainedModel, config: TrainConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._model, self._config, self._device, self._dtype = model, config, device, dtype
        self.wrapped = model  # with any adapter, once the task has added one
        self._frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def load(self, run: Path) -> None:
        """Take the weights of a run that had finished before."""
        for parameter in self.wrapped.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        load_weights(self.wrapped, run / ADAPTER_FOLDER if has_adapter(self.wrapped) else run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        is_saved = not (error or self._config.is_dry_run)
        if is_saved and self._config.load_in_4bit:
            for layer in quantizable_layers(self._model).values():
                layer.weight.data = rounded_weight(layer, self._device, self._dtype)
        saved_dtype = DTYPES[self._config.save_dtype] if is_saved else None
        if has_adapter(self.wrapped):
            for parameter in self.wrapped.parameters():  # Not `to`, which would round the rotary embeddings too.
                if not parameter.requires_grad:
                    parameter.data = parameter.data.to(saved_dtype or torch.float32)
            self.wrapped.merge_and_unload()
        for name, parameter in self._model.named_parameters():
            parameter.data = parameter.data.to(saved_dtype or self._dtypes.get(name, parameter.dtype))
            parameter.requires_grad_(name not in self._frozen)
