"""A run's conversations as batches: stored, mixed by weight, or streamed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, concatenate_datasets

from hf_plm.batching.batch import Microbatch
from hf_plm.batching.collate import PLMCollator
from hf_plm.batching.loader import Collate, Feed
from hf_plm.batching.mixtures import mixed_rows
from hf_plm.batching.planning import Step
from hf_plm.batching.samplers import TokenBudgetSampler, example_columns
from hf_plm.batching.stream import StreamFeed
from hf_plm.config import BatchConfig, TrainConfig
from hf_plm.data.digest import columns_digest
from hf_plm.data.infinite import EndlessSources
from hf_plm.data.mixes import Ingredient, ingredients
from hf_plm.data.split import held_out_rows, media_groups, split_rows
from hf_plm.errors import UsageError
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.tasks.base import RunContext, batch_limits
from hf_plm.tasks.loading import data_sources, open_examples, read_options
from hf_plm.tasks.trial import worst_case_examples
from hf_plm.training.checkpoint import StateKey

_CONTENT = ("input_ids", "labels", "pixel_values.media", "pixel_values.data")


_MakeFeed = Callable[[Collate], Feed]


class RunData(NamedTuple):
    feed_through: _MakeFeed  # How rows are collated depends on the model, which is loaded later.
    held_out: Dataset | None
    identity: dict[str, Any]


def collate_for(config: BatchConfig, processor: PLMProcessor, always_tiles: bool = False) -> Collate:
    return partial(_collate, PLMCollator(processor, config.packing), config.share_prefix, always_tiles)


def _collate(
    collator: PLMCollator, share_prefix: bool, always_tiles: bool, rows: list[Example], seed: int
) -> Microbatch:
    return collator.microbatch(rows, share_prefix, always_tiles)


def sampler_for(
    config: BatchConfig, processor: PLMProcessor, examples: Any, slots: int, seed: int, rows: np.ndarray | None = None
) -> TokenBudgetSampler:
    """A sampler over the examples, or over those at `rows`."""
    columns = example_columns(examples, config.share_prefix)
    if rows is not None:
        columns = {name: values[rows] for name, values in columns.items()}
    return TokenBudgetSampler(
        **columns,
        **batch_limits(config, processor.max_length),
        packing=config.packing,
        num_replicas=slots,
        seed=seed,
        max_batch_tiles=config.max_batch_tiles,
        max_group_size=config.max_group_size,
    )


def sources_of(config: TrainConfig) -> tuple[list[Ingredient], list[Ingredient]]:
    """Where the training and the held-out rows come from."""
    mix = data_sources(config)
    if config.eval_data is not None:
        return mix, ingredients(config.eval_data, config.datasets_yaml)
    return mix, mix if config.eval_split else []


def trial_data(run: RunContext, processor: PLMProcessor) -> RunData:
    return RunData(partial(run.trial_feed, worst_case_examples(run.config, processor)), None, {})


def run_data(
    run: RunContext, processor: PLMProcessor, mix: list[Ingredient], held_out_mix: list[Ingredient]
) -> RunData:
    config = run.config

    def prepared(sources: list[Ingredient], split: str | None) -> list[Dataset]:
        reading, quiet = replace(config, split=split), not run.is_first_rank
        return [open_examples(reading, [one], processor, run.rejects, quiet).examples for one in sources]

    held_out = prepared(held_out_mix, config.eval_split)
    if config.streaming:
        make_feed, identity = _streamed(run, mix, processor)
    else:
        sources = prepared(mix, config.split)
        if config.eval_share:
            chosen = held_out_rows(media_groups(sources), config.eval_share, config.seed)
            masks = np.split(chosen, np.cumsum([len(one) for one in sources[:-1]]))
            sources, held_out = map(list, zip(*map(split_rows, sources, masks), strict=True))
        make_feed, identity = _stored(run, sources, [one.weight or 0 for one in mix], processor)
    rows = run.limited(concatenate_datasets(held_out)) if held_out else None
    return RunData(make_feed, rows, identity | {StateKey.EVAL_DATA: columns_digest(rows, *_CONTENT)})


def _stored(
    run: RunContext, sources: list[Dataset], weights: list[float], processor: PLMProcessor
) -> tuple[_MakeFeed, Any]:
    config, examples = run.config, concatenate_datasets(sources)
    sampler = partial(sampler_for, config, processor, examples, run.place.slots, config.seed)
    if all(weights) and not all(map(len, sources)):
        raise UsageError("eval_share holds out the whole of one weighted source. Lower it, or give eval_data.")

    def mixed_steps(epoch: int) -> Sequence[Step]:
        rows = mixed_rows([len(one) for one in sources], weights, config.seed, epoch)
        return [[rows[batch].tolist() for batch in step] for step in sampler(rows).steps(epoch)]

    every_row = sampler()  # Made in any case, as it refuses a row that is over the budget.
    make_feed = partial(run.training_feed, examples, mixed_steps if all(weights) else every_row.steps)
    return make_feed, {StateKey.DATA: columns_digest(examples, *_CONTENT), StateKey.MIXTURE: weights}


def _streamed(run: RunContext, mix: list[Ingredient], processor: PLMProcessor) -> tuple[_MakeFeed, Any]:
    config, place = run.config, run.place
    if (config.max_tokens or processor.max_length) < processor.max_length:
        raise UsageError(
            f"A stream's rows are not known beforehand, so max_tokens, {config.max_tokens}, must hold any. "
            f"Raise it to {processor.max_length}, or lower max_length."
        )
    sources, sampler = EndlessSources(mix, read_options(config), config.seed), partial(sampler_for, config, processor)
    steps = config.required("training_steps")
    make_feed = partial(StreamFeed, sources, processor, sampler, place, config.stream_buffer, steps)
    return make_feed, {
        StateKey.DATA: sources.description,
        StateKey.WORLD_SIZE: place.ranks,
        StateKey.NUM_WORKERS: place.workers,
    }
