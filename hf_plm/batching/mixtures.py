"""Drawing an epoch from several sources by weight."""

import numpy as np


def mixed_rows(sizes: list[int], weights: list[float], seed: int, epoch: int) -> np.ndarray:
    """An epoch's rows, among the sources joined end to end: as many as they hold together, in the weights' proportions.

    Each source is dealt like a pack of cards, across epochs: no row comes again until all the others have come.
    """
    rows = []
    for source, (start, size, weight) in enumerate(zip(np.cumsum([0, *sizes[:-1]]), sizes, weights, strict=True)):
        per_epoch = sum(sizes) * weight / sum(weights)
        first, last = round(epoch * per_epoch), round((epoch + 1) * per_epoch)
        for deal in range(first // size, -(-last // size)):
            order = np.random.default_rng([seed, source, deal]).permutation(size)
            rows.append(start + order[max(first - deal * size, 0) : last - deal * size])
    return np.concatenate(rows)
