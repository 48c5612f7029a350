"""What a run reports as it goes: lines on the terminal, `metrics.jsonl`, trackers and the rejects file."""

import json
import logging
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from hf_plm.data.rejects import reject_line, rejects_in
from hf_plm.errors import DataError, quoted
from hf_plm.run_folder import METRICS, REJECTS, latest_values, read_metrics
from hf_plm.terminal import inert

logger = logging.getLogger(__name__)


class RunLog:
    """Only the first rank writes."""

    def __init__(
        self, accelerator: Accelerator, output_dir: Path | None, total_steps: int, log_every: int, start: int
    ) -> None:
        self._accelerator, self._total_steps, self._log_every = accelerator, total_steps, log_every
        self._folder = output_dir if accelerator.is_main_process else None
        self._seconds_per_step = 0.0
        self._steps_timed = 0
        self._tokens = self._seconds = 0.0
        self._rejected: set[str] = set()
        self.latest: dict[str, Any] = {}
        if self._folder:
            # Steps after the checkpoint are about to be taken again.
            kept = [record for record in read_metrics(self._folder) if record["step"] < start]
            partial = self._folder / f".{METRICS}"
            partial.write_text("".join(json.dumps(record) + "\n" for record in kept))
            partial.replace(self._folder / METRICS)
            self.latest = latest_values(kept)
            if (self._folder / REJECTS).exists():
                self._rejected = {error.origin for error in rejects_in(self._folder / REJECTS)}

    def say(self, text: str) -> None:
        if self._accelerator.is_main_process:
            print(inert(text), flush=True)

    def warn(self, text: str) -> None:
        if self._accelerator.is_main_process:
            logger.warning("%s", text)

    def step(self, step: int, metrics: dict[str, float], seconds: float) -> None:
        # The first step pays for start-up, so it drops out of the averages at the second.
        self._steps_timed += 1
        self._seconds_per_step += (seconds - self._seconds_per_step) / min(max(self._steps_timed - 1, 1), 20)
        if self._steps_timed == 2:
            self._tokens = self._seconds = 0.0
        self._tokens += metrics["tokens_per_second"] * seconds
        self._seconds += seconds
        left = round(self._seconds_per_step * (self._total_steps - step - 1))
        self._record(step, {**metrics, "seconds_left": left})
        if step % self._log_every == 0 or step == self._total_steps - 1:
            self.say(
                f"Step: {step}/{self._total_steps} | global_step: {step} | loss: {metrics['loss']:.4f} | "
                f"accuracy: {metrics['accuracy']:.4f} | lr: {metrics['learning_rate']:.2e} | "
                f"tokens/s: {metrics['tokens_per_second']:.0f} | left: {timedelta(seconds=left)}"
            )

    def evaluation(self, step: int, metrics: dict[str, float], answers: list[dict[str, str]]) -> None:
        self._record(step, {f"eval_{name}": value for name, value in metrics.items()}, answers=answers)
        loss, accuracy = metrics["loss"], metrics["accuracy"]
        self.say(f"Evaluation after step {step} | eval_loss: {loss:.4f} | eval_accuracy: {accuracy:.4f}")
        # Indented by four, TensorBoard shows the text as it is, not as Markdown.
        text = "\n".join(
            f"    {one['origin']}: {quoted(one['prediction'])}, expected {quoted(one['expected'])}" for one in answers
        )
        if text:
            self.say(text)
            if self._folder:
                self._accelerator.log({"answers": text}, step=step)

    def _record(self, step: int, metrics: dict[str, float], **untracked: Any) -> None:
        record = {"step": step, **metrics, **untracked}
        self.latest |= record
        if self._folder:
            with (self._folder / METRICS).open("a", encoding="utf-8") as stream:
                stream.write(json.dumps(record) + "\n")
            self._accelerator.log(metrics, step=step)

    @property
    def tokens_per_second(self) -> float:
        """Over this process's steps but the first, which pays for start-up."""
        return self._tokens / self._seconds if self._seconds else 0.0

    def skipped(self, errors: Iterable[DataError]) -> None:
        """Write down, once each, rows that proved bad only when they were loaded."""
        for error in errors:
            if error.origin not in self._rejected and self._accelerator.is_main_process:
                self._rejected.add(error.origin)
                logger.warning("Skipped %s", error)
                if self._folder:
                    with (self._folder / REJECTS).open("a", encoding="utf-8") as stream:
                        stream.write(reject_line(error, "training"))

    @property
    def rows_skipped(self) -> int:
        return len(self._rejected)
