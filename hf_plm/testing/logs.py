"""Reading a training log."""

import re

from hf_plm.errors import UsageError, quoted

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)"


def extract_global_steps_from_log(text: str) -> list[int]:
    """The N of every `| global_step: N |`, in our logs and in Lightning's."""
    return [int(step) for step in re.findall(r"\|\s*global_step:\s*(\d+)\s*(?=\|)", text)]


def extract_step_metrics(line: str) -> tuple[float, float]:
    """The loss and accuracy on a step's line, or on an evaluation's."""
    loss, accuracy = (re.search(rf"{name}:\s*({_NUMBER})", line, re.IGNORECASE) for name in ("loss", "accuracy"))
    if not (loss and accuracy):
        raise UsageError(f"{quoted(line)} has no loss and accuracy. Give a line that starts with Step: or Evaluation.")
    return float(loss[1]), float(accuracy[1])
