"""FASTA and text files to a cached dataset of token ids."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, List, Value
from datasets.fingerprint import Hasher

from hf_plm.data.cache import cache_key
from hf_plm.data.columns import list_lengths
from hf_plm.data.rejects import announce, nothing_usable, reject_line, without_errors
from hf_plm.data.sources import file_version, matching_files, no_rows
from hf_plm.errors import DataError, UsageError, quoted
from hf_plm.tasks.masked_lm.fasta import SequenceRecord, sequence_records

_FEATURES = Features(input_ids=List(Value("int32")), origin=Value("string"), error=Value("string"))
_ROWS_AT_ONCE = 1000


def sequence_files(source: Any) -> list[Path]:
    names = [] if source is None else source if isinstance(source, list | tuple) else [source]
    files = []
    for name in names:
        if not isinstance(name, str | Path):
            raise UsageError(f"The data is a {type(name).__name__}. The task masked-lm reads FASTA or text files.")
        if not (matches := matching_files(str(name))):
            raise DataError(
                "there is no such file", "Give a FASTA or text file, or a glob.", cause="missing file", origin=str(name)
            )
        files += matches
    return files


def read_sequences(files: list[Path], tokenizer: Any, max_length: int, skip: bool, rejects: Path | None) -> Dataset:
    """Cached rows of `input_ids`, uncropped. With `rejects`, a summary is logged and skipped rows go there."""
    name = ", ".join(map(str, files))
    if next(_records(files), None) is None:
        raise no_rows(name)
    key = cache_key(name, [file_version(file) for file in files], Hasher.hash(tokenizer))
    rows = Dataset.from_generator(partial(_tokenized, files, tokenizer), _FEATURES, fingerprint=key)
    prepared = without_errors(rows, skip)
    if not len(prepared.examples):
        raise nothing_usable(name, prepared.errors())
    if cropped := int((list_lengths(prepared.examples, "input_ids") > max_length).sum()):
        prepared.summary.kept -= cropped
        prepared.summary.shortened["a random window each epoch"] = cropped
    if rejects:
        announce(name, prepared, rejects)
    return prepared.examples


def _records(files: list[Path]) -> Iterator[SequenceRecord | DataError]:
    return (record for file in files for record in sequence_records(file, str(file)))


def _tokenized(files: list[Path], tokenizer: Any) -> Iterator[dict[str, Any]]:
    records = _records(files)
    while group := list(islice(records, _ROWS_AT_ONCE)):
        texts = [record.text if isinstance(record, SequenceRecord) else "" for record in group]
        # Typed in a sequence, the name of a special token is text; tokenizers of single letters find no such name.
        encoded = tokenizer(texts, split_special_tokens=tokenizer.is_fast, verbose=False)["input_ids"]
        for record, ids in zip(group, encoded, strict=True):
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
