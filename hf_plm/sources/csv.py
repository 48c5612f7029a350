"""CSV and TSV, as spreadsheets save them and as scripts and people write them."""

import csv
import io
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any

from hf_plm.core.origin import Origin
from hf_plm.errors import DataError, quoted
from hf_plm.rows.fields import MAX_ROW_CHARACTERS, check_decoded, row_too_large
from hf_plm.sources.shuffling import ROWS_PER_BOOKMARK, Bookmark, SeekableRows
from hf_plm.sources.tables import Cells, TableHeader, find_header, no_header
from hf_plm.sources.text import KnownColumns, Record

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_CHARACTERS = 2**18
_QUOTING_WITHIN_CHARACTERS = 2**24  # from the first quote on
_QUOTE_THE_CELL = 'Put quotes around the whole cell, and write each quote inside it twice ("").'


class CsvRows(SeekableRows):
    """Each record's value holds its cells by column."""

    def __init__(self, stream: IO[str], name: str, known: KnownColumns) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        self._stream, self._name = stream, name
        head = stream.read(_HEADER_WITHIN_CHARACTERS).removeprefix("\ufeff")
        headers = [(*found, mark) for mark in _DELIMITERS if (found := find_header(_leading(head, mark), known))]
        try:
            check_decoded("".join(min(headers)[1][1]) if headers else head)
        except DataError as error:
            raise error.at(name) from None
        if not headers:
            raise no_header(name, head.partition("\n")[0].strip())
        _, (line, header), self._delimiter = min(headers, key=lambda found: found[0])
        self._header = TableHeader(header, name, known, f"Put quotes around text that holds {self._delimiter!r}.")
        self._width = len(header)
        self._dialect: dict[str, Any] = {"delimiter": self._delimiter, "strict": True}
        if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]) and header[0] == header[0].strip():
            self._dialect["skipinitialspace"] = True  # Typed by hand as `a, b`: the space belongs to the separator.
        stream.seek(0)
        for _ in range(line - 1):
            stream.readline()
        next(csv.reader(self._lines([], stream.readline().removeprefix("\ufeff")), delimiter=self._delimiter))
        self._start = stream.tell(), 0, line + sum(cell.count("\n") for cell in header)

    def bookmarks(self) -> Iterator[Bookmark]:
        yield self._start
        for row, _, last_line, _ in self._records(*self._start):
            if row % ROWS_PER_BOOKMARK == 0:
                yield self._stream.tell(), row, last_line

    def rows(self, start: Bookmark | None = None) -> Iterator[Record]:
        for row, line, _, cells in self._records(*start or self._start):
            yield self._header.record(row, line, cells)

    def _records(self, position: int, row: int, last_line: int) -> Iterator[tuple[int, int, int, list[str]]]:
        """Each row's number, its first and last line, and its cells."""
        self._stream.seek(position)
        while first := self._stream.readline(MAX_ROW_CHARACTERS + 1):
            lines: list[str] = []
            try:
                cells = self._cells(first, lines)
            except DataError as error:
                raise error.at(Origin.of(self._name, row + 1, last_line + 1)) from None
            line, last_line = last_line + 1, last_line + len(lines)
            if self._header.is_row(cells):
                yield (row := row + 1), line, last_line, cells

    def _cells(self, first: str, lines: list[str]) -> list[str]:
        """Those of the record that starts with this line. An open quote swallows rows, so there is no skipping it."""
        is_tsv = self._delimiter == "\t"
        quote = None if is_tsv and '"' in first and not self._uses_quoting else '"'
        try:
            cells = next(csv.reader(self._lines(lines, first), quotechar=quote, **self._dialect))
        except csv.Error as error:
            raise DataError(f"a quote is out of place ({error})", _QUOTE_THE_CELL, cause="broken CSV") from None
        if is_tsv and self._are_rows(lines):
            raise DataError(
                f"a quote in {quoted(first.strip())} joins {len(lines)} lines that look like rows",
                f"If they are rows, the quote is text. {_QUOTE_THE_CELL} If they are one row, save the file as CSV.",
                cause="broken CSV",
            )
        return cells

    def _lines(self, taken: list[str], first: str) -> Iterator[str]:
        """They are added to `taken` as they are used. A record over the limit is refused before it is read whole."""
        line, room = first, MAX_ROW_CHARACTERS
        while line:
            if len(line) > room:
                raise row_too_large()
            room -= len(line)
            taken.append(line)
            yield line
            line = self._stream.readline(room + 1)

    def _are_rows(self, lines: list[str]) -> bool:
        """Whether the lines of one record would also pass for a row each."""
        if len(lines) == 1:
            return False
        widths = [line.count("\t") + 1 for line in lines if line.strip()]
        return 2 * sum(1 < width <= self._width for width in widths) > len(widths)

    @cached_property
    def _uses_quoting(self) -> bool:
        """Spreadsheets quote the cells of a TSV; in one that a script wrote, a quote is text like any other."""
        position, size = self._stream.tell(), 0
        self._stream.seek(self._start[0])
        try:
            while size < _QUOTING_WITHIN_CHARACTERS and (first := self._stream.readline(MAX_ROW_CHARACTERS + 1)):
                lines: list[str] = []
                cells = next(csv.reader(self._lines(lines, first), **self._dialect))
                if not self._are_rows(lines) and (len(lines) > 1 or any(_is_escaped(cell, first) for cell in cells)):
                    break  # That is no accident, so a stray quote further on is an error.
                size += sum(map(len, lines)) if size or '"' in first else 0
        except (csv.Error, DataError):
            return False
        finally:
            self._stream.seek(position)
        return True


def _is_escaped(cell: str, line: str) -> bool:
    return '"' in cell and '"{}"'.format(cell.replace('"', '""')) in line


def _leading(head: str, delimiter: str) -> Iterator[Cells]:
    reader, line = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter), 1
    for cells in reader:
        yield line, cells
        line = reader.line_num + 1
