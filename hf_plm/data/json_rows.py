"""JSON arrays and JSON Lines, read a row at a time with numbers kept as they are written."""

import json
import re
from collections.abc import Iterator
from typing import IO

from hf_plm.data.text import Record, format_origin
from hf_plm.errors import DataError
from hf_plm.rows.text_values import (
    DECODER,
    MAX_ROW_CHARACTERS,
    broken_json,
    check_limits,
    parse_json,
    row_too_large,
    too_deep,
)

_CHUNK = 2**18
_BLANK = re.compile(r"[\s\ufeff]*")


def json_rows(stream: IO[str], name: str) -> Iterator[Record]:
    """Raises `DataError` where it cannot tell where the next row starts."""
    lines = [line.strip("\ufeff \t\r") for line in stream.read(_CHUNK).split("\n") if line.strip("\ufeff \t\r")][:20]
    stream.seek(0)
    # The first lines tell JSON Lines from an array, and from objects that are printed over several lines each.
    whole_lines = sum(line.startswith(("{", "[")) and line.endswith(("}", "]")) for line in lines)
    opens_array = bool(lines) and lines[0].startswith("[") and not (len(lines) > 1 and lines[0].endswith("]"))
    spans_lines = bool(lines) and lines[0].startswith("{") and 2 * whole_lines < len(lines) - 1
    if opens_array or (spans_lines and not lines[1].startswith("{")):
        return ValueReader(stream, name).rows()
    return _json_lines(stream, name)


def _json_lines(stream: IO[str], name: str) -> Iterator[Record]:
    row = number = 0
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        text = line.strip("\ufeff\x1a \t\r\n")
        if not text:
            continue
        row += 1
        if len(line) > MAX_ROW_CHARACTERS:
            yield Record(format_origin(name, row, number), row, row_too_large())
            while line and not line.endswith(("\n", "\r")):
                line = stream.readline(_CHUNK)
            continue
        try:
            value = parse_json(text.removesuffix(","))
        except DataError as error:
            value = error
        yield Record(format_origin(name, row, number), row, value)


class ValueReader:
    """JSON values of any size, through a buffer of about one row."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name = stream, name
        self._buffer, self._position, self._lines_before = "", 0, 0

    def rows(self) -> Iterator[Record]:
        """The items of arrays, or objects that follow one another."""
        row, in_array = 0, False
        while mark := self._peek():
            if mark == ",":
                self._position += 1
                continue
            if mark == ("]" if in_array else "["):
                in_array = not in_array
                self._position += 1
                continue
            row += 1
            try:
                value, text = self._value()
            except DataError as error:
                raise error.at(format_origin(self._name, row, self.line)) from None
            try:
                value = check_limits(value, text)
            except DataError as error:
                value = error
            yield Record(format_origin(self._name, row), row, value)
        if in_array:
            problem = "the file ends before its array is closed"
            raise DataError(
                problem,
                "It was probably cut short; copy it again.",
                cause="broken JSON",
                origin=format_origin(self._name, row + 1),
            )

    @property
    def line(self) -> int:
        return self._lines_before + self._buffer.count("\n", 0, self._position) + 1

    def is_at_end(self) -> bool:
        return not self._peek()

    def members(self) -> Iterator[tuple[str, object]]:
        """The keys and values of an object. An array comes as an iterator, which is good until the next member."""
        for _ in self._items("{", "}"):
            key = self._next_value()
            self._expect(":")
            if self._peek() != "[":
                yield str(key), self._next_value()
                continue
            items = (self._next_value() for _ in self._items("[", "]"))
            yield str(key), items
            for _ in items:
                pass

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        """Stops at the start of each item."""
        self._expect(opening)
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._expect(",")
        self._position += 1

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise broken_json(
                json.JSONDecodeError(f"Expecting {mark!r}", self._buffer, self._position), "Mend the JSON."
            )
        self._position += 1

    def _next_value(self) -> object:
        self._peek()
        return check_limits(*self._value())

    def _fill(self) -> bool:
        """Drop what was used, and read at least as much again as is left."""
        chunk = self._stream.read(max(_CHUNK, len(self._buffer) - self._position))
        if chunk:
            self._lines_before += self._buffer.count("\n", 0, self._position)
            self._buffer, self._position = self._buffer[self._position :] + chunk, 0
        return bool(chunk)

    def _peek(self) -> str:
        while True:
            blank = _BLANK.match(self._buffer, self._position)
            self._position = blank.end() if blank else self._position
            if self._position < len(self._buffer) or not self._fill():
                return self._buffer[self._position : self._position + 1]

    def _value(self) -> tuple[object, str]:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise too_deep() from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if may_go_on and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    raise row_too_large() from None
                if may_go_on and self._fill():
                    continue
                self._position = error.pos
                raise broken_json(error, "Mend the JSON; no row after it can be found until then.") from None
            if end < len(self._buffer) or not self._fill():
                start, self._position = self._position, end
                return value, self._buffer[start:end]
