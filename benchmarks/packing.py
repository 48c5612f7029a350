"""How tightly and evenly `TokenBudgetSampler` packs, against Multipack's method, and how quickly it plans."""

import argparse
import heapq
import json
from functools import partial
from pathlib import Path

import numpy as np
from measuring import median_seconds, print_setup, require_agreement

from hf_plm import TokenBudgetSampler

RANKS, BUDGET, EPOCHS = 8, 32_768, 10
Steps = list[list[list[int]]]


def multipack(lengths: np.ndarray, epoch: int) -> Steps:
    """Each step takes the longest run of the shuffled samples that fits, dealt longest first to the emptiest rank.

    Multipack itself drops a last step that has fewer samples than ranks; here it is kept.
    """

    def dealt(rows: np.ndarray) -> list[list[int]] | None:
        batches: list[list[int]] = [[] for _ in range(RANKS)]
        loads = [(0, rank) for rank in range(RANKS)]
        for row in rows[np.argsort(-lengths[rows])]:
            load, rank = loads[0]
            if load + lengths[row] > BUDGET:
                return None
            heapq.heapreplace(loads, (load + lengths[row], rank))
            batches[rank].append(row)
        return batches

    order, steps = np.random.default_rng(epoch).permutation(len(lengths)), []
    while len(order):
        count = int(np.searchsorted(lengths[order].cumsum(), RANKS * BUDGET, "right"))
        while (step := dealt(order[:count])) is None:
            count -= 1
        steps.append(step)
        order = order[count:]
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "lengths", nargs="?", type=Path, help="a JSON list of lengths; by default, PLM-like ones are drawn"
    )
    file = parser.parse_args().lengths
    print_setup("numpy")
    random = np.random.default_rng(0)
    drawn = 256 * random.integers(0, 38, 1_000_000) + random.integers(50, 400, 1_000_000)
    lengths = np.array(json.loads(file.read_text())) if file else drawn[:6144]
    print(
        f"{len(lengths):,} samples, {RANKS} ranks, {BUDGET:,} tokens: "
        f"at least {-(-lengths.sum() // (RANKS * BUDGET))} steps"
    )
    for name, plan in (
        ("ours", TokenBudgetSampler(lengths, BUDGET, num_replicas=RANKS).steps),
        ("Multipack's method", partial(multipack, lengths)),
    ):
        epochs = [plan(epoch) for epoch in range(EPOCHS)]
        for steps in epochs:
            require_agreement(
                sorted(row for step in steps for batch in step for row in batch) == list(range(len(lengths))), name
            )
        work = np.array([[np.square(lengths[batch]).sum() for batch in step] for steps in epochs for step in steps])
        print(
            f"{name:<19} {np.mean(list(map(len, epochs))):.1f} steps, "
            f"mean L² lag {np.sqrt(np.ptp(work, axis=1)).mean():.0f}"
        )

    print("\nPlanning an epoch of PLM-like lengths, 16,384 tokens")
    for ranks in (1, 8, 64):
        sizes = {
            f"{count:,}": partial(lambda *args: len(TokenBudgetSampler(*args)), drawn[:count], 16384, True, ranks)
            for count in (100_000, 1_000_000)
        }
        print(
            f"{ranks:>2} ranks: "
            + ", ".join(f"{name} samples in {seconds:.2f} s" for name, seconds in median_seconds(sizes, 3).items())
        )


if __name__ == "__main__":
    main()
