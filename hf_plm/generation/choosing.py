"""Answering by the likelihood of each class or option, so that the answer is always one of them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np

from hf_plm.core.annotation import Annotation, LabelKind
from hf_plm.generation.sampling import Completion
from hf_plm.processor import PLMProcessor

_ASKS_FOR_MORE = re.compile(
    r"step[ -]by[ -]step|\b(?<!do you )(?:explain|justify|think|reason) "
    r"(?:your|why|it|about|through|first|carefully|before|and)\b"
    r"|\byour (?:reason(?:s|ing)|thought|thinking|work(?:ing)?|explanation)\b|chain[ -]of[ -]thought|reasoning process"
    r"|\b(?:with|give|provide) an? (?:\w+ )?(?:explanation|rationale|reason)\b|<(?:think|answer)>|\\boxed|\bjson\b"
    r"|all that apply",
    re.IGNORECASE,
)


class Spelling(NamedTuple):
    """One way to give an answer and end it."""

    name: str  # the class, or the option's letter
    text: str
    ids: tuple[int, ...]


class Chooser:
    def __init__(self, processor: PLMProcessor) -> None:
        self._tokenizer, self._stop_ids = processor.tokenizer, processor.stop_tokens
        self._format = self._tokenizer.resolve_format(processor.conversation_format)
        self._spellings = lru_cache(maxsize=1)(self._spell)  # Rows of classes all have the same.

    def spellings(self, annotation: Annotation, prompt: Sequence[int]) -> Sequence[Spelling]:
        """Empty if the row must be generated."""
        is_choice = annotation.kind in (LabelKind.CLASS, LabelKind.OPTIONS) and len(annotation.options) > 1
        if not is_choice or self._format.captions_only:
            return ()
        if annotation.kind == LabelKind.OPTIONS:
            text = self._tokenizer.decode(prompt)
            for option in annotation.options:  # What an option says asks for nothing.
                text = re.sub(rf"(?<=[A-Z][.)] ){re.escape(option.strip())}", "", text)
            if _ASKS_FOR_MORE.search(text):
                return ()
        return self._spellings(annotation.kind, tuple(annotation.options))

    def _spell(self, kind: str, options: tuple[str, ...]) -> list[Spelling]:
        """A model that was not tuned on the rows has its own habits, and may be sure of the answer all the same."""
        if kind == LabelKind.CLASS:
            plain = {name: (name, name.replace("_", " ").strip()) for name in options}  # as in a folder's name
            forms = {name: [*own, *(one[:1].upper() + one[1:] for one in own)] for name, own in plain.items()}
        else:
            lettered = zip(ascii_uppercase, options, strict=False)
            forms = {one: [one, f"({one})", f"Answer: {one}", text.strip()] for one, text in lettered}
        counts = Counter(text for own in forms.values() for text in set(own))
        stems = {
            text[: dot.start()] for text in counts for dot in re.finditer(r"\.", text)
        }  # 1 must not get 1.5's share.
        spellings = []
        for name, (first, *others) in forms.items():
            for text in dict.fromkeys([first, *(one for one in others if one and counts[one] == 1)]):
                shown, ids = name if kind == LabelKind.CLASS else text, self._encode(text)
                spellings += [Spelling(name, shown, (*ids, stop)) for stop in self._stop_ids]
                spellings += [] if text in stems else [Spelling(name, shown, self._encode(f"{text}."))]
        return spellings

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encoder.encode(self._format.text_gap + text))

    def completion(self, spellings: Sequence[Spelling], logprobs: Sequence[float]) -> Completion:
        shares = np.exp(np.array(logprobs) - max(logprobs))
        shares /= shares.sum()
        probabilities = dict.fromkeys((one.name for one in spellings), 0.0)
        for spelling, share in zip(spellings, shares.tolist(), strict=True):
            probabilities[spelling.name] += share
        probabilities = {name: min(value, 1) for name, value in sorted(probabilities.items(), key=lambda one: -one[1])}
        name, probability = next(iter(probabilities.items()))
        _, text = max((share, one.text) for one, share in zip(spellings, shares, strict=True) if one.name == name)
        ids = [*self._encode(text), self._stop_ids[0]]
        own = [math.log(probability)] + [0.0] * (len(ids) - 1)
        return Completion(text, ids, own, "stop", {"probabilities": probabilities})
