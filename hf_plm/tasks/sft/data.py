"""A run's conversations as batches: stored, mixed by weight, streamed, or random for a dry run."""

import json
import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset, concatenate_datasets

from hf_plm.batching.batch import PackedBatch
from hf_plm.batching.collate import PLMCollator
from hf_plm.batching.loader import StepLoader
from hf_plm.batching.planning import Step, mixed_rows
from hf_plm.batching.samplers import BatchBudget, ExampleSizes
from hf_plm.batching.stream import StreamLoader
from hf_plm.config.base import required
from hf_plm.conversation import IGNORE_INDEX, Media
from hf_plm.conversation.fields import normalize_key
from hf_plm.data.columns import columns_fingerprint
from hf_plm.data.identities import Identity, identify
from hf_plm.data.infinite import InfiniteSources
from hf_plm.data.prepare import load_examples
from hf_plm.data.release_1 import require_read_alike
from hf_plm.data.sources import DataSource, ReadOptions, matching_paths, parse_sources
from hf_plm.errors import UsageError
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import CONTENT_FIELDS, Example, Row
from hf_plm.processor.visuals import Visual
from hf_plm.rows.column_mapping import COLUMNS
from hf_plm.rows.media_values import kind_of
from hf_plm.storage import JsonDict
from hf_plm.tasks.base import TaskContext, noise_picture
from hf_plm.tasks.ledger import Part
from hf_plm.tasks.sft.memory import MIN_TEXT_TOKENS
from hf_plm.training.state import StateKey

logger = logging.getLogger(__name__)

_MEDIA_CAUSES = (
    "missing image",
    "missing video",
    "unreadable image",
    "unreadable video",
    "empty video",
    "failed download",
)


@dataclass
class ConversationCollator:
    processor: PLMProcessor
    budget: BatchBudget
    always_tiles: bool = False

    def __call__(self, rows: Sequence[Row | Example], seed: int) -> PackedBatch:
        return PLMCollator(self.processor, self.budget.packing).pack(rows, self.budget.share_prefix, self.always_tiles)


class ConversationData:
    """The rows are read and checked at once. The loader is made later, because collating depends on the model."""

    def __init__(self, context: TaskContext, processor: PLMProcessor) -> None:
        config = context.config
        self._context, self._processor = context, processor
        self.budget = BatchBudget.from_config(config, processor.max_length)
        self.eval_rows: Dataset | None = None
        self.fingerprints: JsonDict = {}
        self.sizes: ExampleSizes | None = None  # of stored training rows
        self._stream: InfiniteSources | None = None
        if config.is_dry_run:
            return

        sources = parse_sources(required(config.data, "data"), config.datasets_yaml)
        eval_sources = sources if config.eval_split else []
        if config.eval_data is not None:
            eval_sources = parse_sources(config.eval_data, config.datasets_yaml)
        held_out = self._prepare(eval_sources, config.eval_split, is_held_out=True)
        if config.streaming:
            self._open_stream(sources)
            if (config.eval_split or "train") == (config.split or "train") and _files(sources) & _files(eval_sources):
                logger.warning("eval_data is also streamed, so the held-out loss will look better than it is.")
            _, self.eval_rows = context.hold_out([], held_out)
        else:
            datasets, self.eval_rows = context.hold_out(self._prepare(sources, config.split), held_out)
            self._store(datasets, [source.weight or 0 for source in sources])
        self.fingerprints[StateKey.EVAL_DATA] = columns_fingerprint(self.eval_rows, *CONTENT_FIELDS)

    def _prepare(self, sources: list[DataSource], split: str | None, is_held_out: bool = False) -> list[Part]:
        context, parts = self._context, []
        options = replace(ReadOptions.from_config(context.config), split=split)
        quiet, stand_in = not context.is_main_process, partial(_stand_in, self._processor)
        for source in sources:
            prepared = load_examples([source], self._processor, options, context.rejects_file, quiet, is_held_out)
            unreadable = {error.origin for error in prepared.errors() if error.cause in _MEDIA_CAUSES}
            parts.append(Part(prepared.examples, identify(prepared.examples, _identity), stand_in, unreadable))
        return parts

    def _store(self, datasets: list[Dataset], weights: list[float]) -> None:
        """`weights` are all 0 if the sources have none."""
        self._source_sizes, self._weights = [len(dataset) for dataset in datasets], weights
        if all(weights) and not all(self._source_sizes):
            raise UsageError("eval_share holds out the whole of one weighted source. Lower it, or give eval_data.")
        self._rows = concatenate_datasets(datasets)
        self.sizes = ExampleSizes.of(self._rows)
        # Made for a mixture too, as it refuses a row that is over the budget.
        self._sampler = self.budget.sampler(self.sizes, self._context.layout.num_slots, self._context.config.seed)
        self.fingerprints = {StateKey.DATA: columns_fingerprint(self._rows, *CONTENT_FIELDS), StateKey.MIXTURE: weights}

    def _open_stream(self, sources: list[DataSource]) -> None:
        config, layout, max_length = self._context.config, self._context.layout, self._processor.max_length
        if config.max_tokens and config.max_tokens < max_length:
            raise UsageError(
                f"A stream's rows are not known beforehand, so max_tokens, {config.max_tokens}, must hold any. "
                f"Raise it to {max_length}, or lower max_length."
            )
        self._stream = InfiniteSources(sources, ReadOptions.from_config(config), config.seed)
        if self._context.began_in_release_1:
            require_read_alike(self._stream.first_records(), config.ignore_columns or ())
        self.fingerprints = {
            StateKey.DATA: self._stream.fingerprint,
            StateKey.HIDDEN_COLUMNS: sorted(COLUMNS.intersection(map(normalize_key, config.ignore_columns or ()))),
            StateKey.WORLD_SIZE: layout.world_size,
            StateKey.NUM_WORKERS: layout.num_workers,
        }

    def train_loader(self, collate: ConversationCollator) -> StepLoader[PackedBatch]:
        context, config = self._context, self._context.config
        if config.is_dry_run:
            rows = [example.to_row() for example in worst_case_examples(self.budget, self._processor)]
            return context.dry_run_loader(rows, collate)
        if self._stream:
            return StreamLoader(
                sources=self._stream,
                processor=self._processor,
                collate=collate,
                make_sampler=self.budget.sampler,
                layout=context.layout,
                buffer_size=config.stream_buffer,
                total_steps=required(config.training_steps, "training_steps"),
            )
        plan = self._plan_mixture if all(self._weights) else self._sampler.steps
        return context.planned_loader(self._rows, collate, plan)

    def _plan_mixture(self, epoch: int) -> list[Step]:
        assert self.sizes is not None
        seed = self._context.config.seed
        rows = mixed_rows(self._source_sizes, self._weights, seed, epoch)
        sampler = self.budget.sampler(self.sizes.take(rows), self._context.layout.num_slots, seed)
        return [[rows[batch].tolist() for batch in step] for step in sampler.steps(epoch)]


