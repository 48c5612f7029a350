"""A run's conversations as batches: stored, mixed by weight, or streamed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, concatenate_datasets

from hf_plm.config import BatchConfig, TrainConfig
from hf_plm.data.collate import PLMCollator
from hf_plm.data.feeds import Collate, Feed
from hf_plm.data.microbatch import Microbatch
from hf_plm.data.mixtures import Ingredient, ingredients, mixed_rows
from hf_plm.data.planning import Step
from hf_plm.data.reading.sources import require_present
from hf_plm.data.samplers import TokenBudgetSampler, example_columns
from hf_plm.data.splitting import columns_digest, held_out_rows, media_groups, split_rows
from hf_plm.data.streams import StreamFeed
from hf_plm.errors import UsageError
from hf_plm.processor import PLMProcessor
from hf_plm.processor.processor import Example
from hf_plm.recipes.opening import open_examples, read_options
from hf_plm.recipes.setting import Setting, batch_limits

_CONTENT = ("input_ids", "labels", "pixel_values")


class RunData(NamedTuple):
    feed: Feed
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
    """Where the training and the held-out rows come from. A wrong path is found here, before any long work."""
    mix = ingredients(config.data, config.datasets_yaml)
    held_out = mix if config.eval_split else []
    if config.eval_data is not None:
        held_out = ingredients(config.eval_data, config.datasets_yaml)
    for ingredient in mix + held_out:
        require_present(ingredient.source)
    return mix, held_out


def run_data(setting: Setting, processor: PLMProcessor, collate: Collate) -> RunData:
    config = setting.config
    mix, held_out_mix = sources_of(config)

    def prepared(sources: list[Ingredient], split: str | None) -> list[Dataset]:
        reading, quiet = replace(config, split=split), not setting.is_first_rank
        return [open_examples(reading, one, processor, setting.rejects, quiet).examples for one in sources]

    held_out = prepared(held_out_mix, config.eval_split)
    if config.streaming:
        feed, identity = _streamed(setting, mix, processor, collate)
    else:
        sources = prepared(mix, config.split)
        if config.eval_share:
            chosen = held_out_rows(media_groups(sources), config.eval_share, config.seed)
            masks = np.split(chosen, np.cumsum([len(one) for one in sources[:-1]]))
            sources, held_out = map(list, zip(*map(split_rows, sources, masks), strict=True))
        feed, identity = _stored(setting, sources, [one.weight or 0 for one in mix], processor, collate)
    rows = setting.limited(concatenate_datasets(held_out)) if held_out else None
    return RunData(feed, rows, {"the data": identity, "the held-out data": columns_digest(rows, *_CONTENT)})


def _stored(
    setting: Setting, sources: list[Dataset], weights: list[float], processor: PLMProcessor, collate: Collate
) -> tuple[Feed, Any]:
    config, examples = setting.config, concatenate_datasets(sources)
    sampler = partial(sampler_for, config, processor, examples, setting.place.slots, config.seed)
    if all(weights) and not all(map(len, sources)):
        raise UsageError("eval_share holds out the whole of one weighted source. Lower it, or give eval_data.")

    def mixed_steps(epoch: int) -> Sequence[Step]:
        rows = mixed_rows([len(one) for one in sources], weights, config.seed, epoch)
        return [[rows[batch].tolist() for batch in step] for step in sampler(rows).steps(epoch)]

    every_row = sampler()  # Made in any case, as it refuses a row that is over the budget.
    feed = setting.training_feed(examples, collate, mixed_steps if all(weights) else every_row.steps)
    return feed, [columns_digest(examples, *_CONTENT), *weights]


def _streamed(setting: Setting, mix: list[Ingredient], processor: PLMProcessor, collate: Collate) -> tuple[Feed, Any]:
    config, place = setting.config, setting.place
    if (config.max_tokens or processor.max_length) < processor.max_length:
        raise UsageError(
            f"A stream's rows are not known beforehand, so max_tokens, {config.max_tokens}, must hold any. "
            f"Raise it to {processor.max_length}, or lower max_length."
        )
    sampler, steps = partial(sampler_for, config, processor), config.training_steps or 0
    feed = StreamFeed(mix, read_options(config), processor, collate, sampler, place, config.stream_buffer, steps)
    return feed, {"files": feed.description, "ranks": place.ranks, "num_workers": place.workers}
