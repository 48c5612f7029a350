"""`metrics` and `rewards`: our scores by name, or the user's own functions."""

import importlib
import inspect
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_plm.config.base import Function
from hf_plm.data.columns import column
from hf_plm.errors import UsageError, first_few, plural, quoted, suggestion
from hf_plm.generation.answers import Answer
from hf_plm.generation.scores import DERIVED_SCORES, SCORES, score_answer
from hf_plm.processor.example import ROW_COLUMNS
from hf_plm.rows.row_columns import RowColumns
from hf_plm.storage import JsonDict

_GIVEN = ("prompts", "completions", "completion_ids", "answers")
_TAKEN_NAMES = {"origin", "prompt", "prediction", "answers", "question", "media", "columns", "rows", "loss", "step"}
_TAKEN_NAMES |= {"accuracy", "reward", "perplexity", "token_accuracy", "baseline", "swapped", "groups"}
_TAKEN_NAMES |= {"margin", "chosen_reward", "rejected_reward", "stop_reason", "key", "better", "worse"}


class Scorer:
    """A user's function takes `(prediction, answers)`, or is a reward function as TRL calls them."""

    def __init__(self, function: Function, strip_full_stop: bool = False) -> None:
        self._strip_full_stop = strip_full_stop
        self._function: Callable[..., Any] | None = None
        self.columns: list[str] = []  # that the function names
        if isinstance(function, str) and function in SCORES:
            self.name = function
            return
        self._function = _load(function) if isinstance(function, str) else function
        self.name = getattr(getattr(self._function, "func", self._function), "__name__", type(function).__name__)
        self.name = function.rpartition(":")[2] if isinstance(function, str) else self.name.strip("<>")
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters)
        self._named = [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
        self._required = [one.name for one in parameters if one.name in self._named and one.default is one.empty]
        takes_texts = self._required[:1] == ["prediction"]
        self._takes_lists = not takes_texts and (
            self._takes_all or bool({"completions", "completion_ids"} & {*self._named})
        )
        if self._takes_lists:
            self.columns = [name for name in self._named if name not in _GIVEN]
        elif len(self._required) != 2:
            raise UsageError(
                f"{self.name} takes {quoted(self._named)}. Write it as {self.name}(prediction, answers) or, as in TRL, "
                f"{self.name}(completions, **columns)."
            )

    @property
    def is_own(self) -> bool:
        """Whether it is the user's."""
        return self._function is not None

    @property
    def required_columns(self) -> list[str]:
        return [name for name in self.columns if name in self._required]

    @property
    def names(self) -> list[str]:
        """Its own, and that of any score that is reported beside it."""
        is_derived = self._function is None and self.name in DERIVED_SCORES
        return [self.name, DERIVED_SCORES[self.name][0]] if is_derived else [self.name]

    def __call__(self, answers: Sequence[Answer]) -> list[float | None]:
        """None for an answer that the score does not apply to."""
        if self._function is None:
            return [score_answer(self.name, *self._texts(one), one.question) for one in answers]
        try:
            return self._call(answers) if answers else []
        except _Failed as failure:
            culprit, problem = answers, failure
        for _, group in groupby(answers, lambda answer: answer.prompt.origin):  # Which row is it?
            try:
                self._call(own := list(group))
            except _Failed as failure:
                culprit, problem = own, failure
                break
        origins = first_few(list(dict.fromkeys(answer.prompt.origin for answer in culprit)))
        raise UsageError(f"On {origins}, the function {self.name} {problem}") from problem.__cause__

    def _texts(self, answer: Answer) -> tuple[str, list[str]]:
        texts = [answer.completion.text, *answer.prompt.answers]
        if self._strip_full_stop:
            texts = [text.rstrip().removesuffix(".") for text in texts]
        return texts[0], texts[1:]

    def _call(self, answers: Sequence[Answer]) -> list[float | None]:
        assert self._function
        arguments = _as_columns(answers) if self._takes_lists else {}
        absent = [name for name in self.required_columns if name not in arguments]
        arguments |= {name: [None] * len(answers) for name in absent}
        try:
            if self._takes_lists:
                values = self._function(
                    **{name: one for name, one in arguments.items() if self._takes_all or name in self._named}
                )
            else:
                values = [self._function(*self._texts(answer)) for answer in answers]
        except Exception as error:
            hint = f" The row has no column {absent[0]}." if absent else ""
            raise _Failed(f"raised {type(error).__name__}: {error}.{hint}") from error
        return _checked(values, len(answers))


class _Failed(Exception):
    """What a function did wrong, to follow its name."""


def _checked(values: Any, count: int) -> list[float | None]:
    remedy = "It must return a finite number, or None, for each answer."
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple):
        raise _Failed(f"returned {quoted(values)}, and not a list. {remedy}")
    if len(values) != count:
        raise _Failed(f"returned {plural(len(values), 'value')} for {plural(count, 'answer')}. {remedy}")
    for value in values:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise _Failed(f"returned {quoted(value)}. {remedy}")
    return [None if value is None else float(value) for value in values]


