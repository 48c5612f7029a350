"""`train`: from a config to a finished run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers
from transformers import PreTrainedModel

from hf_plm.config.base import required
from hf_plm.config.shared import CLASSIFICATION, CONVERSATION, MASKED_LM
from hf_plm.config.train import TrainConfig
from hf_plm.data.held_out_split import PER_SOURCE, default_eval_split
from hf_plm.errors import UsageError, require_choice
from hf_plm.extras.classification import build_classification_task
from hf_plm.extras.masked_lm import build_masked_task
from hf_plm.finetuning.build import build_conversation_task
from hf_plm.finetuning.fitting import estimate
from hf_plm.log import first_rank_speaks, get_logger, say
from hf_plm.media.transforms import Transform
from hf_plm.models.placement import ModelSetup
from hf_plm.models.quantization import require_bitsandbytes
from hf_plm.objectives.registry import objective_named
from hf_plm.processor import PLMProcessor
from hf_plm.ranks import ParallelLayout, main_process_first, on_first_rank, require_same_on_all_ranks, sync_errors
from hf_plm.runs.best import delivered_metrics
from hf_plm.runs.directory import Opening, RunDirectory, Status
from hf_plm.runs.ledger import Ledger
from hf_plm.runs.settings import (
    inherited_settings,
    stored_settings,
    with_models_box_format,
    with_own_settings,
    without_local_paths,
)
from hf_plm.runs.state import StateKey, TrainingState
from hf_plm.storage import JsonDict
from hf_plm.training.context import TaskContext
from hf_plm.training.distributed import compute_dtype, launcher_asks_for_fsdp, parallel_layout, start_accelerator
from hf_plm.training.failures import explain_full_disk, explain_lost_processes, explain_out_of_memory
from hf_plm.training.launch import hand_to_launcher, launch, should_launch
from hf_plm.training.lending import LentModel
from hf_plm.training.loop import Loop
from hf_plm.training.metrics import Callback
from hf_plm.training.optimizer import with_default_rates
from hf_plm.training.task import Processor, Task, TrainResult
from hf_plm.training.upload import open_repository, upload_run

logger = get_logger(__name__)

TASKS: dict[str, Callable[[TaskContext, Any, Any], Task[Any]]] = {
    CONVERSATION: build_conversation_task,
    CLASSIFICATION: build_classification_task,
    MASKED_LM: build_masked_task,
}
"""For each value of `task`, the function that takes the context, and the caller's model and processor, if any."""


def run(config: TrainConfig) -> int:
    result = train(config)
    hand_to_launcher(result)
    return 128 + result.interrupted if result.interrupted else 0


@first_rank_speaks()
def train(
    config: TrainConfig,
    *,
    model: PreTrainedModel | None = None,
    processor: Processor | None = None,
    callbacks: Sequence[Callback] = (),
    transform: Transform | None = None,
) -> TrainResult:
    """Run the training that a config describes.

    Args:
        config (`TrainConfig`): The settings.
        model (`PreTrainedModel`, *optional*): A model to train in place, instead of loading `config.model`.
        processor (`PLMProcessor`, *optional*): Its processor; for other tasks, its image processor or tokenizer.
        callbacks (`list[Callable]`, *optional*):
            Functions that get the metrics of each step and each evaluation as a `dict`, on the first rank. If one
            returns `True`, the run ends there, and is evaluated and saved as if it had reached its last step.
        transform (`Callable`, *optional*):
            Augmentation: a function from PIL image to PIL image, applied to training rows at each read.

    Returns:
        `TrainResult`: With `output_dir`, `steps`, `metrics` (of the last step and the last evaluation) and
        `interrupted` (the number of the signal that stopped the run, or 0).

    Raises:
        `UsageError`: For a setting that cannot work or, as `DataError`, for a bad row.

    Example:

    ```python
    >>> config = TrainConfig(
    ...     model="facebook/Perception-LM-1B", data="train.jsonl", output_dir="runs/first", lora_rank=16
    ... )
    >>> result = train(config)  # doctest: +ELLIPSIS
    Activation checkpointing: ...
    ```
    """
    config = with_own_settings(replace(config, fsdp=True) if launcher_asks_for_fsdp() else config)
    _check_call(config, model, processor, callbacks, transform)
    if config.is_dry_run and config.max_memory:
        return estimate(config, model, cast(PLMProcessor | None, processor))
    _require_libraries(config)
    if inherited := inherited_settings(config):
        say(f"Resuming with the run's own {inherited}.")
    if should_launch(config):
        return launch("train", config, in_memory=model is not None or bool(callbacks or transform))
    if not (config.resume and stored_settings(Path(config.output_dir or ""))):  # A resumed run must gain no setting.
        config = _with_held_out_split(with_models_box_format(config))
    if not config.evaluates:
        config.require_no_evaluation()
    config.warn_of_idle_settings(objective_named(config.objective).idle_settings(config))
    with explain_lost_processes(), explain_full_disk(), ExitStack() as stack, explain_out_of_memory(config):
        return _run(config, model, processor, callbacks, transform, stack)


