"""FASTA and text files to a cached dataset of token ids."""

import glob
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset, Features, List, Value
from datasets.fingerprint import Hasher

from hf_plm.data.columns import column, list_lengths
from hf_plm.data.reading.fasta import SequenceRecord, sequence_records
from hf_plm.data.rejects import Summary, announce, nothing_usable, parse_reject, reject_line
from hf_plm.errors import DataError, UsageError, quoted
from hf_plm.version import __version__

_FEATURES = Features(input_ids=List(Value("int32")), origin=Value("string"), error=Value("string"))
_ROWS_AT_ONCE = 1000


def sequence_files(source: Any) -> list[Path]:
    names = [] if source is None else source if isinstance(source, list | tuple) else [source]
    files = []
    for name in names:
        if not isinstance(name, str | Path):
            raise UsageError(f"The data is a {type(name).__name__}. The task masked-lm reads FASTA or text files.")
        matches = [Path(name)] if Path(name).is_file() else sorted(map(Path, glob.glob(str(name), recursive=True)))  # noqa: PTH207
        if not matches or not all(match.is_file() for match in matches):
            raise DataError(
                "there is no such file", "Give a FASTA or text file, or a glob.", cause="missing file", origin=str(name)
            )
        files += matches
    return files


def read_sequences(files: list[Path], tokenizer: Any, max_length: int, skip: bool, rejects: Path | None) -> Dataset:
    """Cached rows of `input_ids`, uncropped. With `rejects`, a summary is logged and skipped rows go there."""
    name = ", ".join(map(str, files))
    versions = [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    fingerprint = xxhash.xxh3_64_hexdigest(repr((__version__, versions, Hasher.hash(tokenizer))).encode())
    if next((record for file in files for record in sequence_records(file, str(file))), None) is None:
        raise nothing_usable(name, ())
    rows = Dataset.from_generator(partial(_tokenized, files, tokenizer), _FEATURES, fingerprint=fingerprint)
    failures = column(rows, "error")
    errors = [parse_reject(line) for line in failures.drop_null().to_pylist()]
    if errors and not skip:
        raise errors[0]
    if errors:
        rows = rows.select(np.flatnonzero(failures.is_null()), keep_in_memory=True)
    if not len(rows):
        raise nothing_usable(name, errors)
    cropped = int((list_lengths(rows, "input_ids") > max_length).sum())
    if rejects:
        summary = Summary(
            len(rows) - cropped,
            +Counter({"a random window each epoch": cropped}),
            Counter(error.cause for error in errors),
        )
        announce(name, summary, errors, rejects)
    return rows


def _tokenized(files: list[Path], tokenizer: Any) -> Iterator[dict[str, Any]]:
    records = (record for file in files for record in sequence_records(file, str(file)))
    while group := list(islice(records, _ROWS_AT_ONCE)):
        texts = [record.text if isinstance(record, SequenceRecord) else "" for record in group]
        # Typed in a sequence, the name of a special token is text; tokenizers of single letters find no such name.
        for record, ids in zip(
            group, tokenizer(texts, split_special_tokens=tokenizer.is_fast, verbose=False)["input_ids"], strict=True
        ):
            error = record if isinstance(record, DataError) else _unknown_letter(record, ids, tokenizer)
            yield {"input_ids": ids, "origin": record.origin, "error": error and reject_line(error)}


def _unknown_letter(record: SequenceRecord, ids: list[int], tokenizer: Any) -> DataError | None:
    """In prose, a rare character may be unknown; in a sequence, it is a fault, and may swallow its neighbours."""
    if tokenizer.unk_token_id not in ids or not (record.is_fasta or tokenizer.vocab_size < 256):
        return None
    unknown = sorted({letter for letter in record.text if not letter.isspace()} - tokenizer.get_vocab().keys())
    problem = f"the tokenizer does not know {quoted(''.join(unknown) or record.text)}"
    return DataError(
        problem,
        "Write an unknown residue as X, and letters in upper case.",
        cause="unknown letter",
        origin=record.origin,
    )
