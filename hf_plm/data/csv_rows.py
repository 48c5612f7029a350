"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from hf_plm.data.cache import warn_about_source
from hf_plm.data.text import MAX_ROW_CHARACTERS, CountKnownColumns, Record, check_decoded, format_origin, row_too_large
from hf_plm.data.values import mapping_hint
from hf_plm.errors import DataError, quoted

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30


def csv_rows(stream: IO[str], name: str, count_known: CountKnownColumns) -> Iterator[Record]:
    """Each record's value holds its cells by column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines_above, delimiter = _find_header(stream, name, count_known)
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    if delimiter == "\t" and not _uses_quoting(stream, name):
        dialect["quoting"] = csv.QUOTE_NONE
    stream.seek(0)
    reader = csv.reader(islice(stream, lines_above, None), **dialect)
    header: list[str] = []
    row = 0
    while True:
        line = lines_above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # An open quote swallows the rows after it, so there is no skipping this one alone.
            raise _syntax_error(error).at(format_origin(name, row + 1, line)) from None
        if cells is None:
            return
        if not header:
            header = cells
            spaced = (
                len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]) and header[0] == header[0].strip()
            )
            if spaced:  # Typed by hand as `a, b`: the space belongs to the separator.
                lines_above += reader.line_num
                reader = csv.reader(stream, skipinitialspace=True, **dialect)
            _check_header(header, count_known, format_origin(name, 1, line))
        elif any(cell.strip() for cell in cells) and _names(cells) != _names(header):
            row += 1
            try:
                value: object = _by_column(header, cells, delimiter)
            except DataError as error:
                value = error
            yield Record(format_origin(name, row, line), row, value)


def _uses_quoting(stream: IO[str], name: str) -> bool:
    """Spreadsheets quote the cells of a TSV; in one that a script wrote, a quote is text like any other."""
    stream.seek(0)
    try:
        swallowed = [
            cell
            for cells in csv.reader(stream, delimiter="\t", strict=True)
            for cell in cells
            if "\t" in cell and "\n" in cell
        ]
    except csv.Error:
        return False
    if swallowed:
        warn_about_source(
            f"{name}: the quoted cell {quoted(swallowed[0])} holds tabs and line ends. If it is several rows, "
            "remove its quotes."
        )
    return True


def _names(cells: list[str]) -> list[str]:
    return [name for cell in cells if (name := cell.strip("\ufeff "))]


def _find_header(stream: IO[str], name: str, count_known: CountKnownColumns) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""
    lines = [stream.readline(2**16) for _ in range(_HEADER_WITHIN_LINES)]
    candidates = []
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = _names(next(csv.reader([line], delimiter=delimiter), []))
            if known := count_known(cells):
                # The most known columns win, then the fewest others: a title may use the same words, among others.
                unknown = len(cells) - known if known > 1 else 0
                candidates.append((-known, unknown, number, _DELIMITERS.index(delimiter)))
    if candidates:
        *_, number, choice = min(candidates)
        return number, _DELIMITERS[choice]
    raise DataError(
        f"no header with known columns was found; the file starts with {quoted(lines[0].strip())}",
        f"Name the columns question, answer and image. {mapping_hint('question')}",
        cause="unknown shape",
        origin=name,
    )


def _check_header(header: list[str], count_known: CountKnownColumns, origin: str) -> None:
    names = [cell.strip().lower() for cell in header]
    for name in names:
        if names.count(name) > 1 and count_known([name]):
            raise DataError(
                f"the header has two columns named {name!r}", "Rename one.", cause="ambiguous columns", origin=origin
            )


def _by_column(header: list[str], cells: list[str], delimiter: str) -> dict[str, str | None]:
    check_decoded("".join(cells))
    named = max(index for index, column in enumerate(header, start=1) if column.strip())
    unnamed = [cell for cell in cells[named:] if cell.strip()]
    if unnamed:
        raise DataError(
            f"the row has {len(cells)} cells under {named} columns; {quoted(unnamed[0])} is left over",
            f"Put quotes around text that holds {delimiter!r}.",
            cause="broken CSV",
        )
    return dict.fromkeys(header) | {column: cell or None for column, cell in zip(header, cells, strict=False)}


def _syntax_error(error: csv.Error) -> DataError:
    if "field limit" in str(error):
        return row_too_large()
    return DataError(
        f"a quote is out of place ({error})",
        'Put quotes around the whole cell, and write each quote inside it twice ("").',
        cause="broken CSV",
    )