def _run(
    config: TrainConfig,
    model: PreTrainedModel | None,
    processor: Processor | None,
    callbacks: Sequence[Callback],
    transform: Transform | None,
    stack: ExitStack,
) -> TrainResult:
    """A whole run, as each rank goes through it. A dry run has no folder."""
    run = None if config.is_dry_run else RunDirectory(Path(required(config.output_dir, "output_dir")))
    trackers = {"log_with": config.report_to, "project_dir": run.path} if run else {}
    accelerator = start_accelerator("fp16" if config.auto_loss_scaling else config.precision, **trackers)
    layout = _layout(accelerator, config)

    # Open the folder: the run is fresh, resumed, extended or finished.
    opening = Opening(Status.FRESH, TrainingState({}, {}))
    if run:
        with sync_errors():
            if accelerator.is_main_process:
                stack.enter_context(run.locked(config))
                if config.push_to_hub:
                    open_repository(config)
        opening = on_first_rank(accelerator, run.open, _fixed_settings(config, layout), config.resume)

    # Read the data and load the model.
    is_lent, dtype = model is not None and not layout.is_sharded, compute_dtype(accelerator)
    context = TaskContext(
        config=config,
        layout=layout,
        run=run,
        opening=opening,
        exit_stack=stack,
        ledger=Ledger(
            run.path if run else None,
            bool(opening.checkpoint),
            config.on_error == "skip",
            opening.state.conventions.note_on_changed_rows,
        ),
        device=accelerator.device,
        dtype=dtype,
        lent=stack.enter_context(LentModel(model, config, accelerator.device, dtype)) if is_lent else None,
        transform=transform,
    )
    torch.manual_seed(config.seed)
    with main_process_first(accelerator), context.conventions.explaining_bad_rows(opening.checkpoint):
        task = TASKS[config.task](context, model, processor)
    fingerprints = _agreed_fingerprints(context, task)

    if run and opening.status == Status.FINISHED:
        run.require_delivered_as(config, opening.state)
        say(f"The run in {run.path} is already finished.")
        if context.lent:
            context.lent.load(run.path)
        result = TrainResult(run.path, opening.state.step, delivered_metrics(run.path, opening.state))
    else:
        # Settle and record what the run is. An earlier result stays whole until here.
        if run and opening.status == Status.EXTENDED:
            opening = on_first_rank(accelerator, run.reopen, opening.state, task.train_loader.total_steps)
        if run and opening.status == Status.FRESH and config.resume:
            logger.warning("%s holds no checkpoint, so the run starts from step 0.", run.path)
        as_given = config
        if opening.checkpoint:
            config = config.with_defaults(**opening.state.rates_left_out(config.fixed_settings()))
        if config.learning_rate is None:
            config, choice = with_default_rates(config, task.objective, task.model)
            say(choice)
        opening.state.settings, opening.state.fingerprints = _fixed_settings(config, layout), fingerprints
        if run:
            on_first_rank(accelerator, lambda: run.start(as_given, opening, context.ledger.content(fingerprints)))
            _start_trackers(accelerator, config, stack)

        # Take the steps, and deliver the model.
        stack.callback(accelerator.free_memory)
        setup = ModelSetup(task.model, context.device, context.dtype)
        if context.lent:
            stack.callback(setup.restore)
        result = Loop(accelerator, config, task, setup, layout, opening, run, callbacks).run()

    with sync_errors():
        if run and config.push_to_hub and accelerator.is_main_process and not result.interrupted:
            upload_run(config, run)
    return result


