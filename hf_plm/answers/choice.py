"""Answers that choose a class, or one of a question's options by its letter or its text."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import ClassVar

from hf_plm.answers.final import final_answer
from hf_plm.answers.kind import OTHERS, AnswerKind, Expected, Reply, tally
from hf_plm.answers.text import Text, plain
from hf_plm.core.annotation import LabelKind
from hf_plm.storage import JsonDict

_LABEL = re.compile(r"(?:^|(?<=\s))[(\[]?([A-Za-z])[.):\]]\s*")
_UNLISTED = dict.fromkeys("ABCDEFGHIJ", "")  # They may be in the image.
_LETTER = re.compile(r"(?:(?:option|choice) )?[(\[]?([a-z])(?:([-–.,:)\] ]+)(.*))?", re.IGNORECASE)
_ANOTHER_LETTER = re.compile(r"(?:(?:or|and|&|/) )?[(\[]?[A-Z](?:[.,)\]]|$| (?:or|and) )")
_AFTER_A_LETTER = re.compile(r"(?:is|as|which|because|since)\b|\(")  # and never after the word "A" or "I"
_MENTION = re.compile(
    r"\(([A-Z])\)|\*\*([A-Z])(?:[.):][^*]*)?\*\*|"
    r"\b(?i:is|it's|choose|pick|be|think|with|(?:so|therefore|thus|hence),?) "
    r"(?i:option |choice )?([A-Z])(?=[.,):]|$| is\b)"
    r"|\b(?i:option|choice) ([A-Z])(?= is\b|[):])"
)
_DENIAL = re.compile(
    r"\b(?:not|no|neither|nor|cannot|incorrect|wrong|false|either|unclear"
    r"|rule[sd]? out|eliminated?|anything but)\b|n't",
    re.IGNORECASE,
)
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:(?:, ?|,? and | )[A-Z])+\.?")


def options_in(question: str) -> dict[str, str]:
    """The text of each option that a question lists as `A. …` or `(A) …`, by its capital letter."""
    runs: list[list[re.Match[str]]] = []
    for label in _LABEL.finditer(question):
        if label[1] in "Aa":
            runs.append([label])
        for run in runs:
            if ord(label[1]) == ord(run[-1][1]) + 1:
                run.append(label)

    def likelihood(run: list[re.Match[str]]) -> tuple[int, int, int]:
        """The question may speak of panels (a) and (b), or end a sentence on "Plan A."."""
        on_own_lines = sum(question[: label.start()].rstrip(" ")[-1:] in ("", "\n") for label in run)
        return on_own_lines, len(run), run[0].start()

    labels = max((run for run in runs if len(run) > 1), key=likelihood, default=[])
    ends = [label.start() for label in labels[1:]] + [len(question)]
    return {
        label[1].upper(): _bare(question[label.end() : end].partition("\n")[0])
        for label, end in zip(labels, ends, strict=False)
    }


def _bare(text: str) -> str:
    return plain(text).strip("*").rstrip(".,;")


def _chosen(options: dict[str, str], text: str) -> str | None:
    """The letter of the one option that the text stands by. Text that names several, or none, is never guessed at."""
    if field := re.fullmatch(r'(?s)\{.*"(?i:answer)": ?"([^"]+)".*\}', text):
        text = field[1]
    lines = [line.replace("**", "").strip() for line in text.splitlines() if line.strip()]
    named = [_named(options, line) for line in lines]
    letters = set(filter(None, named))
    if len(lines) > 1 and named[-1] and not named[0] and re.match(r"\W?\w\W.*: \w", lines[-1]):
        return None  # It was cut off while it went through the options.
    if len(letters) == 1 and (named[0] or named[-1]):
        return letters.pop()
    # After going through the options, it may give one on a line of its own.
    if len(named) > 1 and named[-1] and named[-1] in named[:-1] and len(lines[-1].strip("()[].")) == 1:
        return named[-1]
    if not letters and (label := _LABEL.match(lines[0] if lines else "")) and label[1] in options:
        return None  # It starts on a letter, and takes that back.
    last = re.split(r"(?<=\w\w[.!?])\s+|\n", text.strip())[-1]
    for part in (text,) if letters else (last, text):
        if not _DENIAL.search(part) and len(mentioned := _mentioned(options, part) | letters) == 1:
            return mentioned.pop()
    return None


def _named(options: dict[str, str], line: str) -> str | None:
    """The option that a line is, or starts with the letter of."""
    bare, match = _bare(line), _LETTER.fullmatch(line)
    same = [letter for letter, text in options.items() if text and text == bare]
    if not match or (letter := match[1].upper()) not in options:
        return same[0] if same else None
    if not (rest := _bare(match[3] or "")) or rest == options[letter]:
        return letter
    if same or _ANOTHER_LETTER.match(match[3]):
        return same[0] if same else None
    is_label = any(mark in match[2] for mark in ".):]") or (
        match[1].isupper() and ("," in match[2] or _AFTER_A_LETTER.match(match[3]))
    )
    return letter if is_label and not _takes_back(options, letter, line, rest) else None


def _takes_back(options: dict[str, str], letter: str, line: str, rest: str) -> bool:
    """Whether what follows a letter on its line denies it, gives another option's text, or offers another letter."""
    own = rest.removeprefix(options[letter]).strip(" :-–")
    denies = re.match(
        r"(?:this |it |that )?(?:(?:is|does|can) ?(?:not|n't|wrong|incorrect|be (?:elim|ruled)))|no\b", own
    )
    offers = re.search(r"\b(?:or|maybe) \(?[A-Z]\b", line) or (options[letter] and len(options_in(line)) > 1)
    return bool(denies or offers) or rest in options.values()


