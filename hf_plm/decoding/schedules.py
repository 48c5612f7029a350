"""How many tokens each step reveals, and at what temperature. These are 4M's schedules, with their edge cases fixed."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from hf_plm.errors import UsageError, quoted, require_at_least

_MIN_TEMPERATURE = 1e-9


def _require_whole(minimum: int, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or value < minimum:
            raise UsageError(f"{name} is {quoted(value)}. It must be a whole number, at least {minimum}.")


def _counts(schedule: ArrayLike) -> np.ndarray:
    counts = np.asarray(schedule)
    if counts.ndim != 1 or counts.dtype.kind not in "iuf" or not ((counts >= 0) & (counts == counts.round())).all():
        raise UsageError(
            f"The token schedule is {quoted(schedule)}. It must be a list of whole numbers, none negative."
        )
    return counts.astype(np.int64)


def _share_left(counts: np.ndarray) -> np.ndarray:
    """The share of tokens that is still masked after each step."""
    return 1 - counts.cumsum() / counts.sum() if counts.any() else np.zeros(len(counts))


def cosine_schedule(num_steps: int, total_tokens: int) -> np.ndarray:
    """Reveal few tokens at first and last, and most in the middle.

    Args:
        num_steps (`int`): The number of steps.
        total_tokens (`int`): The tokens to reveal in all.

    Returns:
        `np.ndarray`: The tokens that each step reveals.
    """
    _require_whole(1, num_steps=num_steps)
    _require_whole(0, total_tokens=total_tokens)
    masked = (1 + np.cos(np.pi * np.arange(num_steps) / num_steps)) / 2
    revealed = np.round(total_tokens * (masked[:-1] - masked[1:])).astype(np.int64).cumsum()
    # Rounding may overshoot the total, which would leave the last step a negative count.
    return np.diff(np.concatenate([[0], revealed.clip(max=total_tokens), [total_tokens]]))


def linear_schedule(num_steps: int, total_tokens: int) -> np.ndarray:
    """Reveal tokens in nearly equal steps, the larger ones first, with no empty step.

    Args:
        num_steps (`int`): The number of steps.
        total_tokens (`int`): The tokens to reveal in all.

    Returns:
        `np.ndarray`: The tokens that each step reveals.
    """
    _require_whole(1, num_steps=num_steps)
    _require_whole(0, total_tokens=total_tokens)
    counts = np.diff(np.linspace(0, total_tokens, num_steps + 1, dtype=np.int64))
    return -np.sort(-counts[counts > 0])


def continue_schedule(schedule: ArrayLike, num_current_tokens: int) -> np.ndarray:
    """Drop the part of a token schedule that is done.

    Args:
        schedule (`ArrayLike`): The tokens that each step reveals.
        num_current_tokens (`int`): The tokens revealed so far.

    Returns:
        `np.ndarray`: The steps that are left, with the first of them shortened.
    """
    _require_whole(0, num_current_tokens=num_current_tokens)
    revealed = _counts(schedule).cumsum()
    return np.diff(revealed[revealed > num_current_tokens], prepend=num_current_tokens)


def decreasing_temp_schedule(max: float, min: float, token_schedule: ArrayLike) -> np.ndarray:
    """Lower the temperature in proportion to the tokens revealed.

    Args:
        max (`float`): The temperature with no token revealed.
        min (`float`): The temperature with all revealed.
        token_schedule (`ArrayLike`): The tokens that each step reveals.

    Returns:
        `np.ndarray`: A temperature for each step.
    """
    require_at_least(0, max=max, min=min)
    return min + (max - min) * _share_left(_counts(token_schedule))


def onex_temp_schedule(
    max_t: float,
    min_t: float,
    token_schedule: ArrayLike,
    power: float = 0.5,
    min_linspace: float = 1,
    max_linspace: float = 100,
) -> np.ndarray:
    """Like `decreasing_temp_schedule`, but falling faster, along x^−power.

    Args:
        max_t (`float`): The temperature with no token revealed.
        min_t (`float`): The temperature with all revealed.
        token_schedule (`ArrayLike`): The tokens that each step reveals.
        power (`float`, *optional*, defaults to 0.5): The curve's exponent.
        min_linspace (`float`, *optional*, defaults to 1): Where x starts.
        max_linspace (`float`, *optional*, defaults to 100): Where x ends.

    Returns:
        `np.ndarray`: A temperature for each step.
    """
    require_at_least(0, max_t=max_t, min_t=min_t)
    if not (power > 0 and 0 < min_linspace < max_linspace):
        raise UsageError(
            f"power is {power} and the range is {min_linspace} to {max_linspace}. All must be above 0, "
            "and the range must rise."
        )
    counts = _counts(token_schedule)
    curve = np.linspace(min_linspace, max_linspace, counts.sum()) ** -power
    curve = (curve - curve[-1]) / (curve[0] - curve[-1]) if len(curve) > 1 else np.ones(1)
    heights = np.pad(curve, (0, len(counts)))[: len(counts)]  # With more steps than tokens, the curve ends at 0.
    return (min_t + (max_t - min_t) * _share_left(counts) * heights).clip(min=_MIN_TEMPERATURE)


def linear_temp_schedule(temp: float, token_schedule: ArrayLike) -> np.ndarray:
    """Scale a temperature by the share of tokens that is still masked before each step.

    Args:
        temp (`float`): The first step's temperature.
        token_schedule (`ArrayLike`): The tokens that each step reveals.

    Returns:
        `np.ndarray`: A temperature for each step.
    """
    require_at_least(0, temp=temp)
    counts = _counts(token_schedule)
    return (temp * np.append(1, _share_left(counts))[: len(counts)]).clip(min=_MIN_TEMPERATURE)
