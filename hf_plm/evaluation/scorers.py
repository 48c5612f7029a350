"""`metrics` and `rewards`: our scores by name, or the user's own functions."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from datasets import Dataset
from transformers import TrainerState

from hf_plm.answers.kind import AnswerKind, Expected
from hf_plm.answers.kinds import KINDS, SCORES, SCORES_BESIDE, default_scores, kind_of_answer
from hf_plm.config.shared import LEAST_NEW_TOKENS
from hf_plm.config.values import Function
from hf_plm.core.annotation import LabelKind
from hf_plm.errors import UsageError
from hf_plm.evaluation.functions import Figures, FunctionLog, Pending, UserFunction
from hf_plm.generation.engine import Answer
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import ROW_COLUMNS, Example, Row
from hf_plm.rows.row_columns import RowColumns, lacks_media
from hf_plm.sources.arrow import column

_TAKEN_NAMES = {"origin", "prompt", "prediction", "answers", "question", "media", "columns", "rows", "loss", "step"}
_TAKEN_NAMES |= {"accuracy", "reward", "perplexity", "token_accuracy", "baseline", "swapped", "groups"}
_TAKEN_NAMES |= {"margin", "chosen_reward", "rejected_reward", "stop_reason", "key", "better", "worse"}
_TAKEN_NAMES |= {"final_answer", "unanswered", "trained", "gain"}
_TAKEN_NAMES |= {"confidence", "suspicion", "parsed", "field_confidence", "fields", "objects", "object_classes"}
_TAKEN_NAMES |= {"probabilities", "classes", "confusion", "moments", "image_id"}
# What a run's log or an evaluation's results may hold, beside the scores.
_OUR_FIGURES = (_TAKEN_NAMES - {"accuracy"}) | {"kl", "answer_length", "cut_off", "no_signal", "grad_norm", "epoch"}
_OUR_FIGURES |= {"learning_rate", "targets", "tokens_per_second", "seconds", "seconds_waiting", "seconds_left"}
_OUR_FIGURES |= {"samples", "peak_memory"}


class Scorer:
    """One of `SCORES`, or a function of the user's."""

    def __init__(self, function: Function, strip_full_stop: bool | None = None, kind: AnswerKind | None = None) -> None:
        """With a `kind`, it passes over the rows of any other."""
        self._strip_full_stop, self._kind = strip_full_stop, kind
        is_ours = isinstance(function, str) and function in SCORES
        self._function = None if is_ours else UserFunction(function, self._texts)
        self.name = self._function.name if self._function else str(function)
        self.columns = self._function.columns if self._function else []  # that the function names
        self.required_columns = self._function.required_columns if self._function else []

    @property
    def is_own(self) -> bool:
        """Whether it is the user's."""
        return self._function is not None

    @property
    def names(self) -> list[str]:
        """Its own, and that of any score that is reported beside it."""
        return [self.name] if self._function else [self.name, *SCORES_BESIDE.get(self.name, ())]

    def by_name(self, figures: Figures) -> dict[str, float | None]:
        """Of a function's dictionary, the figure with its own name is its score, or else the first."""
        if not isinstance(figures, dict):
            return dict.fromkeys(self.names, figures)
        if not self._function:
            return figures
        own = figures.get(self.name, next(iter(figures.values())))
        return {self.name: own} | {f"{self.name}.{name}": one for name, one in figures.items() if name != self.name}

    def among(self, labels: Collection[str]) -> "Scorer":
        """Where some rows have the label that it is made for, it passes over the rows of any other kind."""
        kind = next((one for one in KINDS if not self.is_own and self.name in one.scores), None)
        # Sets with options often have open questions too, which count towards their accuracy.
        if kind and {*kind.labels} & {*labels} - {LabelKind.OPTIONS}:
            return Scorer(self.name, self._strip_full_stop, kind)
        return self

    def may_apply_to(self, accepted: Sequence[str]) -> bool:
        """Whether a row with these accepted answers can get a score. Only ours can tell beforehand."""
        return self.is_own or SCORES[self.name]("", Expected(accepted)) is not None

    def start(self, answers: Sequence[Answer], state: TrainerState, log: FunctionLog) -> Pending:
        """The scores will have None for an answer that this one does not apply to."""
        if self._function and answers:
            return self._function.start(answers, state, log)
        return lambda: list(map(self._score, answers))

    def _score(self, answer: Answer) -> Figures:
        if self._kind and kind_of_answer(answer.expected) is not self._kind:
            return None
        reply, accepted = self._texts(answer)
        row = answer.expected._replace(answers=accepted, full_stop_counts=self._strip_full_stop is False)
        scores = {self.name: SCORES[self.name], **SCORES_BESIDE.get(self.name, {})}
        return {name: score(reply, row) for name, score in scores.items()}

    def _texts(self, answer: Answer) -> tuple[str, list[str]]:
        texts = [answer.completion.text, *answer.prompt.answers]
        if self._strip_full_stop:
            texts = [text.rstrip().removesuffix(".") for text in texts]
        return texts[0], texts[1:]


