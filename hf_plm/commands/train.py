"""`train`: from a config to a finished run."""

import logging
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError
from hf_plm.models.adapters import has_adapter
from hf_plm.recipes.context import RunContext
from hf_plm.runs import RECORD, checkpoints, read_metrics
from hf_plm.training import output
from hf_plm.training.checkpoint import Progress
from hf_plm.training.job import TrainResult
from hf_plm.training.launch import hand_to_launcher, launch, should_launch
from hf_plm.training.loop import Loop
from hf_plm.training.memory import naming_memory_settings
from hf_plm.training.ranks import first_rank_first, placement, start_accelerator, together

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
    folder = None if config.is_trial else Path(config.required("output_dir")).expanduser()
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
    identity = config.deciding_settings() | {"ranks × gradient_accumulation": place.slots}
    checkpoint = _latest(folder) if folder and config.resume else None
    progress = Progress.read(checkpoint) if checkpoint else Progress({})
    if checkpoint:
        progress.require_same(identity, checkpoint)  # The settings first: that takes no time.

    recipe = import_module(f"hf_plm.recipes.{config.task.replace('-', '_')}")
    context = RunContext(config, place, folder, accelerator.is_fsdp2, stack)
    torch.manual_seed(config.seed)
    job = first_rank_first(accelerator, lambda: recipe.build(context, model, processor))
    identity |= {"the model": job.starting_weights, **job.identity}
    if checkpoint:
        progress.require_same(identity, checkpoint)
        if checkpoint == folder:
            accelerator.print(f"The run in {folder} is already finished.")
            return _finished(checkpoint)
    elif config.resume and accelerator.is_main_process:
        logger.warning("%s holds no checkpoint, so the run starts from step 0.", folder)
    progress.identity = identity

    if folder:
        together(lambda: output.begin(folder, config, resumed=checkpoint is not None), accelerator.is_main_process)
        accelerator.init_trackers("logs", {name: str(value) for name, value in config.as_dict().items()})
        for tracker in accelerator.trackers:
            stack.callback(tracker.finish)
    stack.callback(accelerator.free_memory)
    if model is not None and not accelerator.is_fsdp2:
        stack.callback(_hand_back, job.model)
    return Loop(accelerator, config, job, place, progress, checkpoint, folder).run()


def _hand_back(model: Any) -> None:
    """Leave the caller's model as it came: in float32, and with no adapter layers."""
    model.float()
    if has_adapter(model):
        model.merge_and_unload().requires_grad_()


def _latest(folder: Path) -> Path | None:
    """The folder itself, if its run is finished; otherwise its latest checkpoint."""
    return folder if (folder / RECORD).exists() else next(reversed(checkpoints(folder).values()), None)


def _finished(folder: Path) -> TrainResult:
    metrics = {name: value for record in read_metrics(folder) for name, value in record.items()}
    return TrainResult(folder, Progress.read(folder).step, metrics)
