"""Training samples a second and peak memory, against a stock `Trainer` and TRL. Each run has a process of its own."""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contenders import SIZES, Outcome, Workload, run
from material import photograph, prose
from measuring import print_setup, require_agreement

GRIDS = (None, (1, 1), (2, 1), (2, 2), (3, 2), (3, 3), (4, 3), (4, 4))  # 0, 1, 3, 5, 7, 10, 13 and 17 tiles
SCENARIOS = {
    "mixed": ("train", "PLMTrainer", "Trainer", "Trainer, sorted", "TRL", "TRL, sorted"),
    "shared": ("train, share_prefix", "train", "Trainer", "TRL"),
    "unshared": ("train, share_prefix", "train"),
}


def rows(scenario: str, count: int, tile: int, folder: Path) -> Iterator[dict[str, Any]]:
    """`mixed` and `unshared`: 0 to 17 tiles, and answers of 4 to 180 tokens. `shared`: 5 short answers on 10 tiles."""
    random = np.random.default_rng(0)
    for index in range(count):
        if scenario == "shared":
            name, grid, answer = f"{index // 5}.jpg", (3, 3), random.integers(4, 20)
        else:
            name, grid, answer = f"{index}.jpg", GRIDS[index % len(GRIDS)], random.integers(4, 181)
        if grid:
            photograph(index // 5, (grid[0] * tile, grid[1] * tile)).save(folder / name, quality=90)
        yield {"image": grid and name, "question": prose(random, 12), "answer": prose(random, int(answer))}


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", nargs="?", default="mixed", choices=SCENARIOS)
    parser.add_argument("--size", default="small", choices=SIZES, help="1b has PLM-1B's shape, and needs a large GPU")
    parser.add_argument("--rows", type=int, help="by default, 200 on a GPU and 16 or 20 on a CPU")
    parser.add_argument("--batch-size", type=int, help="the peers' rows in a step; our token budget matches it")
    parser.add_argument(
        "--tile-size", type=int, help="by default 224 for the small model, so that the peers fit in memory"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the contenders to run; the first is the one compared with")
    options = parser.parse_args()
    names = options.only or SCENARIOS[options.scenario]
    options.rows = options.rows or (200 if on_gpu else 20 if options.scenario == "shared" else 16)
    tile_size = options.tile_size or SIZES[options.size]["tile_size"]
    print_setup("transformers", *["trl"] * any("TRL" in name for name in names))

    outcomes: dict[str, list[Outcome]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DATASETS_CACHE"] = folder
        data = Path(folder, "rows.jsonl")
        data.write_text("\n".join(map(json.dumps, rows(options.scenario, options.rows, tile_size, Path(folder)))))
        large = options.size == "1b"
        work = Workload(
            data,
            options.size,
            tile_size,
            options.batch_size or (4 if large else 8),
            workers=8 if on_gpu else 1,
            checkpointing=large,
        )
        for _ in range(options.rounds):
            for name in names:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    outcomes[name].append(pool.submit(run, name, work).result())
                print(f"{name}: {outcomes[name][-1].seconds:.1f} s", file=sys.stderr)

    print(f"{options.scenario}: {options.rows} rows, the {options.size} model, medians of {options.rounds} rounds")
    first = outcomes[names[0]]
    for name, results in outcomes.items():
        agrees = math.isclose(results[0].summed_loss, first[0].summed_loss, rel_tol=1e-2 if on_gpu else 1e-4)
        require_agreement(agrees, f"the loss of {name} is {results[0].summed_loss}, not {first[0].summed_loss}")
        seconds, ours = (statistics.median(one.seconds for one in runs) for runs in (results, first))
        waiting = (
            ""
            if results[0].waiting_share is None
            else f"  waits on data {statistics.median(one.waiting_share for one in results):.1%}"
        )
        memory = statistics.median(one.peak_gib for one in results)
        print(
            f"{name:<20} {options.rows / seconds:>6.2f} samples/s  {memory:>5.1f} GiB  {names[0]} is "
            f"{seconds / ours:.2f}×{waiting}"
        )


if __name__ == "__main__":
    main()
