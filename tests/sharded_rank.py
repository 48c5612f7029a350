"""A rank that trains with real FSDP2 over gloo. accelerate offers it only on GPUs, so its state is set by hand."""

import sys
from pathlib import Path
from unittest.mock import patch

import yaml
from accelerate import DistributedType, PartialState

from hf_plm import TrainConfig, train
from hf_plm.training.distributed import fsdp_plugin, start_accelerator


def sharding_accelerator(precision, fsdp, **options):
    if PartialState._shared_state:
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_CPU
    accelerator = start_accelerator(precision, **options)
    accelerator.state.fsdp_plugin = fsdp_plugin(precision)
    accelerator.state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
    return accelerator


if __name__ == "__main__":
    with patch("hf_plm.commands.train.start_accelerator", sharding_accelerator):
        for file in sys.argv[1:]:
            train(TrainConfig(**yaml.safe_load(Path(file).read_text())))
