"""`prepare_dataset`: conversations to examples, through a cached `Dataset.map`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features

from hf_plm.cache import cache_folder, cache_key, mapped_dataset
from hf_plm.config.values import Data
from hf_plm.core.conversation import conversations_in
from hf_plm.data.conversations import Conversations, read_rows, warn_of_unused_keys
from hf_plm.data.other_conventions import refuse_other_conventions
from hf_plm.data.prepared import holds_examples, load_prepared, saved_examples, with_moved_media
from hf_plm.data.rejects import (
    Prepared,
    Summary,
    drop_failed_rows,
    log_summary,
    nothing_usable,
    reject_line,
    should_skip,
)
from hf_plm.data.shared_media import examples_with_media
from hf_plm.errors import DataError
from hf_plm.media.files import files_version
from hf_plm.processes import usable_cores
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import (
    EXAMPLE_SCHEMA,
    MEDIA_COLUMN,
    OPTIONAL_SCHEMA,
    PAIR_COLUMN,
    RejectedExample,
    leave_out_bytes,
    pair_error_of,
)
from hf_plm.sources.arrow import column, dataset_fingerprint, media_paths, without_empty_columns
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.spec import DataSource, is_prepared
from hf_plm.storage import PathLike

_SCHEMA = pa.schema([*EXAMPLE_SCHEMA, *OPTIONAL_SCHEMA, pa.field("error", pa.string())])
_BYTES_PER_BATCH = 2**25
_BATCHES_PER_PROCESS = 10  # Below this, starting a process costs more than it saves.


def prepare_dataset(
    rows: Data,
    processor: PLMProcessor,
    num_proc: int | None = None,
    on_error: str = "raise",
    *,
    media_root: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    ignore_columns: Sequence[str] = (),
    box_format: str = "xywh",
    prompt: str | None = None,
    system: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    allow_urls: bool = False,
    rejects: PathLike | None = None,
) -> Dataset:
    """Tokenize conversations into examples for `PLMCollator`. No pixels are decoded.

    The result is cached until the rows, a media file, the tokenizer or a setting changes.

    Args:
        rows (`Dataset`, `str`, `os.PathLike` or `list`):
            The result of `read_conversations`, anything that it takes, or a folder from `hf-plm prepare`.
        processor (`PLMProcessor`): The processor that will also collate them.
        num_proc (`int`, *optional*): The number of processes; by default, chosen from the size of the data.
        on_error (`str`, *optional*, defaults to `"raise"`): `"raise"` stops at a bad row, and `"skip"` leaves it out.
        media_root (`str` or `os.PathLike`, *optional*): As in `read_conversations`.
        columns (`dict[str, str]`, *optional*): As in `read_conversations`.
        ignore_columns (`list[str]`, *optional*): As in `read_conversations`.
        box_format (`str`, *optional*, defaults to `"xywh"`): As in `read_conversations`.
        prompt (`str`, *optional*): As in `read_conversations`.
        system (`str`, *optional*): As in `read_conversations`.
        encoding (`str`, *optional*): As in `read_conversations`.
        split (`str`, *optional*): As in `read_conversations`.
        allow_urls (`bool`, *optional*, defaults to `False`): As in `read_conversations`.
        rejects (`str` or `os.PathLike`, *optional*):
            The file that lists skipped rows. By default it lies in the cache, and a warning names it.

    Returns:
        `Dataset`: Examples, with the columns `length` and `tiles` for samplers.

    Raises:
        `DataError`: For the first bad row, unless skipping, and if no row can be used.

    Example:

    ```python
    >>> processor = PLMProcessor.from_pretrained("facebook/Perception-LM-1B")
    >>> examples = prepare_dataset("train.jsonl", processor)
    >>> longest = max(examples["length"])
    ```
    """
    options = ReadOptions(
        media_root=media_root,
        columns=columns,
        ignore_columns=ignore_columns,
        box_format=box_format,
        prompt=prompt,
        system=system,
        encoding=encoding,
        split=split,
        allow_urls=allow_urls,
        skip_bad_rows=should_skip(on_error),
        num_proc=num_proc,
    ).asking_as(processor.task_defaults)
    return load_examples([DataSource(rows)], processor, options, rejects).examples


def load_examples(
    sources: Sequence[DataSource],
    processor: PLMProcessor,
    options: ReadOptions,
    rejects: PathLike | None = None,
    is_held_out: bool = False,
) -> Prepared:
    """`read_examples`, with one summary and one list of rejects for reading and preparing."""
    name, prepared = _named_examples(sources, processor, options)
    path = rejects or cache_folder() / f"rejects-{dataset_fingerprint(prepared.examples)}.jsonl"
    log_summary(name, prepared, Path(path), is_held_out)
    return prepared


def read_examples(sources: Sequence[DataSource], processor: PLMProcessor, options: ReadOptions) -> Prepared:
    return _named_examples(sources, processor, options)[1]


def _named_examples(
    sources: Sequence[DataSource], processor: PLMProcessor, options: ReadOptions
) -> tuple[str, Prepared]:
    data, name = sources[0].data, sources[0].path
    folder = Path(name).expanduser() if name and len(sources) == 1 else None
    media_root = sources[0].media_root or options.media_root
    if len(sources) == 1:
        options = replace(options, split=sources[0].split or options.split)
    if len(sources) == 1 and isinstance(data, Dataset) and holds_examples(data):
        options.require_no_reading(name := "the dataset")
        prepared = Prepared(with_moved_media(data, name, media_root), Summary(len(data)), lambda: iter(()))
    elif name and folder and is_prepared(folder):
        options.require_no_reading(name)
        prepared = load_prepared(folder, processor, media_root)
    elif name and folder and (examples := saved_examples(folder, options.split)) is not None:
        replace(options, split=None).require_no_reading(name)
        examples = with_moved_media(examples, name, media_root, folder)
        prepared = Prepared(examples, Summary(len(examples)), lambda: iter(()))
    else:
        rows = read_rows(sources, options)
        warn_of_unused_keys(rows)
        name, prepared = rows.name, encode_rows(rows, processor, options)
        refuse_other_conventions(rows.dataset, prepared.errors())
    if options.for_pairs:
        prepared = usable_pairs(prepared, options.skip_bad_rows)
    if not len(prepared.examples):
        raise nothing_usable(name, prepared.errors())
    return name, prepared


def encode_rows(rows: Conversations, processor: PLMProcessor, options: ReadOptions) -> Prepared:
    table = Dataset(_SCHEMA.empty_table())
    if len(rows.dataset):
        # Rows that fail are cached too, so skipping is no part of the key.
        media_version = files_version(media_paths(rows.dataset))
        rows_key = dataset_fingerprint(rows.dataset)
        purpose = options.for_prompts, options.teaches
        key = cache_key(rows_key, len(rows.dataset), processor.encoding_settings, media_version, *purpose)
        encode = partial(_encode_table, processor=processor, options=options, shares_media=bool(rows.media_file))
        run_map = partial(map_rows, rows.dataset, encode, _SCHEMA, options.num_proc, desc="Preparing")
        table = mapped_dataset(f"{rows_key}/{key}", run_map)  # inside the conversations' entry, and gone with it
        if rows.media_file:
            table = examples_with_media(table, rows.media_file)
    encoded = drop_failed_rows(without_empty_columns(table, OPTIONAL_SCHEMA.names), options.skip_bad_rows)
    counts = pc.value_counts(column(table, "shortened").drop_null()).to_pylist()
    shortened = Counter({item["values"]: item["counts"] for item in counts})
    whole = shortened.pop("", 0)
    skipped = Counter(error.cause for error in rows.errors()) + encoded.summary.skipped
    return Prepared(
        encoded.examples, Summary(whole, shortened, skipped), lambda: chain(rows.errors(), encoded.errors())
    )


def _encode_table(table: pa.Table, processor: PLMProcessor, options: ReadOptions, shares_media: bool) -> pa.Table:
    encoder, rows = replace(processor.encoder(), teaches=options.teaches), []
    for conversation in conversations_in(table.to_pydict()):
        result = encoder.try_encode(conversation, options.for_prompts)
        if not isinstance(result, DataError):
            rows.append(result.to_row())
            if shares_media:
                leave_out_bytes(rows[-1], conversation.media)
        elif options.skip_bad_rows:
            rows.append({"error": reject_line(result)})
        else:
            raise result
    return pa.Table.from_pylist(rows, _SCHEMA)


def map_rows(
    rows: Dataset,
    function: Callable[[pa.Table], pa.Table],
    schema: pa.Schema,
    num_proc: int | None,
    max_rows: int = 1000,
    **options: object,
) -> Dataset:
    """`Dataset.map` from Arrow table to Arrow table, in batches that stay small when rows hold their media."""
    batch_size = int(np.clip(_BYTES_PER_BATCH * len(rows.data) // max(rows.data.nbytes, 1), 1, max_rows))
    processes = min(num_proc or min(usable_cores(), len(rows) // (_BATCHES_PER_PROCESS * batch_size)), len(rows))
    return (
        rows.with_format("arrow")
        .map(
            function,
            batched=True,
            batch_size=batch_size,
            remove_columns=rows.column_names,
            features=Features.from_arrow_schema(schema),
            num_proc=processes if processes > 1 else None,
            **options,
        )
        .with_format(None)
    )


def count_pairs(examples: Dataset) -> int:
    """Those that are not usable too."""
    return len(examples) - column(examples, PAIR_COLUMN).null_count if PAIR_COLUMN in examples.column_names else 0


def pair_errors(examples: Dataset) -> dict[int, DataError]:
    """Each example's `pair_error`, by its index, from whole columns."""
    sides: Iterable[RejectedExample | None] = [None] * len(examples)
    if PAIR_COLUMN in examples.column_names:
        lengths, stored = (column(examples, f"{PAIR_COLUMN}.{name}").to_pylist() for name in ("pair_length", "error"))
        sides = (
            None if length is None else RejectedExample(error=error)
            for length, error in zip(lengths, stored, strict=True)
        )
    errors = map(pair_error_of, sides, column(examples, f"{MEDIA_COLUMN}.origin").to_pylist())
    return {index: error for index, error in enumerate(errors) if error}


def usable_pairs(prepared: Prepared, skip: bool) -> Prepared:
    errors = pair_errors(prepared.examples)
    if not errors:
        return prepared
    if not skip:
        raise next(iter(errors.values()))
    kept = np.setdiff1d(np.arange(len(prepared.examples)), list(errors))
    examples = prepared.examples.select(kept, keep_in_memory=True)
    shortened = Counter(column(examples, "shortened").to_pylist())
    skipped = prepared.summary.skipped + Counter(error.cause for error in errors.values())

    def all_errors() -> Iterator[DataError]:
        return chain(prepared.errors(), errors.values())

    return Prepared(examples, Summary(shortened.pop("", 0), shortened, skipped), all_errors)
