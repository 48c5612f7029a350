"""`train`: from a config to a finished run."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError
from hf_plm.run_folder import ADAPTER, RECORD, checkpoints, latest_values, read_metrics
from hf_plm.tasks.base import RunContext
from hf_plm.training import export as output
from hf_plm.training.checkpoint import Progress, StateKey
from hf_plm.training.distributed import first_rank_first, placement, start_accelerator, together
from hf_plm.training.launch import hand_to_launcher, launch, should_launch
from hf_plm.training.loop import Loop
from hf_plm.training.memory import naming_memory_settings
from hf_plm.training.task import TrainResult
from hf_plm.training.weights import load_weights

logger = logging.getLogger(__name__)


def run(config: TrainConfig) -> int:
    result = train(config)
    hand_to_launcher(result)
    return result.interrupted and 128 + result.interrupted


def train(config: TrainConfig, *, model: Any = None, processor: Any = None) -> TrainResult:
    """Run the training that the config describes.

    A `model` and its `processor` (for other tasks, its image processor or tokenizer) may be given in place of
    `config.model`; the model is then trained in place.
    """
    config.required("data")
    if model is None:
        config.required("model")
    if (model is None) != (processor is None):
        raise UsageError("Give both model and processor, or neither.")
    folder = None if config.is_trial else Path(config.required("output_dir"))
    if should_launch(config):
        return launch("train", config, in_memory=model is not None)
    if missing_trackers := set(config.report_to or ()) - {str(name) for name in get_available_trackers()}:
        names = ", ".join(sorted(missing_trackers))
        raise UsageError(f"report_to names {names}, which is no installed tracker. Install it with pip.")

    trackers = {"log_with": config.report_to, "project_dir": folder} if folder else {}
    accelerator = start_accelerator("fp16" if config.auto_loss_scaling else config.precision, config.fsdp, **trackers)
    with ExitStack() as stack, naming_memory_settings(config):
        if folder:
            together(lambda: stack.enter_context(output.claimed(folder, config)), accelerator.is_main_process)
        return _train(accelerator, config, folder, model, processor, stack)


def _train(
    accelerator: Accelerator, config: TrainConfig, folder: Path | None, model: Any, processor: Any, stack: ExitStack
) -> TrainResult:
    place = placement(accelerator, config, config.gradient_accumulation, config.seed)
    settings = config.deciding_settings() | {StateKey.MICROBATCHES_PER_STEP: place.slots}
    checkpoint = _latest(folder) if folder and config.resume else None
    progress = Progress.read(checkpoint) if checkpoint else Progress(settings, {})
    if checkpoint:
        progress.require_same_settings(settings, checkpoint)  # These first, because it takes no time.

    recipe = import_module(f"hf_plm.tasks.{config.task.replace('conversation', 'sft').replace('-', '_')}")
    returns_model = model is not None and not accelerator.is_fsdp2
    if returns_model:
        stack.enter_context(_borrowed(model))
    context = RunContext(config, place, folder, stack, accelerator.is_fsdp2, bool(checkpoint), returns_model)
    torch.manual_seed(config.seed)
    job = first_rank_first(accelerator, lambda: recipe.build(context, model, processor))
    inputs = {StateKey.MODEL: job.starting_weights, **job.identity}
    if checkpoint:
        progress.require_same_inputs(inputs, checkpoint)
        if checkpoint == folder:
            accelerator.print(f"The run in {folder} is already finished.")
            if returns_model:
                load_weights(job.model, checkpoint / ADAPTER if config.lora_rank else checkpoint)
            return TrainResult(folder, progress.step, latest_values(read_metrics(checkpoint)))
    elif config.resume and accelerator.is_main_process:
        logger.warning("%s holds no checkpoint, so the run starts from step 0.", folder)
    progress.settings, progress.inputs = settings, inputs

    if folder:
        together(lambda: output.begin(folder, config, resumed=checkpoint is not None), accelerator.is_main_process)
        accelerator.init_trackers("logs", {name: str(value) for name, value in config.as_dict().items()})
        for tracker in accelerator.trackers:
            stack.callback(tracker.finish)
    stack.callback(accelerator.free_memory)
    return Loop(accelerator, config, job, place, progress, checkpoint, folder).run()


@contextmanager
def _borrowed(model: torch.nn.Module) -> Iterator[None]:
    """Leave the caller's model in float32, and frozen as it came, so that a later run does not inherit `freeze`."""
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    try:
        yield
    finally:
        for name, parameter in model.float().named_parameters():
            parameter.requires_grad_(name not in frozen)


def _latest(folder: Path) -> Path | None:
    """The folder itself, if its run is finished; otherwise its latest checkpoint."""
    return folder if (folder / RECORD).exists() else next(reversed(checkpoints(folder).values()), None)
