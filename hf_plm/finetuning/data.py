"""A run's conversations as batches: stored, mixed by weight, streamed, or random for a dry run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from datasets import Dataset, concatenate_datasets

from hf_plm.batching.budget import BatchBudget, ExampleSizes
from hf_plm.batching.loader import B, Collate, StepLoader
from hf_plm.batching.plan import Step, mixed_rows
from hf_plm.batching.stream_loader import StreamLoader
from hf_plm.config.base import required
from hf_plm.core.conversation import IGNORE_INDEX, Media, RowKind
from hf_plm.data.dataset import count_pairs, load_examples, read_examples
from hf_plm.data.held_out_split import held_out_sources
from hf_plm.data.identities import FINGERPRINTED, IDENTITIES, identify, placeholder_row
from hf_plm.data.leaks import HeldOutQuestions, with_questions
from hf_plm.data.stream import InfiniteSources
from hf_plm.errors import UsageError, plural
from hf_plm.evaluation.scorers import room_for_answers
from hf_plm.finetuning.fitting import MIN_TEXT_TOKENS, longest_row, training_budget
from hf_plm.log import get_logger
from hf_plm.media.visuals import Visual
from hf_plm.objectives.registry import objective_named
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.rows.columns import COLUMNS
from hf_plm.rows.fields import normalize_key
from hf_plm.runs.ledger import SourceRows
from hf_plm.runs.state import StateKey
from hf_plm.sources.arrow import columns_fingerprint
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.spec import DataSource, parse_sources
from hf_plm.storage import JsonDict
from hf_plm.tokenizer.layout import loss_spans
from hf_plm.training.context import TaskContext, noise_image

logger = get_logger(__name__)

_MEDIA_CAUSES = (
    "missing image",
    "missing video",
    "unreadable image",
    "unreadable video",
    "empty video",
    "failed download",
)


class ConversationData:
    """The rows are read and checked at once. The loader is made later, because collating depends on the model."""

    def __init__(self, context: TaskContext, processor: PLMProcessor, used_columns: Sequence[str] = ()) -> None:
        """Scores and rewards read `used_columns`."""
        config = context.config
        self._context, self._processor = context, processor
        self._kind = objective_named(config.objective).rows
        self._as_given = ReadOptions.from_config(config, self._kind).using(used_columns)
        self._options = self._as_given.asking_as(processor.task_defaults)
        self.config = config  # with the defaults that follow from the rows
        self.budget = self._budget()
        self.rows: Dataset | None = None  # None for a stream or a dry run
        self.eval_rows: Dataset | None = None
        self.fingerprints: JsonDict = {}
        self.sizes: ExampleSizes | None = None  # of the training rows, unless they are a stream
        self.stream: InfiniteSources | None = None
        self._held_out_questions: HeldOutQuestions | None = None
        self._content_fields = FINGERPRINTED[self._kind]
        if config.is_dry_run:
            self._random_rows = [example.to_row() for example in worst_case_examples(self.budget, processor)]
            self.sizes = ExampleSizes.of(self._random_rows)
            return

        sources = parse_sources(required(config.data, "data"), config.datasets_yaml)
        eval_sources = []
        if config.eval_data is not None or config.eval_split:
            given = sources if config.eval_data is None else parse_sources(config.eval_data, config.datasets_yaml)
            eval_sources = held_out_sources(given, config.eval_split, self._options)
        self._held_out_from = (sources, config.split) if config.eval_share else (eval_sources, None)
        held_out = self._prepare(eval_sources, None, is_held_out=True)
        if config.streaming:
            self._open_stream(sources)
            _, self.eval_rows = context.split([], held_out)
            if self.eval_rows is not None and not context.scores_trained_rows:
                self._held_out_questions = HeldOutQuestions(self.eval_rows, processor)
        else:
            datasets, self.eval_rows = context.split(self._prepare(sources, config.split), held_out)
            self._store(datasets, [source.weight or 0 for source in sources])
        self.fingerprints[StateKey.EVAL_DATA] = columns_fingerprint(self.eval_rows, *self._content_fields)

    def _budget(self) -> BatchBudget:
        budget = training_budget(self.config, self._processor.max_length)
        return replace(
            budget, max_rows=self._context.conventions.row_limit(budget.max_rows, self.config.micro_batch_size)
        )

    def _prepare(self, sources: list[DataSource], split: str | None, is_held_out: bool = False) -> list[SourceRows]:
        context, parts = self._context, []
        options = replace(self._options, split=split, teaches=not is_held_out)
        placeholder = partial(placeholder_row, self._processor)
        for source in sources:
            prepared = load_examples([source], self._processor, options, context.rejects_file, is_held_out)
            if self._kind is not RowKind.PROMPTS and not loss_spans(Example.from_row(prepared.examples[0]).labels):
                raise UsageError(
                    f"{source.path or 'The dataset'} holds prompts with no labelled answer, as prepared for grpo. "
                    f"Prepare it again with the objective {context.config.objective}."
                )
            unreadable = {error.origin for error in prepared.errors() if error.cause in _MEDIA_CAUSES}
            identities = with_questions(
                identify(prepared.examples, IDENTITIES[self._kind]), prepared.examples, self._processor
            )
            parts.append(SourceRows(prepared.examples, identities, placeholder, unreadable))
            if self._kind is RowKind.ANSWERS and (pairs := count_pairs(prepared.examples)):
                logger.warning(
                    "%s are preference pairs, of which sft learns only the chosen answers. To use the rejected ones "
                    "too, set objective to dpo.",
                    plural(pairs, "row"),
                )
        return parts

    def read_held_out_sources(self, processor: PLMProcessor) -> list[Dataset]:
        """All the rows of the sources that the held-out ones come from, as another processor asks and encodes them."""
        sources, split = self._held_out_from
        options = self._options if self.config.eval_share else self._as_given.asking_as(processor.task_defaults)
        options = replace(options, split=split, teaches=bool(self.config.eval_share))
        return [read_examples([source], processor, options).examples for source in sources]

    def _store(self, datasets: list[Dataset], weights: list[float]) -> None:
        """`weights` are all 0 if the sources have none."""
        self._source_sizes, self._weights = [len(dataset) for dataset in datasets], weights
        if all(weights) and not all(self._source_sizes):
            raise UsageError("eval_share holds out the whole of one weighted source. Lower it, or give eval_data.")
        self.rows = concatenate_datasets(datasets)
        if self._kind is RowKind.PROMPTS and self.config.max_new_tokens is None:
            self.config = self.config.with_defaults(max_new_tokens=room_for_answers(self.rows, self._processor))
            self.budget = self._budget()
        self.sizes = self.budget.sizes(self.rows)
        if self._kind is RowKind.PAIRS and self.budget.max_tokens and not self._context.config.max_tokens:
            # Two whole rows are the most that a pair can take, but few come near it.
            longest = max(self._processor.max_length, self.sizes.lengths.max())
            if self.eval_rows:
                longest = max(longest, self.budget.sizes(self.eval_rows).lengths.max())
            self.budget = replace(self.budget, max_tokens=int(longest))
        # Made for a mixture too, as it refuses a row that is over the budget.
        self._sampler = self.budget.sampler(self.sizes, self._context.layout.num_slots, self._context.config.seed)
        self.fingerprints = {
            StateKey.DATA: columns_fingerprint(self.rows, *self._content_fields),
            StateKey.MIXTURE: weights,
        }

    def _open_stream(self, sources: list[DataSource]) -> None:
        config, layout = self._context.config, self._context.layout
        max_length = longest_row(config, self._processor.max_length)
        if config.max_tokens and config.max_tokens < max_length:
            raise UsageError(
                f"A stream's rows are not known beforehand, so max_tokens, {config.max_tokens}, must hold any. "
                f"Raise it to {max_length}, or lower max_length."
            )
        in_file_order = self._context.conventions.streams_in_file_order
        self.stream = InfiniteSources(sources, self._options, config.seed, in_file_order)
        self.stream.require_mapped_columns()
        first_rows = ((record.origin, record.value) for record in self.stream.first_records())
        self._context.conventions.require_read_alike(first_rows, config.ignore_columns or ())
        self.fingerprints = {
            StateKey.DATA: self.stream.fingerprint,
            StateKey.HIDDEN_COLUMNS: sorted(COLUMNS.intersection(map(normalize_key, config.ignore_columns or ()))),
            StateKey.WORLD_SIZE: layout.world_size,
            StateKey.NUM_WORKERS: layout.num_workers,
        }

    def train_loader(self, collate: Collate[B]) -> StepLoader[B]:
        context, config = self._context, self._context.config
        if config.is_dry_run:
            return context.dry_run_loader(self._random_rows, collate)
        if self.stream:
            return StreamLoader(
                sources=self.stream,
                processor=self._processor,
                collate=collate,
                make_sampler=self.budget.sampler,
                layout=context.layout,
                buffer_size=config.stream_buffer,
                held_out=self._held_out_questions,
                total_steps=required(config.training_steps, "training_steps"),
            )
        assert self.rows is not None
        return context.planned_loader(self.rows, collate, self._plan)

    def steps_per_epoch(self) -> int:
        """In the first, of stored rows."""
        return len(self._plan(0))

    def _plan(self, epoch: int) -> Sequence[Step]:
        return self._plan_mixture(epoch) if all(self._weights) else self._sampler.steps(epoch)

    def _plan_mixture(self, epoch: int) -> list[Step]:
        assert self.sizes is not None
        seed = self._context.config.seed
        rows = mixed_rows(self._source_sizes, self._weights, seed, epoch)
        sampler = self.budget.sampler(self.sizes.take(rows), self._context.layout.num_slots, seed)
        return [[rows[batch].tolist() for batch in step] for step in sampler.steps(epoch)]


def worst_case_examples(budget: BatchBudget, processor: PLMProcessor) -> list[Example]:
    """Random examples that fill a microbatch to its limits, with as many tiles as fit and loss on all their text."""
    tokens = budget.max_tokens or (budget.max_rows or 1) * processor.max_length
    longest = min(processor.max_length, tokens)
    lengths = [longest] * (tokens // longest)
    if budget.packing and tokens % longest > 1:
        lengths.append(tokens % longest)
    random = np.random.default_rng(0)
    tiles_left = budget.max_batch_tiles or tokens
    per_tile, examples = processor.image_layout.num_tokens(Visual(Media("image"), (32, 32))), []
    for length in lengths[: budget.max_rows]:
        tiles = min(max(length - MIN_TEXT_TOKENS, 0) // per_tile, tiles_left)
        tiles_left -= tiles
        visuals = [Visual(Media("image", data=noise_image(random)), (32, 32)) for _ in range(tiles)]
        text = random.integers(processor.tokenizer.vocab_size, size=length - tiles * per_tile).tolist()
        ids, labels = [processor.tokenizer.image_token_id] * tiles + text, [IGNORE_INDEX] * tiles + text
        examples.append(Example(ids, labels, visuals, length, "random data", processor.fingerprint))
    return examples
