"""The split that each source of labels holds out, so that nobody has to name it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from hf_plm.cache import record_warnings
from hf_plm.config.base import required
from hf_plm.config.commands import CheckConfig, PrepareConfig
from hf_plm.config.train import EvaluateConfig, TrainConfig
from hf_plm.core.annotation import NO_TASK, Annotation, LabelKind
from hf_plm.core.conversation import RowKind
from hf_plm.data.conversations import RecordParser
from hf_plm.errors import DataError, UsageError
from hf_plm.log import get_logger
from hf_plm.processor.folder import task_defaults_in
from hf_plm.rows.fields import normalize_key
from hf_plm.rows.parser import ParsedRow
from hf_plm.rows.unused import NO_VALUE
from hf_plm.sources.arrow import parquet_columns
from hf_plm.sources.files import file_type, has_instances, parts_of
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.shards import Shard, list_shards
from hf_plm.sources.spec import DataSource, parse_sources
from hf_plm.sources.splits import HELD_OUT_SPLITS, TRAIN, split_named_in, splits_in_column
from hf_plm.sources.text import Record, file_errors

logger = get_logger(__name__)

PER_SOURCE = "per-source"
"""As a split's name, it stands for each source's own held-out split, and leaves out the sources that have none."""

_ROWS_SEARCHED, _ROWS_LOOKED_AT = 1000, 8  # for some that have a label or text, and of those
_FILLERS_SEARCHED = 100_000


def default_eval_split(config: CheckConfig | PrepareConfig | TrainConfig) -> str | None:
    """The `eval_split` that holds out what the sources in `data` set aside. A `split` that is set turns this off."""
    if config.split:
        return None
    sources = parse_sources(required(config.data, "data"), config.datasets_yaml)
    task = task_defaults_in(config.model) if config.model else NO_TASK
    options = ReadOptions.from_config(config, RowKind.ANSWERS).asking_as(task)
    searches = _search(sources, options)
    _warn_of_unlabelled(searches)
    splits = {source.split for source in _by_their_labels(searches)}
    return splits.pop() if len(splits) == 1 else PER_SOURCE


def scored_sources(config: EvaluateConfig, options: ReadOptions) -> list[DataSource]:
    """A share is taken of the split that training reads."""
    sources = parse_sources(required(config.data, "data"), config.datasets_yaml)
    return sources if config.eval_share else held_out_sources(sources, config.split, options)


def in_split(sources: Sequence[DataSource], options: ReadOptions) -> Sequence[DataSource]:
    """For a command that reads `split` just as it is set, which may be `PER_SOURCE`."""
    return held_out_sources(sources, PER_SOURCE, options) if options.split == PER_SOURCE else sources


def held_out_sources(sources: Sequence[DataSource], split: str | None, options: ReadOptions) -> list[DataSource]:
    """Each with the split to score. If none is named, a source that holds none out is read as it is."""
    if split not in (None, PER_SOURCE):
        return [source._replace(split=split) for source in sources]
    searches = _search(sources, options)
    if split is None:
        if not (labelled := [search for search in searches if not search.lack_of_labels]):
            raise DataError(
                f"{searches[0].lack_of_labels}, so there is nothing held out to score",
                "Give it labels, or name another split: evaluate takes split, and train takes eval_split. To have it "
                "answered, use generate.",
                cause="missing text",
            )
        _warn_of_unlabelled(searches)
        return _by_their_labels(labelled)
    if not (chosen := [search.source._replace(split=search.split) for search in searches if search.split]):
        names = ", ".join(HELD_OUT_SPLITS)
        raise UsageError(f"The split is {PER_SOURCE}, but no source has one of {names} beside train. Name another.")
    return chosen


def _search(sources: Sequence[DataSource], options: ReadOptions) -> list["_SplitSearch"]:
    options = replace(options, split=None, for_prompts=False, for_pairs=False, skip_broken_files=False)
    return [_SplitSearch(source, options) for source in sources]


def _warn_of_unlabelled(searches: list["_SplitSearch"]) -> None:
    for problem in filter(None, (search.lack_of_labels for search in searches)):
        logger.warning("%s, so it is not scored.", problem)


def _by_their_labels(searches: list["_SplitSearch"]) -> list[DataSource]:
    """Rows with questions of their own often have other splits for other ends, so those follow the labels' lead."""
    holds_out = any(search.has_labels and search.split for search in searches)
    return [search.source._replace(split=search.split) if holds_out else search.source for search in searches]