def _files(sources: list[DataSource]) -> set[Path]:
    names = [source.path for source in sources if source.path]
    return {path.resolve() for name in names for path in matching_paths(name) or [Path(name)]}


def _identity(row: Row) -> Identity:
    example = Example.from_row(row)
    cuts = [(visual.signature, visual.grid, visual.frames, visual.media.bbox_map) for visual in example.visuals]
    content = array("i", example.input_ids).tobytes() + array("i", example.labels).tobytes() + json.dumps(cuts).encode()
    sizes = (example.length, example.num_tiles, example.prefix_key, example.prefix_length)
    return Identity(example.origin, content, [visual.media for visual in example.visuals], sizes)


def _stand_in(processor: PLMProcessor, identity: JsonDict) -> Row:
    """It keeps a lost row's place in its batch, and is skipped there, as no picture has the size 0 × 0."""
    length, tiles, prefix_key, prefix_length = identity["sizes"]
    files = [path for file in identity["files"] for path in Media("video", file).paths]
    file = next((path for path in files if not Path(path).exists()), files[0])
    visual = Visual(Media("image" if kind_of(file) == "image" else "video", file), (0, 0))
    ids, labels = [processor.tokenizer.image_token_id], [IGNORE_INDEX]
    example = Example(
        ids, labels, [visual], length, identity["origin"], processor.fingerprint, prefix_key, prefix_length
    )
    return {**example.to_row(), "tiles": tiles}


def worst_case_examples(budget: BatchBudget, processor: PLMProcessor) -> list[Example]:
    """Random examples that fill a microbatch to its limits, with as many tiles as fit and loss on all their text."""
    tokens = budget.max_tokens or (budget.max_rows or 1) * processor.max_length
    longest = min(processor.max_length, tokens)
    lengths = [longest] * (tokens // longest)
    if budget.packing and tokens % longest > 1:
        lengths.append(tokens % longest)
    random = np.random.default_rng(0)
    tiles_left = budget.max_batch_tiles or tokens
    examples = []
    for length in lengths[: budget.max_rows]:
        tiles = min(max(length - MIN_TEXT_TOKENS, 0) // processor.tokens_per_tile, tiles_left)
        tiles_left -= tiles
        visuals = [Visual(Media("image", data=noise_picture(random)), (32, 32))] * tiles
        text = random.integers(processor.tokenizer.vocab_size, size=length - tiles * processor.tokens_per_tile).tolist()
        ids, labels = [processor.tokenizer.image_token_id] * tiles + text, [IGNORE_INDEX] * tiles + text
        examples.append(Example(ids, labels, visuals, length, "random data", processor.fingerprint))
    return examples
