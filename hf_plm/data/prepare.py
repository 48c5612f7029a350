"""`prepare_dataset`: conversations to examples, through a cached `Dataset.map`."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset, Features, List, Value

from hf_plm.conversation import conversations_in
from hf_plm.data.cache import cache_folder, cache_key
from hf_plm.data.columns import column
from hf_plm.data.mixes import Ingredient
from hf_plm.data.outcomes import ReadOptions
from hf_plm.data.prepared_folder import load_prepared
from hf_plm.data.read import Rows, read_rows
from hf_plm.data.rejects import Prepared, Summary, announce, nothing_usable, reject_line, skips, without_errors
from hf_plm.data.shards import Source
from hf_plm.data.sources import is_prepared, require_no_split
from hf_plm.errors import DataError
from hf_plm.media.files import spellings
from hf_plm.processes import usable_cores
from hf_plm.processor import PLMProcessor
from hf_plm.processor.encoder import Encoder

EXAMPLE_FEATURES = Features(
    input_ids=List(Value("int32")),
    labels=List(Value("int32")),
    pixel_values={
        "origin": Value("string"),
        "stamp": Value("string"),
        "media": Value("string"),
        "data": Value("large_binary"),
        "prefix": Value("int64"),
        "prefix_length": Value("int64"),
    },
    length=Value("int64"),
    tiles=Value("int64"),
    shortened=Value("string"),
    answers=Value("string"),
)
_SCHEMA = Features(**EXAMPLE_FEATURES, error=Value("string")).arrow_schema
_BYTES_PER_BATCH = 2**25
_BATCHES_PER_PROCESS = 10  # Below this, starting a process costs more than it saves.


def prepare_dataset(
    rows: Source,
    processor: PLMProcessor,
    num_proc: int | None = None,
    on_error: str = "raise",
    *,
    rejects: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Examples for `PLMCollator`, from the rows of `read_conversations` or from anything that it takes.

    A folder from `hf-plm prepare` is opened as it is. The result is cached until the rows, a media file, the tokenizer
    or a setting changes. By default, `num_proc` follows from the size of the data. `on_error` and `rejects` are as in
    `read_conversations`.
    """
    return load_examples([Ingredient(rows)], processor, ReadOptions(), num_proc, skips(on_error), rejects).examples


def load_examples(
    mix: Sequence[Ingredient],
    processor: PLMProcessor,
    options: ReadOptions,
    num_proc: int | None,
    skip: bool,
    rejects: str | os.PathLike[str] | None,
    quiet: bool = False,
) -> Prepared:
    """Read and prepare the sources, with one summary and one list of rejects for both steps."""
    source = mix[0].source if len(mix) == 1 else None
    if isinstance(source, Dataset) and set(EXAMPLE_FEATURES) <= set(source.column_names):
        require_no_split(options.split, "the dataset")
        return Prepared(source, Summary(len(source)), lambda: iter(()))
    if isinstance(source, str | os.PathLike) and is_prepared(folder := Path(source).expanduser()):
        require_no_split(options.split, os.fspath(source))
        name, prepared = os.fspath(source), load_prepared(folder, processor)
    else:
        rows = read_rows(mix, options, skip)
        name, prepared = rows.name, prepare_rows(rows, processor, num_proc, skip)
    if not len(prepared.examples):
        raise nothing_usable(name, prepared.errors())
    if not quiet:
        path = Path(rejects or cache_folder() / f"rejects-{prepared.examples._fingerprint}.jsonl")
        announce(name, prepared, path)
    return prepared


def prepare_rows(rows: Rows, processor: PLMProcessor, num_proc: int | None, skip: bool) -> Prepared:
    table = Dataset(_SCHEMA.empty_table())
    if len(rows.dataset):
        # Rows that fail are cached too, so `skip` is no part of the key.
        key = cache_key(rows.dataset._fingerprint, processor.encoding_settings, _media_digest(rows.dataset))
        encode = partial(_encode, processor=processor, skip=skip)
        table = map_rows(rows.dataset, encode, _SCHEMA, num_proc, new_fingerprint=key, desc="Preparing")
    examples, own, errors = without_errors(table, skip)
    counts = pc.value_counts(column(table, "shortened").drop_null()).to_pylist()
    reasons = Counter({item["values"]: item["counts"] for item in counts})
    summary = Summary(reasons.pop("", 0), reasons, Counter(error.cause for error in rows.errors()) + own.skipped)
    return Prepared(examples, summary, lambda: chain(rows.errors(), errors()))


def _encode(table: pa.Table, processor: PLMProcessor, skip: bool) -> pa.Table:
    encoder = Encoder(processor)
    results = map(encoder.example_or_error if skip else encoder.example, conversations_in(table.to_pydict()))
    records = [{"error": reject_line(result)} if isinstance(result, DataError) else result for result in results]
    return pa.Table.from_pylist(records, _SCHEMA)


def map_rows(
    rows: Dataset,
    function: Callable[..., pa.Table],
    schema: pa.Schema,
    num_proc: int | None,
    max_rows: int = 1000,
    **options: Any,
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


def _media_digest(rows: Dataset) -> str:
    """Changes when a media file changes, appears or goes."""
    digest = xxhash.xxh3_64()
    for batch in rows.select_columns("media").with_format("arrow").iter(4096):
        media = pc.list_flatten(batch["media"])
        files = pc.struct_field(media, "path").filter(pc.struct_field(media, "data").is_null())
        for path in files.unique().to_pylist():
            for spelling in spellings(path):
                try:
                    status = os.stat(spelling)  # noqa: PTH116
                    digest.update(b"%d %d;" % (status.st_size, status.st_ctime_ns))
                except OSError:
                    digest.update(b"none;")
    return digest.hexdigest()
