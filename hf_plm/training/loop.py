"""The training loop. It knows no task: a `Job` brings the model, the batches and the loss."""

import signal
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from hf_plm.batching.batch import Microbatch
from hf_plm.batching.loader import Placement
from hf_plm.config import TrainConfig
from hf_plm.errors import DataError
from hf_plm.processes import handling_signals
from hf_plm.run_folder import OPTIMIZER, REJECTS
from hf_plm.terminal import counted
from hf_plm.training import export as output
from hf_plm.training.checkpoint import Progress, save_checkpoint
from hf_plm.training.distributed import together
from hf_plm.training.memory import halve_frozen_matrices, peak_memory, recompute_activations
from hf_plm.training.metrics import RunLog
from hf_plm.training.optimizer import load_state, make_optimizer, rate_share
from hf_plm.training.step import evaluate, settle_bad_rows, summed, take_step
from hf_plm.training.task import Job, Objective, TrainResult
from hf_plm.training.weights import gather_weights, load_weights

_FEW_STEPS = 10


class Loop:
    """A run from `progress`, whose weights and optimizer are in `checkpoint` if it is not the start."""

    def __init__(
        self,
        accelerator: Accelerator,
        config: TrainConfig,
        job: Job,
        place: Placement,
        progress: Progress,
        checkpoint: Path | None,
        folder: Path | None,
    ) -> None:
        self._accelerator, self._config, self._job, self._place = accelerator, config, job, place
        self._progress, self._folder = progress, folder
        self._saved_step = progress.step
        self._signal = 0
        self._shortened = 0
        self._has_trained = bool(checkpoint)

        job.model.float().train()
        if checkpoint:
            load_weights(job.model, checkpoint)
        if accelerator.mixed_precision == "bf16" and not accelerator.is_fsdp2:
            halve_frozen_matrices(job.model)
        if config.activation_checkpointing:
            recompute_activations(job.model)
        optimizer = make_optimizer(job.model, config, job.rate_of, accelerator.device)
        self._objective, self._optimizer = accelerator.prepare(Objective(job.model, job.loss), optimizer)
        if checkpoint:
            load_state(accelerator, self._optimizer, checkpoint / OPTIMIZER)
        self._log = RunLog(accelerator, folder, job.feed.total_steps, config.log_every, progress.step)
        self._skipped = self._log.skipped if config.on_error == "skip" else None

    def run(self) -> TrainResult:
        progress, accelerator = self._progress, self._accelerator
        self._announce()
        position = progress.positions[self._place.rank] if len(progress.positions) == self._place.ranks else None
        with handling_signals(self._note_signal), closing(self._job.feed.steps(progress.step, position)) as steps:
            started = time.perf_counter()
            for microbatches in steps:
                self._step(microbatches, started)
                if interrupted := self._after_step():
                    return TrainResult(self._folder, progress.step, self._log.latest, interrupted)
                started = time.perf_counter()
            if not self._has_trained:
                raise DataError("no row could be loaded, so nothing was trained", "Run hf-plm check on the data.")
            metrics = self._log.latest | {"peak_memory": peak_memory(accelerator.device)}
            if folder := self._folder:
                weights = gather_weights(accelerator, self._objective)
                together(
                    lambda: output.finish(folder, self._config, self._job, weights, progress, metrics),
                    accelerator.is_main_process,
                )
        self._conclude(metrics)
        return TrainResult(self._folder, progress.step, metrics)

    def _note_signal(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _step(self, microbatches: list[Microbatch], started: float) -> None:
        step, config, total_steps = self._progress.step, self._config, self._job.feed.total_steps
        waited = time.perf_counter() - started
        counts = [
            (one.num_targets, one.num_tokens, len(one.origins), one.shortened, bool(one.errors or one.fatal))
            for one in microbatches
        ]
        targets, tokens, rows, shortened, trouble = summed(self._accelerator, *map(sum, zip(*counts, strict=True)))
        self._shortened += int(shortened)
        if trouble:
            settle_bad_rows(microbatches, self._skipped)
        self._progress.step += 1
        if not targets:  # Every row of the step was skipped.
            return
        self._has_trained = True
        share = rate_share(step, total_steps, config)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * share
        metrics = take_step(
            self._accelerator,
            self._objective,
            self._optimizer,
            microbatches,
            targets,
            self._place,
            step,
            config.max_grad_norm,
        )
        seconds = time.perf_counter() - started
        metrics |= {"learning_rate": config.learning_rate * share, "rows": int(rows), "targets": int(targets)}
        metrics |= {"tokens_per_second": tokens / seconds, "seconds": seconds, "seconds_waiting": waited}
        self._log.step(step, metrics, seconds)

    def _after_step(self) -> int:
        """Evaluate and save when it is time. Returns the signal, if one reached any rank."""
        progress, config = self._progress, self._config
        is_last = progress.step == self._job.feed.total_steps

        def due(interval: int) -> bool:
            return bool(interval) and progress.step % interval == 0

        is_best = self._job.eval_feed is not None and (is_last or due(config.eval_every)) and self._evaluate()
        # If the last step is the best, the output holds its weights.
        if due(config.save_every) or (is_best and config.save_every and not is_last):
            self._save()
        signals = summed(self._accelerator, self._signal == signal.SIGINT, self._signal == signal.SIGTERM)
        if is_last or not any(signals):
            return 0
        if folder := self._save():
            self._log.say(f"Stopped after {counted(progress.step, 'step')}, and saved {folder}. Add --resume to go on.")
        return signal.SIGTERM if signals[1] else signal.SIGINT

    def _evaluate(self) -> bool:
        """Returns whether the loss is the lowest yet."""
        accelerator, progress = self._accelerator, self._progress
        assert self._job.eval_feed is not None
        metrics = evaluate(accelerator, self._objective, self._job.eval_feed, self._skipped)
        # Under FSDP, one rank alone cannot generate.
        with accelerator.autocast():
            answers = self._job.sample_answers() if accelerator.is_main_process and not accelerator.is_fsdp2 else []
        self._log.evaluation(progress.step - 1, metrics, answers)
        if progress.best_loss is not None and progress.best_loss <= metrics["loss"]:
            return False
        progress.best_step, progress.best_loss = progress.step, metrics["loss"]
        return True

    def _save(self) -> Path | None:
        progress = self._progress
        if self._folder and self._saved_step != progress.step:
            save_checkpoint(
                self._accelerator,
                self._job,
                self._objective,
                self._optimizer,
                progress,
                self._folder,
                self._config.keep_checkpoints,
            )
            self._saved_step = progress.step
        return self._folder and self._folder / f"checkpoint-{progress.step}"

    def _announce(self) -> None:
        accelerator, config, job = self._accelerator, self._config, self._job
        parameters, steps = list(job.model.parameters()), counted(job.feed.total_steps, "step")
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
        resumed = f", from step {self._progress.step}" if self._progress.step else ""
        self._log.say(
            f"Training {trained:,} of {sum(map(torch.numel, parameters)):,} parameters for {steps}{resumed}, "
            f"on {accelerator.num_processes} × {accelerator.device.type} in {precision}."
        )
        if config.is_trial:
            return
        rows = "a stream" if job.feed.num_rows is None else counted(job.feed.num_rows, "row")
        self._log.say(
            f"The data is {rows}" + (f", and {job.eval_feed.num_rows:,} more held out." if job.eval_feed else ".")
        )
        if config.training_steps is None and job.feed.total_steps < _FEW_STEPS:
            self._log.warn(f"That makes only {steps}. For more, raise epochs, or set a small micro_batch_size.")
        if config.warmup_steps > job.feed.total_steps:
            self._log.warn(f"warmup_steps is {config.warmup_steps}, so the rate never reaches its peak. Lower it.")

    def _conclude(self, metrics: dict[str, Any]) -> None:
        if self._shortened:
            self._log.say(f"{self._shortened:,} of the streamed rows were shortened.")
        if self._log.rows_skipped and self._folder:
            self._log.say(f"{self._log.rows_skipped:,} rows were skipped in all; they are in {self._folder / REJECTS}.")
        saved = f" The model is in {self._folder}." if self._folder else ""
        self._log.say(
            f"Done. Peak memory: {metrics['peak_memory'] / 2**30:.2f} GiB. "
            f"Tokens per second: {self._log.tokens_per_second:.0f}.{saved}"
        )
