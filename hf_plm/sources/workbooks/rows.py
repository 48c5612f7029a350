"""A workbook's rows: those of every sheet that has a header and is of the split."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile, is_zipfile

from openpyxl.utils import get_column_letter

from hf_plm.cache import warn_about_source
from hf_plm.errors import DataError, quoted
from hf_plm.rows.choices import OPTION_COLUMN
from hf_plm.rows.fields import normalize_key
from hf_plm.sources.splits import TRAIN, split_named_in
from hf_plm.sources.tables import HEADER_WITHIN_RECORDS, Cells, TableHeader, find_header, no_header
from hf_plm.sources.text import KnownColumns, Record
from hf_plm.sources.workbooks.ods import ods_sheets
from hf_plm.sources.workbooks.sheet import PICTURE, Cell, Sheet
from hf_plm.sources.workbooks.xls import xls_sheets
from hf_plm.sources.workbooks.xlsx import xlsx_sheets

_MEASURES = ("width", "height", "start_time", "end_time")  # No model sees their text, and it may be rounded.


class Workbook:
    """Of a sheet that is not read, only the first lines are looked at."""

    def __init__(self, sheets: Sequence[Sheet], name: str, known: KnownColumns) -> None:
        self._name, self._known = name, known
        self._sheets = {sheet.name: sheet for sheet in sheets}
        self._tops = {sheet.name: top for sheet in sheets if (top := _top_of(sheet))}
        self._headers = {one: found[1] for one, top in self._tops.items() if (found := find_header(top, known))}
        if not self._headers:
            raise no_header(name, next((top[0][1] for top in self._tops.values()), ""))

    @property
    def parts(self) -> list[str]:
        """The sheets that `split` can name."""
        return list(self._headers)

    def rows(self, split: str | None) -> Iterator[Record]:
        chosen = self._choose(split)
        if others := [one for one in self._tops if one not in self._headers]:
            warn_about_source(f"{self._name}: the sheets {quoted(others)} have no known column, and are not read.")
        for one in chosen:
            is_default = one == chosen[0] and (split in (None, TRAIN) or len(self._headers) == 1)
            for record in self._sheet_rows(self._sheets[one], *self._headers[one]):
                yield record if is_default else record._replace(origin=record.origin.within(one))

    def _choose(self, split: str | None) -> list[str]:
        if split in self._headers:
            return [split]
        # A sheet of notes may name one column, and a lookup table several that hold no text.
        tables = [one for one, (_, cells) in self._headers.items() if self._is_for_rows(cells)] or self.parts[:1]
        if len(tables) == 1:
            return tables
        training, unnamed = ([one for one in tables if split_named_in(one) == name] for name in (TRAIN, None))
        if bool(training) == bool(unnamed) or (split not in (None, TRAIN) and len(unnamed) < len(tables)):
            raise DataError(
                f"the workbook has rows on the sheets {quoted(tables)}, and it is unclear which are the split "
                f"{split or TRAIN!r}",
                "Set split to one sheet's name, or put train in the name of each sheet to train on.",
                origin=self._name,
            )
        return training or unnamed

    def _is_for_rows(self, header: list[str]) -> bool:
        return self._known.number_among(header) > 1 and self._known.is_row(dict.fromkeys(header))

    def _sheet_rows(self, sheet: Sheet, header_line: int, names: list[str]) -> Iterator[Record]:
        self._refuse_pictures(sheet, header_line)
        header = TableHeader(names, self._name, self._known, "Give its column a name.")
        lines = {line: cells for line, cells in sheet.lines() if line > header_line}
        numbers = list(lines)
        for merge in sheet.merges():  # Down a column, they show one value for several rows.
            column = merge.columns.start
            if cell := lines.get(merge.lines.start, {}).get(column):
                for line in numbers[bisect_left(numbers, merge.lines.start) : bisect_left(numbers, merge.lines.stop)]:
                    lines[line][column] = cell
        keys = list(enumerate(map(normalize_key, names)))
        measures = [column for column, key in keys if key in _MEASURES]
        read = [column for column, key in keys if key in self._known.names or OPTION_COLUMN.fullmatch(key)]
        number = 0
        for line, cells in lines.items():
            cells |= {one: Cell(f"{cells[one].number:.15g}") for one in measures if one in cells and cells[one].number}
            if header.is_row(texts := _texts(cells)):
                record = header.record(number := number + 1, line, texts)
                yield record._replace(value=_fault_in(cells, read, line) or record.value)

    def _refuse_pictures(self, sheet: Sheet, header_line: int) -> None:
        """They float above the cells, so their rows would be a guess. One beside the title is a logo."""
        for line in sheet.picture_lines():
            if line is None or line > header_line:
                raise DataError(
                    f"the sheet {sheet.name!r} has a picture pasted into it{f', on line {line}' if line else ''}",
                    "Save the pictures as files, name those in a column called image, and delete them from the sheet.",
                    cause="pasted picture",
                    origin=self._name,
                )


def _top_of(sheet: Sheet) -> list[Cells]:
    return [(line, _texts(cells)) for line, cells in islice(sheet.lines(), HEADER_WITHIN_RECORDS)]


def _texts(cells: dict[int, Cell]) -> list[str]:
    return [cells[column].text if column in cells else "" for column in range(max(cells) + 1)]


def _fault_in(cells: dict[int, Cell], read: list[int], line: int) -> DataError | None:
    for column, cell in cells.items():
        if cell.fault and (column in read or cell == PICTURE):
            return DataError(
                f"the cell {get_column_letter(column + 1)}{line} {cell.fault}",
                "Type its value in; for a picture, the path of its file.",
                cause="bad value",
            )
    return None


@contextmanager
def open_workbook(path: Path, name: str, known: KnownColumns) -> Iterator[Workbook]:
    """The content tells the format, whatever the name."""
    with path.open("rb") as stream:
        try:
            sheets: Sequence[Sheet]
            if not (stream.read(2) == b"PK" and is_zipfile(stream)):
                sheets = xls_sheets(path.read_bytes())
            elif "content.xml" in (archive := ZipFile(stream)).namelist():
                sheets = ods_sheets(archive)
            else:
                sheets = xlsx_sheets(stream)
            yield Workbook(sheets, name, known)
        except DataError:
            raise
        except (BadZipFile, ParseError, LookupError, OSError, TypeError, ValueError) as error:
            problem = f"the file is an archive, or a spreadsheet that cannot be read ({error})"
            remedy = "Unpack it, or save it as .xlsx or CSV, with no password."
            raise DataError(problem, remedy, cause="unreadable file", origin=name) from None
