"""What the loop takes, whatever the task."""

from typing import Any, NamedTuple

import torch

from hf_plm.errors import DataError, UsageError


class Microbatch(NamedTuple):
    """`inputs` are a model's keyword arguments, with pixels still uint8; `targets` are what its task's loss needs."""

    inputs: dict[str, Any]
    targets: dict[str, Any]
    num_targets: int  # what the summed loss is divided by, once the whole step is counted
    num_tokens: int
    origins: tuple[str, ...] = ()
    errors: tuple[DataError, ...] = ()  # rows that are missing from the batch because they could not be loaded
    fatal: UsageError | None = None  # why a stream cannot go on
    shortened: int = 0  # rows of a stream that are not whole; stored rows were counted when they were prepared

    def to(self, device: torch.device) -> "Microbatch":
        def moved(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: value.to(device, non_blocking=True) if torch.is_tensor(value) else value
                for name, value in values.items()
            }

        return self._replace(inputs=moved(self.inputs), targets=moved(self.targets))
