"""What every recipe is given, and the wiring that they share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset
from torch import nn

from hf_plm.config import BatchConfig, TrainConfig
from hf_plm.data.feeds import Collate, Placement, PlannedFeed
from hf_plm.data.planning import Step
from hf_plm.data.samplers import TokenBudgetSampler
from hf_plm.data.splitting import held_out_rows, split_rows
from hf_plm.errors import UsageError
from hf_plm.training.logs import REJECTS

_TRIAL_STEPS = 5

Planner = Callable[[Dataset, int, int], TokenBudgetSampler]  # takes the rows, the microbatches in a step, and a seed


@dataclass
class Setting:
    config: TrainConfig
    place: Placement
    folder: Path | None
    is_sharded: bool
    stack: ExitStack  # closed when the run ends

    @property
    def is_first_rank(self) -> bool:
        return self.place.rank == 0

    @property
    def rejects(self) -> Path | None:
        return self.folder / REJECTS if self.folder else None

    def training_feed(self, rows: Any, collate: Collate, plan: Callable[[int], Sequence[Step]]) -> PlannedFeed:
        return PlannedFeed(rows, collate, plan, self.place, self.config.epochs, self.config.training_steps)

    def trial_feed(self, rows: list[Any], collate: Collate) -> PlannedFeed:
        """The same rows in every microbatch."""
        step = [list(range(len(rows)))] * self.place.slots
        return PlannedFeed(
            rows, collate, lambda _: [step], self.place, total_steps=self.config.training_steps or _TRIAL_STEPS
        )

    def hold_out(self, rows: Dataset, given: Dataset | None) -> tuple[Dataset, Dataset | None]:
        """The training and held-out rows, for data in which rows have nothing in common."""
        if self.config.eval_share:
            rows, given = split_rows(
                rows, held_out_rows(np.arange(len(rows)), self.config.eval_share, self.config.seed)
            )
        return rows, self.limited(given)

    def limited(self, held_out: Dataset | None) -> Dataset | None:
        limit = self.config.max_eval_rows
        if held_out is None or limit is None or len(held_out) <= limit:
            return held_out
        return held_out.select(
            np.sort(np.random.default_rng(0).permutation(len(held_out))[:limit]), keep_in_memory=True
        )

    def only_source(self, name: str) -> Any:
        source = getattr(self.config, name)
        if isinstance(source, list | tuple):
            if len(source) != 1:
                raise UsageError(f"The task {self.config.task} takes one source as {name}, not {len(source)}.")
            return source[0]
        return source


def evaluation_feed(rows: Dataset | None, collate: Collate, planner: Planner, place: Placement) -> PlannedFeed | None:
    if rows is None:
        return None
    return PlannedFeed(rows, collate, planner(rows, place.ranks, 0).steps, replace(place, accumulation=1, seed=0))


def batch_limits(config: BatchConfig, max_length: int) -> dict[str, Any]:
    """The sampler's limits. With neither set, the budget is the smallest that holds any row."""
    return {
        "max_tokens": config.max_tokens or (None if config.micro_batch_size else max_length),
        "max_rows": config.micro_batch_size,
    }


def weights_digest(model: nn.Module) -> str:
    """Tells one starting model from another, by its shapes and a sample of its weights."""
    digest = xxhash.xxh3_64()
    for tensor in model.parameters():
        flat = tensor.detach().flatten()
        digest.update(
            repr(tuple(tensor.shape)).encode() + flat[:: max(len(flat) // 64, 1)].float().cpu().numpy().tobytes()
        )
    return digest.hexdigest()
