"""Holding rows out for evaluation."""

import numpy as np
import xxhash
from datasets import Dataset

from hf_plm.errors import UsageError
from hf_plm.processor.example import MEDIA_COLUMN, visuals_in


def held_out_rows(groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of about `share` of the rows, made of whole groups, that leaves at least one group on each side."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise UsageError(
            "Nothing can be held out: there is one row, or all rows share a picture. Give eval_data instead."
        )
    order = np.random.default_rng(seed).permutation(len(sizes))
    count = 1 + np.abs(sizes[order][:-1].cumsum() - share * len(groups)).argmin()
    return np.isin(group_of, order[:count])


def split_rows(dataset: Dataset, held_out: np.ndarray) -> tuple[Dataset, Dataset]:
    training, evaluation = (dataset.select(np.flatnonzero(mask), keep_in_memory=True) for mask in (~held_out, held_out))
    return training, evaluation


def media_groups(datasets: list[Dataset]) -> np.ndarray:
    """For each example of the datasets in turn, a number shared by all that are linked through a picture or video."""
    leader: list[int] = []  # union-find: each row's parent in its group
    first_row: dict[str | int, int] = {}

    def root(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    for examples in datasets:
        batches = examples.select_columns(MEDIA_COLUMN).iter(256)
        for stored in (stored for batch in batches for stored in batch[MEDIA_COLUMN]):
            row = len(leader)
            leader.append(row)
            for visual in visuals_in(stored):
                media = visual.media
                key = media.path if media.data is None else xxhash.xxh3_128_intdigest(media.data)
                leader[root(row)] = root(first_row.setdefault(key, row))
    return np.array([root(row) for row in range(len(leader))])
