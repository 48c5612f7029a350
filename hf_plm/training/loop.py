"""The training loop. It knows no task and no metric: a `Task` brings the model, the batches and the loss."""

import math
import signal
import time
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Generic

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import nn

from hf_plm.batching.loader import B, ParallelLayout, StepLoader
from hf_plm.config import TrainConfig
from hf_plm.errors import DataError, plural
from hf_plm.models.adapters import has_adapter, load_adapter
from hf_plm.models.precision import fast_products
from hf_plm.processes import handling_signals
from hf_plm.run_folder import REJECTS_FILE
from hf_plm.storage import JsonDict
from hf_plm.training.checkpoint import load_optimizer, load_weights, prune_checkpoints, save_checkpoint
from hf_plm.training.distributed import all_reduce_sum, compute_dtype, sync_errors
from hf_plm.training.export import export_run
from hf_plm.training.failures import Watchdog
from hf_plm.training.memory import peak_memory
from hf_plm.training.metrics import MetricsLogger
from hf_plm.training.model_setup import ModelSetup
from hf_plm.training.optimizer import lr_multiplier, make_optimizer
from hf_plm.training.state import TrainingState
from hf_plm.training.step import evaluate_loss, require_sound_weights, train_step
from hf_plm.training.task import ModelWithLoss, Task, TrainResult

_FEW_STEPS = 10
_SECONDS_PER_STEP = 1800  # the default of `step_timeout`