def load_scorers(functions: Sequence[Function], strip_full_stop: bool | None = None) -> list[Scorer]:
    scorers = [Scorer(function, strip_full_stop) for function in functions]
    taken = set(_TAKEN_NAMES)
    ours = {scorer.name for scorer in scorers if not scorer.is_own}
    for name in (name for scorer in scorers for name in scorer.names if name == scorer.name or name not in ours):
        if name in taken:
            raise UsageError(
                f"The name {name} is taken, by another score or a field of the results. Rename the function."
            )
        taken.add(name)
    return scorers


def default_scorers(rows: Sequence[Expected], strip_full_stop: bool | None) -> list[Scorer]:
    return [Scorer(name, strip_full_stop, kind) for name, kind in default_scores(rows).items()]


def expected_in(rows: Iterable[Row], processor: PLMProcessor) -> Iterator[Expected]:
    encoder = processor.encoder()
    for prompt in (encoder.as_prompt(Example.from_row(row)) for row in rows):
        question = encoder.layout.last_question(prompt.input_ids)
        yield Expected(prompt.answers, question, prompt.visuals, annotation=prompt.annotation)


def room_for_answers(rows: Iterable[Row], processor: PLMProcessor) -> int:
    """The default of `max_new_tokens`."""
    answers = (answer for row in expected_in(rows, processor) for answer in row.answers)
    longest = max((len(processor.tokenizer.encoder.encode(answer)) for answer in answers), default=0)
    return room_for(longest)


def room_for(answer_tokens: int) -> int:
    """A reply that is as good as an answer may be a little longer."""
    return max(LEAST_NEW_TOKENS, answer_tokens + answer_tokens // 4 + 1)


def require_columns(scorers: Sequence[Scorer], rows: Dataset | Iterable[str | None], which: str = "no row") -> None:
    """A function gets None from a row that lacks its column. If all do, it would score them without a word.

    `rows` are examples, or the `row_columns` of each.
    """
    if isinstance(rows, Dataset):
        stored = column(rows, ROW_COLUMNS) if ROW_COLUMNS in rows.column_names else ()
        rows = (text.as_py() for text in stored)
    missing = {name: scorer.name for scorer in scorers for name in scorer.required_columns}
    for row in map(RowColumns.from_json, rows if missing else ()):
        present = {name for name in row.values if not lacks_media(row.with_media.get(name))}
        if not (missing := {name: function for name, function in missing.items() if name not in present}):
            return
    for name, function in missing.items():
        raise UsageError(
            f"The function {function} takes {name}, but {which} has that column. Check the name; or, if the data is "
            "prepared, give the files that it was made from."
        )


def score_answers(
    scorers: Sequence[Scorer],
    answers: Sequence[Answer],
    state: TrainerState | None = None,
    log: FunctionLog | None = None,
) -> list[dict[str, float | None]]:
    """Each answer's scores, by name. Outside a run, `state` is step 0 of 1, as functions divide by `max_steps`."""
    state, log = state or TrainerState(epoch=0, max_steps=1), log or FunctionLog()
    pending = [scorer.start(answers, state, log) for scorer in scorers]
    rows: list[dict[str, float | None]] = [{} for _ in answers]
    for scorer, finish in zip(scorers, pending, strict=True):
        for row, figures in zip(rows, finish(), strict=True):
            row |= scorer.by_name(figures)
    return rows


def names_in(rows: Iterable[dict[str, float | None]]) -> list[str]:
    """A function may give other figures for each row."""
    return list(dict.fromkeys(name for row in rows for name in row))


def mean_scores(rows: Sequence[dict[str, float | None]]) -> dict[str, float]:
    """Each over the rows that it applies to. One that applies to none is left out."""
    columns = {name: [value for row in rows if (value := row.get(name)) is not None] for name in names_in(rows)}
    return {name: math.fsum(values) / len(values) for name, values in columns.items() if values}


def mean_logged(logged: Iterable[tuple[str, float]], taken: Collection[str]) -> dict[str, float]:
    """The mean of each name that was given to `log_metric`. None of them replaces another figure."""
    values: dict[str, list[float]] = {}
    for name, value in logged:
        if math.isfinite(value):  # JSON has no others.
            values.setdefault(f"logged_{name}" if name in taken or name in _OUR_FIGURES else name, []).append(value)
    return {name: math.fsum(own) / len(own) for name, own in values.items()}


def total_reward(
    rewards: Sequence[Scorer], weights: Sequence[float] | None, parts: dict[str, float | None], answer: Answer
) -> float | None:
    """The weighted sum of the rewards that judged the answer; None if none did.

    One that never ended gets half from ours. They find the final answer in a reply, so it would tie with one that did.
    """
    share = 0.5 if answer.completion.stop_reason == "length" else 1
    own_weights = zip(rewards, weights or [1] * len(rewards), strict=True)
    weighted = [(scorer, weight if scorer.is_own else weight * share) for scorer, weight in own_weights]
    terms = [weight * value for scorer, weight in weighted if (value := parts[scorer.name]) is not None]
    return math.fsum(terms) if terms else None
