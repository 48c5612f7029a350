"""Sequences from FASTA, or from plain text with one on each line."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from hf_plm.data.text import check_decoded, open_text, place, reading
from hf_plm.errors import DataError, quoted


class SequenceRecord(NamedTuple):
    origin: str
    text: str
    is_fasta: bool


def sequence_records(path: Path, name: str) -> Iterator[SequenceRecord | DataError]:
    with reading(name), open_text(path, name) as stream:
        lines = ((number, text) for number, line in enumerate(stream, start=1) if (text := line.strip("\ufeff \t\r\n")))
        leading = []
        for number, text in lines:
            leading.append((number, text))
            if not text.startswith((";", "#")):  # Either may be a comment above FASTA's first header.
                break
        is_fasta = bool(leading) and leading[-1][1].startswith(">")
        records = (
            _fasta(chain(leading[-1:], lines))
            if is_fasta
            else ((number, "", text) for number, text in chain(leading, lines))
        )
        for row, (number, header, text) in enumerate(records, start=1):
            origin = place(name, row, number)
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
