"""Reading a training log."""

import re

from hf_plm.errors import UsageError, quoted

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)"


def extract_global_steps_from_log(text: str) -> list[int]:
    """Find the steps in a training log, ours or Lightning's.

    Args:
        text (`str`): The log.

    Returns:
        `list[int]`: The N of every `| global_step: N |`.
    """
    return [int(step) for step in re.findall(r"\|\s*global_step:\s*(\d+)\s*(?=\|)", text)]


def extract_step_metrics(line: str) -> tuple[float, float]:
    """Read one line of a training log.

    Args:
        line (`str`): A step's line, or an evaluation's.

    Returns:
        `tuple[float, float]`: The loss and the accuracy.
    """
    loss, accuracy = (re.search(rf"{name}:\s*({_NUMBER})", line, re.IGNORECASE) for name in ("loss", "accuracy"))
    if not (loss and accuracy):
        raise UsageError(f"{quoted(line)} has no loss and accuracy. Give a line that starts with Step: or Evaluation.")
    return float(loss[1]), float(accuracy[1])
