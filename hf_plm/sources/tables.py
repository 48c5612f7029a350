"""What CSV files and workbooks share: finding a table's header, and making rows of its cells, which are all text."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from hf_plm.core.origin import Origin
from hf_plm.errors import DataError, quoted
from hf_plm.rows.fields import check_decoded, mapping_hint, normalize_key
from hf_plm.sources.text import KnownColumns, Record

HEADER_WITHIN_RECORDS = 30

Cells = tuple[int, list[str]]  # a record's first line, and its cells


class HeaderRank(NamedTuple):
    """The lowest is the likeliest header."""

    has_one_known_column: bool
    is_title: bool
    line: int
    negative_width: int


def find_header(records: Iterable[Cells], known: KnownColumns) -> tuple[HeaderRank, Cells] | None:
    """The first plausible record, after a key by which it compares with those that other separators give."""
    filled = [record for record in islice(records, HEADER_WITHIN_RECORDS) if any(map(str.strip, record[1]))]
    counts = [known.number_among(cells) for _, cells in filled]
    candidates = []
    for index, (line, cells) in enumerate(filled):
        # A title may use the same words. It reads as prose, or stands above a header of another width.
        is_title = any(cell.startswith(" ") and not known.number_among([cell]) for cell in cells)
        if index + 1 < len(filled) and counts[index + 1] > 1:
            is_title = is_title or len(filled[index + 1][1]) != len(cells)
        if counts[index]:
            candidates.append((HeaderRank(counts[index] < 2, is_title, line, -len(cells)), (line, cells)))
    return min(candidates, default=None)


def no_header(name: str, start: object) -> DataError:
    return DataError(
        f"no header with known columns was found; the file starts with {quoted(start)}",
        f"Name the columns question, answer and image. {mapping_hint('question')}",
        cause="unknown row format",
        origin=name,
    )


class TableHeader:
    """`remedy` is for a row with too many cells."""

    def __init__(self, cells: list[str], name: str, known: KnownColumns, remedy: str) -> None:
        names = list(map(normalize_key, cells))
        for one in names:
            if known.number_among([one]) and names.count(one) > 1:
                problem = f"the header has two columns named {one!r}"
                raise DataError(problem, "Rename one.", cause="ambiguous columns", origin=name)
        self._cells, self._names, self._name, self._remedy = cells, _names(cells), name, remedy
        self._width = max(index for index, one in enumerate(names, start=1) if one)

    def is_row(self, cells: list[str]) -> bool:
        """It is not if it is empty, or is the header again, as where files were joined."""
        return _names(cells) not in ([], self._names)

    def record(self, number: int, line: int, cells: list[str]) -> Record:
        value: object = dict.fromkeys(self._cells) | {
            key: cell for key, cell in zip(self._cells, cells, strict=False) if cell
        }
        try:
            check_decoded("".join(cells))
            if extra := [cell for cell in cells[self._width :] if cell.strip()]:
                problem = f"the row has {len(cells)} cells under {self._width} columns; {quoted(extra[0])} is left over"
                raise DataError(problem, self._remedy, cause="broken CSV")
        except DataError as error:
            value = error
        return Record(Origin.of(self._name, number, line), value)


def _names(cells: list[str]) -> list[str]:
    return [name for cell in cells if (name := cell.strip().strip("\ufeff"))]