class Loop(Generic[B]):
    """A run from `state`, whose weights and optimizer are in `checkpoint` if it is not the start.

    It writes to `output_dir`, which is None for a dry run.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        config: TrainConfig,
        task: Task[B],
        setup: ModelSetup,
        layout: ParallelLayout,
        state: TrainingState,
        checkpoint: Path | None,
        output_dir: Path | None,
    ) -> None:
        self._accelerator, self._config, self._task, self._layout = accelerator, config, task, layout
        self._state, self._output_dir = state, output_dir
        self._total_steps = task.train_loader.total_steps
        self._saved_step = state.step
        self._signal = 0
        self._num_shortened = 0
        timeout = config.step_timeout
        self._watchdog = Watchdog(_SECONDS_PER_STEP if timeout is None and layout.world_size > 1 else timeout)

        self._setup = setup
        self._num_parameters = sum(map(torch.numel, task.model.parameters()))  # before 4 bits pack them
        self._prepare(checkpoint)
        self._log = MetricsLogger(accelerator, output_dir, self._total_steps, config.log_every, state.step)
        self._on_bad_rows = partial(self._log.bad_rows, skip=config.on_error == "skip")
        self._has_trained = bool(self._optimizer.state)  # A checkpoint may be of steps in which no row loaded.

    def _prepare(self, checkpoint: Path | None) -> None:
        """Put the model on the device, and make its optimizer."""
        accelerator, config, task, layout = self._accelerator, self._config, self._task, self._layout
        if checkpoint and has_adapter(task.model):  # First, because peft cannot load into a sharded model.
            load_adapter(task.model, str(checkpoint))
        self._model_with_loss: nn.Module = ModelWithLoss(task.model, task.loss).train()
        if config.activation_checkpointing:
            self._setup.checkpoint_activations()
        elif task.checkpointing and any(task.checkpointing):
            self._setup.checkpoint_activations(task.checkpointing)
        if layout.is_sharded:
            self._setup.shard(self._model_with_loss, layout.world_size)
        else:
            self._setup.place(config.load_in_4bit)
            self._model_with_loss = accelerator.prepare(self._model_with_loss)
        optimizer = make_optimizer(task.model, config, task.learning_rate_for, accelerator.device)
        self._optimizer = accelerator.prepare(optimizer)
        if checkpoint:
            with sync_errors():
                if not has_adapter(task.model):
                    load_weights(task.model, checkpoint)
                load_optimizer(accelerator, self._optimizer, checkpoint)

    def run(self) -> TrainResult:
        state, layout = self._state, self._layout
        self._log_start()
        # Only a stream has a state, and it refuses another number of ranks.
        loader_state = state.loader_states[layout.rank] if len(state.loader_states) == layout.world_size else None
        steps = self._task.train_loader.steps(state.step, loader_state)
        with handling_signals(self._note_signal), closing(steps), self._watchdog:
            started = time.perf_counter()
            for batches in steps:
                with self._fast_products():
                    self._step(batches, started)
                if interrupted := self._after_step():
                    return TrainResult(self._output_dir, state.step, self._log.latest, interrupted)
                started = time.perf_counter()
                self._watchdog.restart()
            if not self._has_trained:
                raise DataError("no row could be loaded, so nothing was trained", "Run hf-plm check on the data.")
            metrics = self._log.latest | {"peak_memory": peak_memory(self._accelerator.device)}
            if folder := self._output_dir:
                self._optimizer.state.clear()  # to make room for merging
                require_sound_weights(self._accelerator, self._task.model, state.step)
                with self._watchdog.paused():
                    export_run(self._accelerator, self._config, self._task, self._setup, state, metrics, folder)
        self._log_end(metrics)
        return TrainResult(self._output_dir, state.step, metrics)

    def _fast_products(self) -> AbstractContextManager[object]:
        return fast_products(self._accelerator.device, compute_dtype(self._accelerator))

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:  # A second Ctrl-C does not wait for a checkpoint.
            raise KeyboardInterrupt
        self._signal = number

    def _step(self, batches: list[B], started: float) -> None:
        step, config = self._state.step, self._config
        seconds_waiting = time.perf_counter() - started
        errors = [error for batch in batches for error in batch.errors]
        fatal_errors = [batch.fatal_error for batch in batches if batch.fatal_error]
        findings = [batch.findings for batch in batches if batch.findings]
        totals = all_reduce_sum(
            self._accelerator,
            sum(batch.num_targets for batch in batches),
            sum(batch.num_tokens for batch in batches),
            sum(len(batch.origins) for batch in batches),
            sum(batch.num_shortened for batch in batches),
            len(errors),
            len(fatal_errors),
            len(findings),
        )
        num_targets, num_tokens, num_rows, num_shortened, num_errors, num_fatal_errors, num_findings = map(int, totals)
        if num_fatal_errors:
            raise gather_object(fatal_errors)[0]
        if num_errors:
            self._on_bad_rows(gather_object(errors))
        for found in gather_object(findings) if num_findings else ():
            self._log.stream_findings(found)
        self._num_shortened += num_shortened
        self._state.step += 1
        if not num_targets:  # Every row of the step was skipped.
            return
        self._has_trained = True
        multiplier = lr_multiplier(step, self._total_steps, config)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * multiplier
        metrics, grad_norm = train_step(
            self._accelerator,
            self._model_with_loss,
            self._optimizer,
            batches,
            layout=self._layout,
            step=step,
            num_targets=num_targets,
            max_grad_norm=config.max_grad_norm,
        )
        seconds = time.perf_counter() - started
        details = {"grad_norm": grad_norm} if math.isfinite(grad_norm) else {}  # JSON has no infinity.
        details |= {
            "learning_rate": config.learning_rate * multiplier,
            "rows": num_rows,
            "targets": num_targets,
            "tokens_per_second": num_tokens / seconds,
            "seconds": seconds,
            "seconds_waiting": seconds_waiting,
        }
        self._log.step(step, metrics, details)

    def _after_step(self) -> int:
        """Evaluate and save when it is time. Returns the signal, if one reached any rank."""
        step, config = self._state.step, self._config
        is_last = step == self._total_steps

        def is_due(interval: int) -> bool:
            return interval > 0 and step % interval == 0

        is_best = False
        if self._task.eval_loader and (is_last or is_due(config.eval_every)):
            with self._fast_products():
                is_best = self._evaluate(self._task.eval_loader)
        # If the last step is the best, the output holds its weights.
        if is_due(config.save_every) or (is_best and config.save_every and not is_last):
            self._save()
        sigints, sigterms = all_reduce_sum(
            self._accelerator, self._signal == signal.SIGINT, self._signal == signal.SIGTERM
        )
        if is_last or not (sigints or sigterms):
            return 0
        if folder := self._save():
            self._log.say(f"Stopped after {plural(step, 'step')}, and saved {folder}. Add --resume to go on.")
        return signal.SIGTERM if sigterms else signal.SIGINT

    def _evaluate(self, loader: StepLoader[B]) -> bool:
        """Returns whether the loss is the lowest yet."""
        accelerator, state = self._accelerator, self._state
        metrics = evaluate_loss(accelerator, self._model_with_loss, loader, self._on_bad_rows, self._watchdog)
        answers = []
        if accelerator.is_main_process and not self._layout.is_sharded:  # Under FSDP, one rank alone cannot generate.
            with accelerator.autocast():
                answers = self._task.sample_answers()
        self._log.evaluation(state.step - 1, metrics, answers)
        if state.best_loss is not None and state.best_loss <= metrics["loss"]:
            return False
        state.best_step, state.best_loss = state.step, metrics["loss"]
        return True

    def _save(self) -> Path | None:
        if self._output_dir is None:
            return None
        folder = self._output_dir / f"checkpoint-{self._state.step}"
        if self._saved_step != self._state.step:
            require_sound_weights(self._accelerator, self._task.model, self._state.step)
            with self._watchdog.paused():
                save_checkpoint(self._accelerator, self._task, self._setup, self._optimizer, self._state, folder)
                with sync_errors():
                    if self._accelerator.is_main_process:
                        prune_checkpoints(self._output_dir, self._config.keep_checkpoints, self._state.best_step)
            self._saved_step = self._state.step
        return folder

    def _log_start(self) -> None:
        accelerator, config, task = self._accelerator, self._config, self._task
        steps = plural(self._total_steps, "step")
        trained = sum(parameter.numel() for parameter in task.model.parameters() if parameter.requires_grad)
        precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
        resumed = f", from step {self._state.step}" if self._state.step else ""
        self._log.say(
            f"Training {trained:,} of {self._num_parameters:,} parameters for {steps}{resumed}, "
            f"on {accelerator.num_processes} × {accelerator.device.type} in {precision}."
        )
        if config.is_dry_run:
            return
        rows = "a stream" if task.train_loader.num_rows is None else plural(task.train_loader.num_rows, "row")
        held_out = f", and {task.eval_loader.num_rows:,} more held out" if task.eval_loader else ""
        self._log.say(f"The data is {rows}{held_out}.")
        if config.training_steps is None and self._total_steps < _FEW_STEPS:
            self._log.warn(f"That makes only {steps}. For more, raise epochs, or set a small micro_batch_size.")
        if config.warmup_steps > self._total_steps:
            self._log.warn(f"warmup_steps is {config.warmup_steps}, so the rate never reaches its peak. Lower it.")

    def _log_end(self, metrics: JsonDict) -> None:
        log, folder = self._log, self._output_dir
        if self._num_shortened:
            log.say(f"{self._num_shortened:,} of the streamed rows were shortened.")
        if log.rows_skipped and folder:
            log.say(f"{log.rows_skipped:,} rows were skipped in all; they are in {folder / REJECTS_FILE}.")
        saved = f" The model is in {folder}." if folder else ""
        log.say(
            f"Done. Peak memory: {metrics['peak_memory'] / 2**30:.2f} GiB. "
            f"Tokens per second: {log.tokens_per_second:.0f}.{saved}"
        )
