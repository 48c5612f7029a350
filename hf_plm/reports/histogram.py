"""Sample lengths in bins with round edges."""

import math
from typing import TypedDict

import numpy as np

_MOST_BINS, _NARROWEST = 14, 10


class Bin(TypedDict):
    low: int
    high: int  # inclusive
    rows: int


def histogram(lengths: np.ndarray) -> list[Bin]:
    if not len(lengths):
        return []
    rough = max(int(np.ptp(lengths)) / _MOST_BINS, _NARROWEST)
    power = 10 ** math.floor(math.log10(rough))
    width = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = int(lengths.min()) // width
    counts = np.bincount(lengths // width - first).tolist()
    return [Bin(low=index * width, high=(index + 1) * width - 1, rows=rows) for index, rows in enumerate(counts, first)]
