"""`train`: from a config to a finished run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.tracking import get_available_trackers
from transformers import PreTrainedModel

from hf_plm.batching.batch import Batch
from hf_plm.config import TrainConfig
from hf_plm.config.base import required
from hf_plm.config.shared import MASKED_LM
from hf_plm.errors import DataError, UsageError, escape, plural
from hf_plm.media.transforms import Transform
from hf_plm.models.adapters import load_adapter
from hf_plm.models.precision import DTYPES
from hf_plm.run_folder import (
    ADAPTER_FOLDER,
    latest_values,
    lock_output_dir,
    read_metrics,
    start_run,
)
from hf_plm.tasks.base import TaskContext
from hf_plm.tasks.ledger import Ledger
from hf_plm.training.checkpoint import load_weights
from hf_plm.training.distributed import (
    compute_dtype,
    launcher_asks_for_fsdp,
    main_process_first,
    on_first_rank,
    parallel_layout,
    require_same_on_all_ranks,
    start_accelerator,
    sync_errors,
)
from hf_plm.training.export import create_repository, upload_run
from hf_plm.training.failures import explain_full_disk, explain_lost_processes
from hf_plm.training.launch import hand_to_launcher, launch, should_launch
from hf_plm.training.loop import Loop
from hf_plm.training.memory import explain_out_of_memory
from hf_plm.training.metrics import Callback
from hf_plm.training.model_setup import ModelSetup, require_bitsandbytes
from hf_plm.training.resume import last_step_of, reopen, resume_point
from hf_plm.training.state import MISREAD, StateKey, TrainingState
from hf_plm.training.task import Processor, Task, TrainResult

logger = logging.getLogger(__name__)


def run(config: TrainConfig) -> int:
    result = train(config)
    hand_to_launcher(result)
    return 128 + result.interrupted if result.interrupted else 0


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
            Augmentation: a function from PIL picture to PIL picture, applied to training rows at each read.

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
    required(config.data, "data")
    if model is None:
        required(config.model, "model")
    if (model is None) != (processor is None):
        raise UsageError("Give both model and processor, or neither.")
    if not isinstance(callbacks, Sequence) or not all(callable(one) and not isinstance(one, type) for one in callbacks):
        raise UsageError(
            "callbacks must be a list of functions that take a dict. For a TrainerCallback, use PLMTrainer."
        )
    if transform and config.task == MASKED_LM:
        raise UsageError(f"transform changes pictures, and the task {MASKED_LM} has none. Leave it out.")
    if launcher_asks_for_fsdp():
        config = replace(config, fsdp=True)
    output_dir = None if config.is_dry_run else Path(required(config.output_dir, "output_dir"))
    if config.is_dry_run and config.max_memory:
        return import_module(config.task_module).estimate(config, model, processor)
    if config.load_in_4bit or config.optimizer == "adamw_8bit":
        require_bitsandbytes("load_in_4bit" if config.load_in_4bit else "The optimizer adamw_8bit")
    if should_launch(config):
        return launch("train", config, in_memory=model is not None or bool(callbacks or transform))
    if missing_trackers := set(config.report_to or ()) - {str(name) for name in get_available_trackers()}:
        names = ", ".join(sorted(missing_trackers))
        raise UsageError(f"report_to names {names}, which is no installed tracker. Install it with pip.")

    config.warn_of_idle_settings()
    trackers = {"log_with": config.report_to, "project_dir": output_dir} if output_dir else {}
    accelerator = start_accelerator("fp16" if config.auto_loss_scaling else config.precision, **trackers)
    with explain_lost_processes(), explain_full_disk(), ExitStack() as stack, explain_out_of_memory(config):
        with sync_errors():
            if output_dir and accelerator.is_main_process:
                stack.enter_context(lock_output_dir(output_dir, config))
                if config.push_to_hub:
                    create_repository(config)
        result = _train(accelerator, config, output_dir, model, processor, stack, callbacks, transform)
        with sync_errors():
            if output_dir and config.push_to_hub and accelerator.is_main_process and not result.interrupted:
                upload_run(config, output_dir)
        return result


def _train(
    accelerator: Accelerator,
    config: TrainConfig,
    output_dir: Path | None,
    model: PreTrainedModel | None,
    processor: Processor | None,
    stack: ExitStack,
    callbacks: Sequence[Callback],
    transform: Transform | None,
) -> TrainResult:
    layout = parallel_layout(accelerator, config, config.gradient_accumulation, config.seed)
    layout = replace(layout, is_sharded=config.fsdp and layout.world_size > 1)
    if config.fsdp and not layout.is_sharded:
        logger.warning("fsdp has nothing to shard among, with one rank. For several, set replication_factor.")
    settings = config.fixed_settings() | {StateKey.MICROBATCHES_PER_STEP: layout.num_slots}
    checkpoint = on_first_rank(accelerator, resume_point, output_dir) if output_dir and config.resume else None
    state = TrainingState.read(checkpoint) if checkpoint else TrainingState(settings, {})
    is_extended = checkpoint is not None and checkpoint == output_dir and state.has_other_length(settings)
    if is_extended:
        state.take_length(settings)
    if checkpoint:
        state.require_same_settings(settings, checkpoint)  # These first, because it takes no time.

    context = TaskContext(
        config=config,
        layout=layout,
        output_dir=output_dir,
        exit_stack=stack,
        checkpoint=checkpoint,
        began_in_release_1=state.began_in_release == 1,
        ledger=Ledger(output_dir, is_resuming=checkpoint is not None, skips_bad_rows=config.on_error == "skip"),
        device=accelerator.device,
        dtype=compute_dtype(accelerator),
        returns_model=model is not None and not layout.is_sharded,
        transform=transform,
    )
    if model is not None and context.returns_model:
        stack.enter_context(_restoring(model, None if config.is_dry_run else DTYPES[config.save_dtype]))
    torch.manual_seed(config.seed)
    build = import_module(config.task_module).build
    with main_process_first(accelerator), _explaining_release_1(state, checkpoint):
        task: Task[Batch] = build(context, model, processor)

    fingerprints = {
        StateKey.MODEL: task.model_fingerprint,
        StateKey.TRANSFORM: bool(transform),
        **task.data_fingerprints,
    }
    require_same_on_all_ranks(
        {
            **fingerprints,
            "the number of steps": task.train_loader.total_steps,
            "the number of held-out batches": task.eval_loader.total_steps if task.eval_loader else 0,
        }
    )
    fingerprints |= context.ledger.stored_fingerprints()
    if checkpoint:
        state.require_same_fingerprints(fingerprints, checkpoint)
        if is_extended:
            checkpoint = _reopen(accelerator, checkpoint, state, task.train_loader.total_steps)
            state = TrainingState.read(checkpoint)
        elif checkpoint == output_dir:
            accelerator.print(escape(f"The run in {output_dir} is already finished."))
            if context.returns_model and config.lora_rank:
                load_adapter(task.model, str(checkpoint / ADAPTER_FOLDER))
            elif context.returns_model:
                load_weights(task.model.float(), checkpoint)
            return TrainResult(output_dir, state.step, latest_values(read_metrics(checkpoint)))
    elif config.resume and accelerator.is_main_process:
        logger.warning("%s holds no checkpoint, so the run starts from step 0.", output_dir)
    state.settings, state.fingerprints = settings, fingerprints

    if output_dir:
        with sync_errors():
            if accelerator.is_main_process:
                start_run(output_dir, config, resumed=checkpoint is not None)
                context.ledger.write(fingerprints)
        accelerator.init_trackers("logs", {name: str(value) for name, value in config.as_dict().items()})
        for tracker in accelerator.trackers:
            stack.callback(tracker.finish)
    stack.callback(accelerator.free_memory)
    setup = ModelSetup(task.model, context.device, context.dtype)
    if context.returns_model:
        stack.callback(setup.restore)
    return Loop(accelerator, config, task, setup, layout, state, checkpoint, output_dir, callbacks).run()


def _reopen(accelerator: Accelerator, output_dir: Path, state: TrainingState, total_steps: int) -> Path:
    """The checkpoint from which a finished run goes on to its new length."""
    if total_steps <= state.step:
        raise UsageError(
            f"The run in {output_dir} has taken {plural(state.step, 'step')}, and these settings make {total_steps}. "
            "To extend it, raise training_steps or, if that is not set, epochs."
        )
    return on_first_rank(accelerator, lambda: reopen(last_step_of(output_dir, state), state.settings))


@contextmanager
def _explaining_release_1(state: TrainingState, checkpoint: Path | None) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if state.began_in_release > 1 or error.cause.startswith(("missing", "unreadable")):
            raise
        raise UsageError(f"{checkpoint} cannot be resumed: {str(error).rstrip('.')}. {MISREAD}") from None


@contextmanager
def _restoring(model: torch.nn.Module, save_dtype: torch.dtype | None) -> Iterator[None]:
    """Leave the caller's model frozen as it came, so that a later run does not inherit `freeze`.

    It ends in the saved dtype or, if nothing was saved, in its own.
    """
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    try:
        yield
        if save_dtype:
            dtypes = dict.fromkeys(dtypes, save_dtype)
    finally:
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(dtypes.get(name, parameter.dtype))
            parameter.requires_grad_(name not in frozen)
