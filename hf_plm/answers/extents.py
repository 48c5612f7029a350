"""What boxes and intervals have in common: each is its lower corner, then its upper one."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from hf_plm.answers.final import final_answer
from hf_plm.answers.kind import Expected, Score

Extent: TypeAlias = list[float]

ENOUGH_OVERLAP = 0.5

_NUMBER = r"\s*(-?[0-9]{1,12}(?:\.[0-9]+)?)\s*"
BY_AXES = {axes: re.compile(rf"\[{','.join([_NUMBER] * 2 * axes)}\]") for axes in (1, 2)}


def as_written(reply: str, axes: int) -> list[tuple[str, ...]]:
    """The numbers of each in the reply's final answer."""
    return final_answer(reply, lambda text: BY_AXES[axes].findall(text) or None, is_list=True) or []


def extents_in(reply: str, axes: int) -> list[Extent]:
    """With their ends in order."""
    return list(map(in_order, as_written(reply, axes)))


def in_order(written: Sequence[str]) -> Extent:
    numbers, axes = list(map(float, written)), len(written) // 2
    return [*map(min, numbers[:axes], numbers[axes:]), *map(max, numbers[:axes], numbers[axes:])]


def following(score: Score, function: Callable[[float], float]) -> Score:
    return lambda reply, row: None if (value := score(reply, row)) is None else function(value)


def suspicion_by(score: Score, reply: str, row: Expected, margin: float) -> float:
    """Other numbers contradict nothing, if they are near."""
    return 0.0 if (score(reply, row) or 0) >= ENOUGH_OVERLAP else margin


def best_overlap(reply: str, answers: Sequence[str], axes: int, limit: float = math.inf) -> float | None:
    """Against the accepted answer that suits it best. The reply is held within 0 and `limit`, if the answer is."""
    given, scores = extents_in(reply, axes), []
    for expected in filter(None, map(partial(extents_in, axes=axes), answers)):
        is_within = all(0 <= value <= limit for one in expected for value in one)
        own = [[min(max(value, 0), limit) for value in one] for one in given] if is_within else given
        scores.append(matched_overlap(own, expected))
    return max(scores, default=None)


def matched_overlap(given: Sequence[Extent], expected: Sequence[Extent]) -> float:
    """They are matched one to one, for the most overlap. One that is missing or extra counts as 0."""
    from scipy.optimize import linear_sum_assignment

    overlaps = np.array([[_overlap(one, other) for other in expected] for one in given])
    overlaps = overlaps.reshape(len(given), len(expected))
    total = float(overlaps[linear_sum_assignment(overlaps, maximize=True)].sum())
    return total / max(len(given), len(expected))


def _overlap(first: Extent, second: Extent) -> float:
    """Intersection over union."""
    if first == second:  # even if they have no size
        return 1.0
    axes = len(first) // 2

    def size(low: Sequence[float], high: Sequence[float]) -> float:
        return math.prod(max(end - start, 0) for start, end in zip(low, high, strict=True))

    lows, highs = (first[:axes], second[:axes]), (first[axes:], second[axes:])
    common = size(list(map(max, *lows)), list(map(min, *highs)))
    return common / (sum(map(size, lows, highs)) - common) if common else 0.0
