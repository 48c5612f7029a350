"""The options of a multiple-choice question, as lines `A. …`, and an answer that gives one by its index."""

import re
from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral
from string import ascii_uppercase
from typing import NamedTuple

from hf_plm.conversation.fields import Fields, as_text, is_empty
from hf_plm.data.json_rows import Number
from hf_plm.data.values import as_list, parse_cell_if_valid
from hf_plm.errors import DataError, bad_value, quoted

OPTION_LISTS = ("options", "choices", "candidates")
ANSWER_INDICES = ("answer_index", "answer_idx", "correct_choice_idx")
OPTION_COLUMN = re.compile(r"(?:option|choice|opt|op)[ _-]?([a-j]|\d)|([a-j])|a(\d)")
_LABEL = re.compile(r"[A-Za-z]|\d\d?")


class Options(NamedTuple):
    texts: list[str]
    labels: list[str]  # the row's own names for them, if it has any
    are_numbers: bool = False

    def added_to(self, question: str) -> str:
        if self.are_listed_in(question):
            return question
        lines = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False)]
        return "\n".join([question, *lines] if question else lines)

    def are_listed_in(self, question: str) -> bool:
        pairs = zip(ascii_uppercase, self.texts, strict=False)
        return all(re.search(rf"\b{letter}\s*[.):\]]\s*{re.escape(text.strip())}", question) for letter, text in pairs)

    def answer_for(self, answer: object, name: str) -> object:
        """An index becomes its letter. A letter, an option's text and any other text stay as they are."""
        is_number = _is_integer(answer)
        if not (is_number or (isinstance(answer, str) and answer.isascii() and answer.isdecimal())):
            return answer
        text = str(answer)
        labels = self.labels if text in self.labels or "1" in self.labels else list(map(str, range(len(self.texts))))
        if text in self.texts and name not in ANSWER_INDICES:
            if text not in labels or not is_number:
                return answer
            if self.are_numbers and labels.index(text) != self.texts.index(text):
                raise DataError(
                    f"{name} is {text}, which may be that option or an index into {quoted(self.texts)}",
                    "Write the option's letter, or put the index under answer_index.",
                    cause="ambiguous answer",
                )
        if text not in labels:
            raise bad_value(name, answer, f"a letter, or an index from {labels[0]} to {labels[-1]}")
        return ascii_uppercase[labels.index(text)]


def as_options(value: object) -> Options | None:
    """The options in a list, or in an object by their labels. None for a value of any other form."""
    value = parse_cell_if_valid(value)
    labels: list[object] = []
    if isinstance(value, Mapping) and value.keys() == {"text", "label"}:  # as in ARC
        value = as_list(value, "options")
    if isinstance(value, list | tuple) and all(isinstance(item, Mapping) and "text" in item for item in value):
        labels, value = [item.get("label") for item in value], [item["text"] for item in value]
    elif isinstance(value, Mapping) and all(_LABEL.fullmatch(str(key)) for key in value):
        labels = sorted(key for key in value if not is_empty(value[key]))
        value = [value[key] for key in labels]
    if not isinstance(value, list | tuple) or not value or any(isinstance(item, Mapping | list) for item in value):
        return None
    if len(value) > len(ascii_uppercase):
        raise bad_value("the list of options", value, f"at most {len(ascii_uppercase)} options")
    texts = [as_text(item, "an option") for item in value]
    own_letters = [re.match(rf"\(?{one}[.):]\s*", text) for one, text in zip(ascii_uppercase, texts, strict=False)]
    if all(own_letters):
        texts = [match.string[match.end() :] for match in own_letters if match]
    return Options(texts, [str(label) for label in labels if label is not None], all(map(_is_integer, value)))


def take_options(row: Fields, answer: object) -> Options | None:
    """From a list, or from columns of their own, such as `A` and `B` or `option_1` and `option_2`."""
    for name in OPTION_LISTS:
        if name in row and (options := as_options(row.peek(name))):
            row.take(name)
            return options
    columns = {label: name for name in row if (label := _option_label(name)) and not is_empty(row.peek(name))}
    labels = "".join(sorted(columns))
    if len(labels) < 2 or not any(run.startswith(labels) for run in ("abcdefghij", "0123456789", "123456789")):
        return None
    # Columns `a` and `b` may as well be the terms of a sum.
    if "a" in row and row.spelling("a").islower() and str(answer).strip().lower() not in ("", *columns):
        return None
    return as_options({label: row.take(name) for label, name in columns.items()})


@lru_cache(maxsize=4096)
def _option_label(name: str) -> str | None:
    match = OPTION_COLUMN.fullmatch(name)
    return match and (match[1] or match[2] or match[3])


def _is_integer(value: object) -> bool:
    if isinstance(value, Number):
        return value.removeprefix("-").isdecimal()
    return isinstance(value, Integral) and not isinstance(value, bool)