def _check_call(
    config: TrainConfig, model: object, processor: object, callbacks: object, transform: Transform | None
) -> None:
    require_choice("task", config.task, TASKS)
    objective_named(config.objective).check(config)
    required(config.data, "data")
    if model is None:
        required(config.model, "model")
    if not config.is_dry_run:
        required(config.output_dir, "output_dir")
    if (model is None) != (processor is None):
        raise UsageError("Give both model and processor, or neither.")
    if not isinstance(callbacks, Sequence) or not all(callable(one) and not isinstance(one, type) for one in callbacks):
        raise UsageError(
            "callbacks must be a list of functions that take a dict. For a TrainerCallback, use PLMTrainer."
        )
    if transform and config.task == MASKED_LM:
        raise UsageError(f"transform changes images, and the task {MASKED_LM} has none. Leave it out.")


def _with_held_out_split(config: TrainConfig) -> TrainConfig:
    if config.evaluates or "eval_split" in config.given or config.is_dry_run or config.task != CONVERSATION:
        return config
    if split := default_eval_split(config):
        say(
            "Each source's own split is held out, if it has one."
            if split == PER_SOURCE
            else f"The split {split} is held out."
        )
    return config.with_defaults(eval_split=split)


def _require_libraries(config: TrainConfig) -> None:
    if config.load_in_4bit or config.optimizer == "adamw_8bit":
        require_bitsandbytes("load_in_4bit" if config.load_in_4bit else "The optimizer adamw_8bit")
    if missing_trackers := set(config.report_to or ()) - {str(name) for name in get_available_trackers()}:
        names = ", ".join(sorted(missing_trackers))
        raise UsageError(f"report_to names {names}, which is no installed tracker. Install it with pip.")


def _layout(accelerator: Accelerator, config: TrainConfig) -> ParallelLayout:
    layout = parallel_layout(accelerator, config, config.gradient_accumulation, config.seed)
    if config.fsdp and layout.world_size == 1:
        logger.warning("fsdp has nothing to shard among, with one rank. For several, set replication_factor.")
    return replace(layout, is_sharded=config.fsdp and layout.world_size > 1)


def _fixed_settings(config: TrainConfig, layout: ParallelLayout) -> JsonDict:
    return config.fixed_settings() | {StateKey.MICROBATCHES_PER_STEP: layout.num_slots}


def _start_trackers(accelerator: Accelerator, config: TrainConfig, stack: ExitStack) -> None:
    accelerator.init_trackers("logs", {name: str(one) for name, one in without_local_paths(config.as_dict()).items()})
    for tracker in accelerator.trackers:
        stack.callback(tracker.finish)


def _agreed_fingerprints(context: TaskContext, task: Task[Any]) -> JsonDict:
    """Those of the model and the data, if all ranks have the same, and so had the run that is resumed."""
    fingerprints = task.fingerprints | {StateKey.TRANSFORM: bool(context.transform)}
    eval_loader = task.held_out.loader if task.held_out else None
    require_same_on_all_ranks(
        {
            **fingerprints,
            "the number of steps": task.train_loader.total_steps,
            "the number of held-out batches": eval_loader.total_steps if eval_loader else 0,
        }
    )
    fingerprints |= context.ledger.stored_fingerprints()
    if checkpoint := context.opening.checkpoint:
        context.opening.state.require_same_fingerprints(fingerprints, checkpoint)
    return fingerprints