@dataclass
class _SplitSearch:
    """Looks at no more of a source than it must. Its faults and warnings are left for the reading to report."""

    source: DataSource
    options: ReadOptions

    @cached_property
    @record_warnings(quiet=True)
    def has_labels(self) -> bool:
        """False too if it cannot have a held-out split."""
        named = _held_out_among(self._shards[0].splits) if self._shards else []
        if not (named or self._may_hold_splits):
            return False
        return any(
            row.is_label
            for split in (*named, None)
            for row in self._first_rows(split) or ()
            if isinstance(row, ParsedRow)
        )

    @cached_property
    @record_warnings(quiet=True)
    def split(self) -> str | None:
        """The first that has answers: a test split often has none."""
        return next(filter(self._has_answers, self._candidates), None)

    @property
    def lack_of_labels(self) -> str | None:
        """In words, if the labels come with held-out splits and none of those has any."""
        if not self.has_labels or self.split or not self._candidates:
            return None
        return f"{self.source.path or 'The dataset'}: no labels were found for the split {self._candidates[0]}"

    @cached_property
    def _candidates(self) -> list[str]:
        return _held_out_among(self._splits())

    @cached_property
    def _shards(self) -> list[Shard]:
        if isinstance(self.source.data, Iterator):  # A look would use it up.
            return []
        try:
            return list_shards([self.source], self.options, streaming=True)
        except DataError:
            return []

    @cached_property
    def _files(self) -> list[Path]:
        return [Path(shard.place) for shard in self._shards if shard.size is not None]

    @cached_property
    def _may_hold_splits(self) -> bool:
        """Among its rows, sheets or lists. Tars and COCO's files hold one each, and are slow to search."""
        if not self._shards or self._shards[0].splits or self._shards[0].may_be_endless:
            return False
        encoding, known = self.options.encoding, self.options.known_columns
        try:
            return not any(has_instances(one, encoding, known) or file_type(one) == "tar" for one in self._files[:1])
        except DataError:
            return False

    def _splits(self) -> Iterable[str]:
        if not self._may_hold_splits:
            return self._shards[0].splits if self._shards else ()
        try:
            parts = parts_of(self._files[0], self.options.encoding, self.options.known_columns) if self._files else []
            return parts if _held_out_among(parts) else splits_in_column(self._records(), self.options.split_columns)
        except DataError:
            return ()

    def _records(self) -> Iterator[Record]:
        for shard in self._shards:
            with file_errors(shard.name):
                if shard.size is not None and file_type(path := Path(shard.place)) == "parquet":  # It may hold images.
                    yield from parquet_columns(path, lambda name: normalize_key(name) in self.options.split_columns)
                elif shard.read_all_splits:
                    yield from shard.read_all_splits(self.options.known_columns)

    def _first_rows(self, split: str | None) -> list[ParsedRow | DataError] | None:
        """Those that have a label or text, even a bad one; None if the split cannot be read."""
        try:
            return list(islice(self._rows(split, _ROWS_SEARCHED), _ROWS_LOOKED_AT))
        except DataError:
            return None

    def _has_answers(self, split: str) -> bool:
        """A real class may be spelled like a filler, and all its rows may come first."""
        if not (first := self._first_rows(split)) or not all(map(_is_filler, first)):
            return first != []
        limit = _ROWS_SEARCHED if self._shards[0].may_be_endless else _FILLERS_SEARCHED  # Each may be a download.
        try:
            return not all(map(_is_filler, self._rows(split, limit)))
        except DataError:
            return True

    def _rows(self, split: str | None, limit: int) -> Iterator[ParsedRow | DataError]:
        options = replace(self.options, split=split)
        parser, shards = RecordParser(options), list_shards([self.source], options, streaming=True)
        records = ((shard, record) for shard in shards for record in shard.read(parser.known_columns))
        rows = parser.parse_records(islice(records, limit), any(shard.fetch for shard in shards))
        return (row for row in rows if not _is_unlabelled(row))


def _is_unlabelled(row: ParsedRow | DataError) -> bool:
    return isinstance(row, DataError) and row.cause in ("missing text", "unknown row format")


def _is_filler(row: ParsedRow | DataError) -> bool:
    """Where labels are withheld, each row may still have an empty list of objects, or a class that stands for none."""
    annotation = Annotation.from_json(row.conversation.annotation if isinstance(row, ParsedRow) else None)
    if annotation.kind == LabelKind.CLASS:
        return annotation.labels[0].lower() in (*NO_VALUE, "?", "unknown")
    return annotation.kind == LabelKind.OBJECTS and not annotation.labels


def _held_out_among(splits: Iterable[str]) -> list[str]:
    """As they are spelled, in the order in which they are chosen. Without a train split, there are none."""
    usual = {name: split_named_in(name) for name in sorted(splits, key=lambda name: (len(name), name))}
    apart = [name for name in usual if TRAIN not in name.lower()]  # unlike train_val
    return [name for one in HELD_OUT_SPLITS for name in apart if usual[name] == one] if TRAIN in usual.values() else []