def _as_columns(answers: Sequence[Answer]) -> JsonDict:
    rows = [RowColumns.from_json(answer.prompt.row_columns) for answer in answers]
    names = dict.fromkeys(name for row in rows for name in row.values if name not in ("prompt", "completion"))
    columns: JsonDict = {"answers": [list(answer.prompt.answers) for answer in answers]}
    columns |= {name: [row.values.get(name) for row in rows] for name in names}
    pairs = list(zip(rows, answers, strict=True))
    return columns | {
        "prompts": [answer.question if row.prompt is None else row.prompt for row, answer in pairs],
        "completions": [
            [{"role": "assistant", "content": answer.completion.text}]
            if isinstance(row.prompt, list)
            else answer.completion.text
            for row, answer in pairs
        ],
        "completion_ids": [list(answer.completion.ids) for answer in answers],
    }


def _load(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise UsageError(
            f"There is no score {quoted(name)}.{suggestion(name, SCORES)} Use one of {', '.join(SCORES)}, or name a "
            "function of your own, as in scores.py:my_score."
        )
    path = Path(source).expanduser()
    if source.endswith(".py") and not path.is_file():
        raise UsageError(f"The file {source} of the function {attribute} does not exist. Check the path.")
    try:
        if source.endswith(".py"):
            names = _run_file(path.resolve(), path.stat().st_mtime_ns)
        else:
            names = vars(importlib.import_module(source))
    except Exception as error:
        raise UsageError(f"{source} could not be imported: {type(error).__name__}: {error}.") from error
    if not callable(names.get(attribute)):
        raise UsageError(f"{source} has no function {attribute}.{suggestion(attribute, names)} Check the name.")
    return names[attribute]


@cache
def _run_file(path: Path, version: int) -> JsonDict:
    """Once for all its functions, as it may load a model. Like a script, it can import its neighbours."""
    sys.path.insert(0, str(path.parent))
    try:
        return runpy.run_path(str(path), run_name=path.stem)
    finally:
        sys.path.remove(str(path.parent))


def load_scorers(functions: Sequence[Function], strip_full_stop: bool = False) -> list[Scorer]:
    scorers = [Scorer(function, strip_full_stop) for function in functions]
    taken = set(_TAKEN_NAMES)
    for name in (name for scorer in scorers for name in scorer.names):
        if name in taken:
            raise UsageError(
                f"The name {name} is taken, by another score or a field of the results. Rename the function."
            )
        taken.add(name)
    return scorers


def require_columns(scorers: Sequence[Scorer], rows: Dataset) -> None:
    """A function gets None from a row that lacks its column. If all do, it would score them without a word."""
    missing = {name: scorer.name for scorer in scorers for name in scorer.required_columns}
    for text in column(rows, ROW_COLUMNS) if ROW_COLUMNS in rows.column_names else ():
        if not missing:
            return
        present = RowColumns.from_json(text.as_py()).values
        missing = {name: function for name, function in missing.items() if name not in present}
    for name, function in missing.items():
        raise UsageError(
            f"The function {function} takes {name}, but no row has that column. Check the name; or, if the data is "
            "prepared, give the files that it was made from."
        )


def score_answers(scorers: Sequence[Scorer], answers: Sequence[Answer]) -> list[dict[str, float | None]]:
    """Each answer's scores, by name."""
    rows: list[dict[str, float | None]] = [{} for _ in answers]
    for scorer in scorers:
        for row, value in zip(rows, scorer(answers), strict=True):
            row[scorer.name] = value
            for name in scorer.names[1:]:
                row[name] = None if value is None else DERIVED_SCORES[scorer.name][1](value)
    return rows


def mean_scores(rows: Sequence[dict[str, float | None]]) -> dict[str, float]:
    """Each over the rows that it applies to. One that applies to none is left out."""
    columns = {name: [value for row in rows if (value := row[name]) is not None] for name in (rows[0] if rows else ())}
    return {name: math.fsum(values) / len(values) for name, values in columns.items() if values}


def total_reward(rewards: Sequence[Scorer], weights: Sequence[float] | None, parts: dict[str, float | None]) -> float:
    """A function that gave None is left out."""
    weights = weights or [1] * len(rewards)
    return math.fsum(weight * (parts[scorer.name] or 0) for scorer, weight in zip(rewards, weights, strict=True))
