"""The text of one row or cell: its limits, and its JSON, with numbers kept as they are written."""

import json
import re

from hf_plm.errors import DataError, quoted

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_NESTING = 100
SET_ENCODING = "Save the whole file as UTF-8, or name its encoding with the setting encoding, such as cp1252 or gbk."
_UNDECODED = re.compile("[\udc80-\udcff]")


class Number(str):
    """A JSON number, as its text: `1.50` is not `1.5` when it is an answer."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


# pandas writes a missing value as NaN.
DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None, strict=False)


def parse_json(text: str) -> object:
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise broken_json(error, "Mend the JSON, or remove the row.") from None
    except RecursionError:
        raise too_deep() from None
    return check_limits(value, text)


def check_limits(value: object, text: str) -> object:
    if len(text) > MAX_ROW_CHARACTERS:
        raise row_too_large()
    check_decoded(text)
    # Counting brackets is quick, and spares most rows the walk through their levels.
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            children = (
                item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
            )
            level = [child for group in children for child in group if isinstance(child, dict | list)]
        if level:
            raise too_deep()
    return value


def broken_json(error: json.JSONDecodeError, remedy: str) -> DataError:
    near = quoted(error.doc[max(error.pos - 30, 0) : error.pos + 30])
    return DataError(f"the JSON is broken ({error.msg.removesuffix(' at')}, near {near})", remedy, cause="broken JSON")


def too_deep() -> DataError:
    return DataError(
        f"the JSON is nested past the limit of {MAX_NESTING} levels", "Flatten it.", cause="nested too deeply"
    )


def check_decoded(text: str) -> None:
    if not text.isascii() and (match := _UNDECODED.search(text)):
        problem = f"the byte 0x{ord(match[0]) - 0xDC00:02x} cannot be decoded"
        raise DataError(problem, SET_ENCODING, cause="unknown encoding")


def row_too_large() -> DataError:
    return DataError(
        f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters",
        "Keep large media in files, and check for a quote or bracket that is never closed.",
        cause="row over the size limit",
    )
