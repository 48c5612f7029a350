"""FASTA and text files to a cached dataset of token ids."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset, Features, List, Value
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase

from hf_plm.config.base import Data
from hf_plm.data.cache import cache_folder, cache_key
from hf_plm.data.columns import list_lengths
from hf_plm.data.rejects import drop_failed_rows, log_summary, nothing_usable, reject_line
from hf_plm.data.sources import file_version, matching_files, no_rows
from hf_plm.data.text import file_errors, format_origin, open_text
from hf_plm.errors import DataError, UsageError, quoted
from hf_plm.rows.text_values import check_decoded
from hf_plm.tasks.base import TaskContext

_FEATURES = Features(input_ids=List(Value("int32")), origin=Value("string"), error=Value("string"))
_ROWS_AT_ONCE = 1000


class SequenceRecord(NamedTuple):
    origin: str
    text: str
    is_fasta: bool


def sequence_files(data: Data) -> list[Path]:
    files = []
    for name in data if isinstance(data, list | tuple) else [data]:
        if not isinstance(name, str | Path):
            raise UsageError(f"The data is a {type(name).__name__}. The task masked-lm reads FASTA or text files.")
        if not (matches := matching_files(str(name))):
            raise DataError(
                "there is no such file", "Give a FASTA or text file, or a glob.", cause="missing file", origin=str(name)
            )
        files += matches
    return files


def read_sequences(
    files: list[Path], tokenizer: PreTrainedTokenizerBase, max_length: int, context: TaskContext, is_held_out: bool
) -> Dataset:
    """Cached rows of `input_ids`, uncropped."""
    name, encoding, skip = ", ".join(map(str, files)), context.config.encoding, context.config.on_error == "skip"
    if next(_records(files, encoding), None) is None:
        raise no_rows(name)
    key = cache_key(name, [file_version(file) for file in files], Hasher.hash(tokenizer), encoding)
    tokenized = partial(_tokenized, files, encoding, tokenizer)
    rows = Dataset.from_generator(tokenized, _FEATURES, cache_dir=str(cache_folder()), fingerprint=key)
    prepared = drop_failed_rows(rows, skip)
    if not len(prepared.examples):
        raise nothing_usable(name, prepared.errors())
    if cropped := int((list_lengths(prepared.examples, "input_ids") > max_length).sum()):
        prepared.summary.kept -= cropped
        prepared.summary.shortened["a random window each epoch"] = cropped
    if context.rejects_file and context.is_main_process:
        log_summary(name, prepared, context.rejects_file, is_held_out)
    return prepared.examples


def _records(files: list[Path], encoding: str | None) -> Iterator[SequenceRecord | DataError]:
    return (record for file in files for record in sequence_records(file, str(file), encoding))


def _tokenized(
    files: list[Path], encoding: str | None, tokenizer: PreTrainedTokenizerBase
) -> Iterator[dict[str, object]]:
    records = _records(files, encoding)
    while group := list(islice(records, _ROWS_AT_ONCE)):
        texts = [record.text if isinstance(record, SequenceRecord) else "" for record in group]
        # Typed in a sequence, the name of a special token is text; tokenizers of single letters find no such name.
        encoded = tokenizer(texts, split_special_tokens=tokenizer.is_fast, verbose=False)["input_ids"]
        for record, ids in zip(group, encoded, strict=True):
            error = record if isinstance(record, DataError) else _unknown_letter(record, ids, tokenizer)
            yield {"input_ids": ids, "origin": record.origin, "error": reject_line(error) if error else None}


def _unknown_letter(record: SequenceRecord, ids: list[int], tokenizer: PreTrainedTokenizerBase) -> DataError | None:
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


def sequence_records(path: Path, name: str, encoding: str | None = None) -> Iterator[SequenceRecord | DataError]:
    """The sequences in a FASTA file, or in plain text with one on each line."""
    with file_errors(name), open_text(path, name, encoding) as stream:
        lines = ((number, text) for number, line in enumerate(stream, start=1) if (text := line.strip("\ufeff \t\r\n")))
        leading = []
        for number, text in lines:
            leading.append((number, text))
            if not text.startswith((";", "#")):  # Either may be a comment above FASTA's first header.
                break
        is_fasta = bool(leading) and leading[-1][1].startswith(">")
        if is_fasta:
            records = _fasta(chain(leading[-1:], lines))
        else:
            records = ((number, "", text) for number, text in chain(leading, lines))
        for row, (number, header, text) in enumerate(records, start=1):
            origin = format_origin(name, row, number)
            try:
                check_decoded(text)
                if not text:
                    raise DataError(
                        f"{quoted(header)} has no sequence", "Add one, or remove the header.", cause="missing text"
                    )
            except DataError as error:
                yield error.at(origin)
            else:
                yield SequenceRecord(origin, text, is_fasta)


def _fasta(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """Each record's line number, header and residues, in upper case and without the closing `*` of a stop codon."""
    start, header, pieces = 0, "", [""]
    for number, text in chain(lines, [(0, ">")]):
        if text.startswith(">"):
            if header:
                yield start, header, "".join(pieces).upper().removesuffix("*")
            start, header, pieces = number, text, []
        elif not text.startswith(";"):
            pieces += text.split()
