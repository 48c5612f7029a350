"""What every recipe is given, and the wiring that they share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from hf_plm.batching.loader import Collate, Placement, PlannedFeed
from hf_plm.batching.planning import Step
from hf_plm.batching.samplers import TokenBudgetSampler
from hf_plm.config import BatchConfig, TrainConfig
from hf_plm.data.split import held_out_rows, split_rows
from hf_plm.errors import UsageError
from hf_plm.run_folder import REJECTS

_TRIAL_STEPS = 5

Planner = Callable[[Dataset, int, int], TokenBudgetSampler]  # takes the rows, the microbatches in a step, and a seed


@dataclass
class RunContext:
    config: TrainConfig
    place: Placement
    folder: Path | None
    stack: ExitStack  # closed when the run ends
    is_sharded: bool
    is_resumed: bool
    returns_model: bool  # The caller gave the model, and will use it afterwards.

    @property
    def is_first_rank(self) -> bool:
        return self.place.rank == 0

    @property
    def rejects(self) -> Path | None:
        return self.folder / REJECTS if self.folder else None

    def training_feed(self, rows: Any, plan: Callable[[int], Sequence[Step]], collate: Collate) -> PlannedFeed:
        return PlannedFeed(rows, collate, plan, self.place, self.config.epochs, self.config.training_steps)

    def trial_feed(self, rows: list[Any], collate: Collate) -> PlannedFeed:
        """The same rows in every microbatch."""
        step = [list(range(len(rows)))] * self.place.slots
        return PlannedFeed(
            rows, collate, lambda _: [step], self.place, total_steps=self.config.training_steps or _TRIAL_STEPS
        )

    def held_out_feed(self, rows: Dataset | None, collate: Collate, planner: Planner) -> PlannedFeed | None:
        return None if rows is None else evaluation_feed(rows, collate, planner, self.place)

    def hold_out(self, rows: Dataset, given: Dataset | None) -> tuple[Dataset, Dataset | None]:
        """The training and held-out rows, for data in which rows have nothing in common."""
        if self.config.eval_share:
            chosen = held_out_rows(np.arange(len(rows)), self.config.eval_share, self.config.seed)
            rows, given = split_rows(rows, chosen)
        return rows, self.limited(given)

    def limited(self, held_out: Dataset | None) -> Dataset | None:
        limit = self.config.max_eval_rows
        if held_out is None or limit is None or len(held_out) <= limit:
            return held_out
        chosen = np.random.default_rng(0).permutation(len(held_out))[:limit]
        return held_out.select(np.sort(chosen), keep_in_memory=True)

    def only_source(self, name: str) -> Any:
        source = getattr(self.config, name)
        if isinstance(source, list | tuple):
            if len(source) != 1:
                raise UsageError(f"The task {self.config.task} takes one source as {name}, not {len(source)}.")
            return source[0]
        return source


def evaluation_feed(rows: Dataset, collate: Collate, planner: Planner, place: Placement) -> PlannedFeed:
    return PlannedFeed(rows, collate, planner(rows, place.ranks, 0).steps, replace(place, accumulation=1, seed=0))


def batch_limits(config: BatchConfig, max_length: int) -> dict[str, Any]:
    """The sampler's limits. With neither set, the budget is the smallest that holds any row."""
    return {
        "max_tokens": config.max_tokens or (None if config.micro_batch_size else max_length),
        "max_rows": config.micro_batch_size,
    }
