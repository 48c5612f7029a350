"""The answer that a row teaches, and those that it accepts, from text, JSON, a box, or several annotators' answers."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import NamedTuple

from hf_plm.core.annotation import NO_ANNOTATION, Annotation, LabelKind
from hf_plm.errors import DataError, quoted
from hf_plm.rows.choices import ANSWER_INDICES, ANSWER_TEXT, Options
from hf_plm.rows.fields import Fields, Number, as_text, is_empty, mapping_flag, parse_cell_if_valid
from hf_plm.rows.json_labels import is_json_label, label_in_text
from hf_plm.rows.media import kind_of

ANSWERS = ("answer", "response", "output", "answers")
AGREED_ANSWER = "multiple_choice_answer"  # VQA's name for the answer that its annotators agreed on
ALL_ANSWERS = (*ANSWERS, *ANSWER_INDICES, ANSWER_TEXT, AGREED_ANSWER)
"""Of these keys, the first that a row has gives its answer."""

_PROMPTS = ("question", "query", "input", "instruction", "prompt", "system", "system_prompt")
_STARTS_TEXT_LIST = re.compile(r"""\[\s*['"]""")
_ASKS_FOR_LIST = re.compile(r"\bjson\b|\b(python|as an?|return an?|output an?) (list|array)\b|\blist format", re.I)


class RowAnswer(NamedTuple):
    taught: object  # text, or the index of an option
    name: str  # its key
    accepted: tuple[str, ...] = ()
    annotation: Annotation = NO_ANNOTATION  # if the row has options

    def among(self, options: Options, row: Fields) -> "RowAnswer":
        """With each index as its option's letter."""
        accepted = [options.answer_for(one, "answers", row) if options.fit(one) else one for one in self.accepted]
        taught = options.answer_for(self.taught, self.name, row)
        is_one = taught == "" or options.letter_for(taught)
        annotation = Annotation(LabelKind.OPTIONS, options=options.texts) if is_one else Annotation(LabelKind.OPEN)
        return RowAnswer(taught, self.name, tuple(map(str, accepted)), annotation)

    def in_brackets(self, options: Options) -> "RowAnswer":
        """As PLM gives an option."""

        def bracketed(answer: object) -> str:
            return f"({letter})" if (letter := options.letter_for(answer)) else str(answer)

        return self._replace(taught=bracketed(self.taught), accepted=tuple(map(bracketed, self.accepted)))


def take_answer(row: Fields, name: str) -> RowAnswer:
    """The answer under this key. Every listed answer is accepted, repeats included, with the taught one first."""
    accepted, value = take_listed(row, "answers"), row.take(name)
    if name == ANSWER_TEXT:
        taught: object = as_written(value, name)
    elif name == "answers" and not is_empty(row.peek(AGREED_ANSWER)):
        taught = as_text(row.take(AGREED_ANSWER), AGREED_ANSWER)
    elif name == "answers" and accepted:
        taught = _most_common(accepted)
    elif name == "answers":
        taught = _unlisted(row, value)
    elif is_json_label(value):
        taught = as_written(value, name)
    elif name == "answer" and (label := label_in_text(row, value)) is not None:
        taught = as_written(label, name)
    elif isinstance(value, list | tuple):
        taught = _from_list(row, name, value)
    elif (items := texts_in_cell(value)) and (name == "answer" or not row.find("instruction", "prompt")):
        # Under Alpaca's `output` or TRL's `completion`, it is what some model wrote.
        taught = value
        if _lists_alternatives(row) or (len(items) == 1 and str(value).startswith("['")):
            taught, accepted = _most_common(items), accepted or tuple(items)
        elif not any(_ASKS_FOR_LIST.search(str(row.peek(key))) for key in row.find_all(_PROMPTS)):
            raise list_error(row, name, "answers")
    else:
        taught = value
    if accepted:
        place = accepted.index(str(taught) if str(taught) in accepted else _most_common(accepted))
        accepted = (accepted[place], *accepted[:place], *accepted[place + 1 :])
    return RowAnswer(taught, name, accepted)


def take_listed(row: Fields, name: str) -> tuple[str, ...]:
    """The items of a list of alternatives, which a table holds as text. Empty if the key holds no such list."""
    if (given := row.peek(name)) is None:
        return ()
    items = parse_cell_if_valid(given)
    if isinstance(items, Mapping) and not items.keys().isdisjoint(("text", "answer")):  # as in SQuAD
        items = row.child(items, name).take("text", "answer")
        items = [items] if isinstance(items, str) else items
    elif isinstance(items, list | tuple) and not _are_alternatives(row, name, items):
        return ()
    if not isinstance(items, list | tuple):
        return ()
    row.take(name)
    label = f"an item of {name}"
    return tuple(
        as_text(row.child(one, name).take("answer"), label)
        if isinstance(one, Mapping)
        else (as_written if is_box(one) else as_text)(one, label)
        for one in items
    )


def _are_alternatives(row: Fields, name: str, items: Sequence[object]) -> bool:
    """Brackets also hold a box, an interval or a formula. Raises `DataError` if there is no telling."""
    given = row.peek(name)
    if not items or not all(map(_is_number, items)):
        return not isinstance(given, str) or all(
            isinstance(one, str) or _is_number(one) or (isinstance(one, Mapping) and "answer" in one) for one in items
        )
    if isinstance(given, str) and (len(items) in (2, 4) or " ," in given):  # The last is how LaTeX is tokenized.
        return False
    are_votes = len(set(items)) < len(items)
    is_doubtful = not are_votes if isinstance(given, str) else _are_corners(items)
    if is_doubtful:
        raise DataError(
            f"{name} is {quoted(given)}, which may be one answer or a list of them",
            f"If it is one, use {mapping_flag({ANSWER_TEXT: row.spelling(name)})}. If they are alternatives, put "
            "quotes around each number.",
            cause="ambiguous answer",
        )
    return True


def _unlisted(row: Fields, value: object) -> object:
    """What `answers` holds, where that is no list of alternatives."""
    if lists_nothing(value):
        raise DataError(f"answers is {quoted(value)}", "Give the row an answer, or remove it.", cause="missing text")
    if isinstance(value, str) and _STARTS_TEXT_LIST.match(value) and parse_cell_if_valid(value) is value:
        raise DataError(
            f"answers is {quoted(value)}, which starts as a list but is not one",
            f"Mend the list. If it is the answer's text, use {mapping_flag({ANSWER_TEXT: row.spelling('answers')})}.",
            cause="broken JSON",
        )
    return value


def lists_nothing(value: object) -> bool:
    """As `answers` does in a test split, or for a question that has no answer."""
    items = parse_cell_if_valid(value)
    items = items.get("text", items.get("answer")) if isinstance(items, Mapping) else items
    return isinstance(items, list | tuple) and not items


def _from_list(row: Fields, name: str, items: Sequence[object]) -> object:
    is_interval = len(items) == 2 and all(map(_is_number, items)) and row.find("video", "videos", "video_path")
    if is_interval or holds_boxes(items):
        if row.find("options", "choices"):  # They may be the indices of several.
            raise list_error(row, name, "answers")
        return as_written(items, name)
    if len(items) != 1:
        raise list_error(row, name, "answers")
    return items[0]


def list_error(row: Fields, name: str, plural: str) -> DataError:
    theirs = row.spelling(name)
    return DataError(
        f"{theirs} is the list {quoted(row.peek(name))}",
        f"If these are alternatives, use {mapping_flag({plural: theirs})}. To teach the list itself, use "
        f"{mapping_flag({ANSWER_TEXT: theirs})}.",
        cause="ambiguous answer",
    )


def texts_in_cell(value: object) -> list[str]:
    """The items, if the value is a list of texts as a table's cell holds it."""
    if not (isinstance(value, str) and _STARTS_TEXT_LIST.match(value)):
        return []
    items = parse_cell_if_valid(value)
    if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        return []
    return [as_text(item, "an answer") for item in items]


def _lists_alternatives(row: Fields) -> bool:
    """MMMU's rows and VLMEvalKit's are known to write their accepted answers so."""
    image = row.peek("image")
    is_vlmevalkit = "index" in row and isinstance(image, str) and "." not in image and kind_of(image) is not None
    return "topic_difficulty" in row or (is_vlmevalkit and "b" not in row)  # Several options may all be right.


def _most_common(answers: Sequence[str]) -> str:
    """The first of equals. An annotator who wrote nothing has no vote."""
    counts = Counter(filter(str.strip, answers))
    return max(counts, key=counts.__getitem__, default=answers[0])


def _is_number(value: object) -> bool:
    return isinstance(value, Number | Real) and not isinstance(value, bool)


def _are_corners(items: Sequence[object]) -> bool:
    numbers = [float(str(item)) for item in items]
    return len(numbers) == 4 and numbers[0] < numbers[2] and numbers[1] < numbers[3]


def is_box(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 4 and all(map(_is_number, value))


def holds_boxes(value: object) -> bool:
    """Whether it is a box, or a list of them."""
    return is_box(value) or (isinstance(value, list | tuple) and bool(value) and all(map(is_box, value)))


def as_written(value: object, name: str) -> str:
    """Text as it is, and a list or an object as JSON, with numbers as they were typed."""

    def as_json(item: object) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(as_json, item))}]"
        if isinstance(item, Mapping):
            return "{" + ", ".join(f"{as_json(str(key))}: {as_json(one)}" for key, one in item.items()) + "}"
        if isinstance(item, str) and not isinstance(item, Number):
            return json.dumps(as_text(item, name), ensure_ascii=False)
        return "null" if item is None else as_text(item, name)

    return as_json(value) if isinstance(value, list | tuple | Mapping) else as_text(value, name)


def refuse_class_number(row: Fields, taught: str) -> None:
    """For a row without its dataset's features, in which a `ClassLabel` is a number like any other."""
    for name in row.find_all(("answer", "response", "output", "completion", "text", "caption", "cls", "label")):
        value = row.peek(name)
        if isinstance(value, Integral) and row.is_taken(name) and str(value) == taught:
            raise DataError(
                f"{row.spelling(name)} is the integer {value}, and a raw row does not tell whether that is a "
                "ClassLabel's number",
                "Pass the dataset through prepare_dataset, which gives a class its name. To teach the number, add "
                f"{ {ANSWER_TEXT: row.spelling(name)} } to columns.",
                cause="ambiguous answer",
            )
