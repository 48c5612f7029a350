"""The mean of a score, with a 95% interval in which all the rows of one picture count as a single draw."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_Z = 1.959964


class Estimate(NamedTuple):
    mean: float
    low: float | None  # None if one draw leaves it unbounded
    high: float | None
    rows: int


def estimate_mean(values: Sequence[float | None], pictures: Sequence[int], is_share: bool = True) -> Estimate | None:
    """Over the rows that have a value; None if none has.

    The variance is that of the pictures' totals. For values from 0 to 1, the interval is Wilson's, with the number of
    independent rows that would give that variance; so it is not empty when every answer is right.
    """
    scored = [(value, picture) for value, picture in zip(values, pictures, strict=True) if value is not None]
    if not scored:
        return None
    scores = np.array([value for value, _ in scored], np.float64)
    _, draw_of = np.unique([picture for _, picture in scored], return_inverse=True)
    mean, rows, draws = float(scores.mean()), len(scores), int(draw_of.max()) + 1
    # Rows of a picture are never worth more than independent ones would be.
    variance = max(np.square(np.bincount(draw_of, scores - mean)).sum(), np.square(scores - mean).sum()) / rows**2
    if is_share and scores.min() >= 0 and scores.max() <= 1:
        size = mean * (1 - mean) / variance if draws > 1 and variance > 1e-18 else draws
        centre = (mean + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
        margin = _Z * math.sqrt(mean * (1 - mean) / size + _Z**2 / (4 * size**2)) / (1 + _Z**2 / size)
        return Estimate(mean, min(max(centre - margin, 0.0), mean), max(min(centre + margin, 1.0), mean), rows)
    if draws == 1:
        return Estimate(mean, None, None, rows)
    margin = _Z * math.sqrt(variance * draws / (draws - 1))
    return Estimate(mean, mean - margin, mean + margin, rows)
