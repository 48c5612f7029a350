"""This process among the others: its accelerator, and its share of the work."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import (
    Accelerator,
    DistributedDataParallelKwargs,
    FullyShardedDataParallelPlugin,
    InitProcessGroupKwargs,
)
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object

from hf_plm.batching.loader import Placement
from hf_plm.config import BatchConfig
from hf_plm.errors import UsageError
from hf_plm.processes import usable_cores

T = TypeVar("T")

_PATIENCE = timedelta(hours=6)  # Other ranks wait while the first prepares the data.
_MOST_WORKERS = 8


def start_accelerator(precision: str, fsdp: bool = False, **options: Any) -> Accelerator:
    has_gpu = torch.cuda.is_available()
    if precision == "auto":
        precision = (
            "fp32" if not has_gpu else "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        )
    if fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        if not has_gpu:
            raise UsageError("FSDP needs GPUs: accelerate does not shard on a CPU. Turn fsdp off.")
        options["fsdp_plugin"] = fsdp_plugin(precision)
    AcceleratorState._reset_state()  # It would refuse another precision in a process that has trained before.
    handlers: list[Any] = [DistributedDataParallelKwargs(gradient_as_bucket_view=True)]
    if has_company := int(os.environ.get("WORLD_SIZE", "1")) > 1:
        handlers.append(InitProcessGroupKwargs(backend="nccl" if has_gpu else "gloo", timeout=_PATIENCE))
    mixed_precision = "no" if precision == "fp32" else precision
    accelerator = Accelerator(
        cpu=has_company and not has_gpu, mixed_precision=mixed_precision, kwargs_handlers=handlers, **options
    )
    if precision == "fp16" and accelerator.device.type == "cpu":  # accelerate would run float32 and not say so.
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    return accelerator


def fsdp_plugin(precision: str) -> FullyShardedDataParallelPlugin:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    # With this on, transformers leaves the weights of other ranks empty.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        reshard_after_forward=True,
        cpu_ram_efficient_loading=False,
        # accelerate's own policy would also round the loss and the summed gradients.
        mixed_precision_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
    )


def placement(accelerator: Accelerator, config: BatchConfig, accumulation: int = 1, seed: int = 0) -> Placement:
    on_gpu = accelerator.device.type == "cuda"
    workers = config.num_workers
    if workers is None:
        # On a CPU the model takes far longer than loading, and needs the cores.
        cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        workers = min(max(cores - 1, 1), _MOST_WORKERS) if on_gpu else 1
    return Placement(accelerator.process_index, accelerator.num_processes, accumulation, workers, on_gpu, seed)


def together(action: Callable[[], T], acts: bool = True) -> T | None:
    """Run the action where `acts` is set, and wait. If it fails on one rank, every rank raises its error."""
    result = error = None
    try:
        result = action() if acts else None
    except (UsageError, OSError) as caught:
        error = caught
    if first := next((one for one in gather_object([error]) if one), None):
        raise error or first
    return result


def first_rank_first(accelerator: Accelerator, action: Callable[[], T]) -> T:
    """The first rank fills the caches, then the first of each other machine, if it shares none, then the rest."""
    turn = 0 if accelerator.is_main_process else 1 if accelerator.is_local_main_process else 2
    results: list[Any] = [together(action, acts=turn == now) for now in range(3)]
    return results[turn]