def _mentioned(options: dict[str, str], text: str) -> set[str]:
    if letters := {match[match.lastindex or 0] for match in _MENTION.finditer(text)} & options.keys():
        return letters | {one for one in re.findall(r"\b(?:or|and) \(?([A-Z])\b", text) if one in options}
    return _spoken_of(options, text)


def _spoken_of(options: dict[str, str], text: str) -> set[str]:
    words = plain(text)
    found = {
        one: own for one, own in options.items() if own and re.search(rf"(?<![\w.-]){re.escape(own)}(?!\w|\.\d)", words)
    }
    return {one for one, own in found.items() if not any(own != other and own in other for other in found.values())}


def _class_in(reply: str, row: Expected) -> str | None:
    """The class that the reply is, or the only one that it speaks of. That needs all the classes to be known."""
    classes = [*row.annotation.options, *row.answers]

    def read(text: str) -> str | None:
        spaced = text.replace("_", " ")  # A folder's name has underscores where a model writes spaces.
        words = {one: _bare(one.replace("_", " ")) for one in classes}
        for is_same in (text.__eq__, lambda one: _bare(one) == _bare(text), lambda one: words[one] == _bare(spaced)):
            if same := next(filter(is_same, classes), None):
                return same
        named = _spoken_of(words, spaced) if row.annotation.options else set()
        return named.pop() if len(named) == 1 and not (row.is_cut_off or _DENIAL.search(text)) else None

    return reply.strip() if reply.strip() in classes else final_answer(reply, read)


def _same_choice(reply: str, row: Expected) -> float | None:
    """An answer that is no option must be given in the same words."""
    if row.annotation.kind == LabelKind.CLASS:
        return float(_class_in(reply, row) in row.answers) if row.answers else None
    if row.annotation.kind in (LabelKind.OBJECTS, LabelKind.BOX, LabelKind.MOMENTS):
        return None
    for read in (partial(Choice().read, row=row), partial(final_answer, read=_several_letters)):
        if expected := set(filter(None, map(read, row.answers))):
            return float(read(reply) in expected)
    return Text.scores["exact_match"](reply, row)


def _several_letters(text: str) -> frozenset[str] | None:
    return frozenset(re.findall("[A-Z]", text)) if _SEVERAL_LETTERS.fullmatch(text) else None


def _confusion(replies: Sequence[Reply]) -> Counter[tuple[str, str]]:
    """How often each label got each answer."""
    pairs: Counter[tuple[str, str]] = Counter()
    for text, row, _ in replies:
        if row.answers and (label := _choice_in(row.answers[0], row._replace(is_cut_off=False))):
            pairs[label, label if _same_choice(text, row) else _choice_in(text, row) or OTHERS] += 1
    return pairs


def _choice_in(reply: str, row: Expected) -> str | None:
    is_choice = row.annotation.kind == LabelKind.CLASS or Choice().is_kind_of(row)
    return Choice().read(reply, row) if is_choice else None


def _tallies(pairs: Counter[tuple[str, str]]) -> JsonDict:
    expected, given = Counter[str](), Counter[str]()
    for (label, answer), count in pairs.items():
        expected[label] += count
        given[answer] += count
    return {name: tally(pairs[name, name], given[name], expected[name]) for name in sorted(expected | given)}


class Choice(AnswerKind):
    name = "choice"
    labels = (LabelKind.CLASS, LabelKind.OPTIONS)
    scores: ClassVar = {"choice": _same_choice, "macro_f1": _same_choice}  # For one row, they are the same.
    pooled_scores = ("macro_f1",)

    def is_kind_of(self, row: Expected) -> bool:
        if options_in(row.question):
            return bool(self.read(row.answers[0], row) or final_answer(row.answers[0], _several_letters))
        return bool(re.fullmatch(r"\(?[A-J]\)?\.?", final_answer(row.answers[0], str) or ""))

    def read(self, reply: str, row: Expected) -> str | None:
        if row.annotation.kind == LabelKind.CLASS:
            return _class_in(reply, row)
        return final_answer(reply, partial(_chosen, options_in(row.question) or _UNLISTED))

    def default_scores(self, rows: Sequence[Expected]) -> list[str]:
        """An option's letter is no class."""
        return list(self.scores) if all(row.annotation.kind == LabelKind.CLASS for row in rows) else ["choice"]

    def suspicion(self, reply: Reply, margin: float) -> float:
        if not (probabilities := reply.details.get("probabilities")):
            return super().suspicion(reply, margin)
        accepted = (probabilities.get(self.read(answer, reply.row), 0) for answer in reply.row.answers)
        return max(probabilities.values()) - max(accepted)

    def pooled(self, replies: Sequence[Reply]) -> dict[str, float]:
        """Over the classes that a label or an answer has, as scikit-learn's is."""
        scores = [own["f1"] for name, own in _tallies(_confusion(replies)).items() if name != OTHERS]
        return {"macro_f1": fmean(scores)} if scores else {}

    def tables(self, replies: Sequence[Reply]) -> JsonDict:
        matrix: dict[str, dict[str, int]] = {}
        for (label, answer), count in sorted((pairs := _confusion(replies)).items()):
            matrix.setdefault(label, {})[answer] = count
        return {"classes": _tallies(pairs), "confusion": matrix} if pairs else {}
