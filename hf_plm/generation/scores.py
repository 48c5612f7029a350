"""How close an answer is to the best of the accepted ones."""

import math
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

_ANLS_THRESHOLD = 0.5
_RELAXED_TOLERANCE = 0.05


def scores(prediction: str, answers: Sequence[str]) -> dict[str, float]:
    """Case and runs of whitespace count for nothing."""
    ours, *accepted = (" ".join(text.lower().split()) for text in (prediction, *answers))
    return {
        "exact_match": float(ours in accepted),
        "anls": max(_similarity(ours, answer) for answer in accepted),
        "relaxed_accuracy": float(any(_is_near(ours, answer) for answer in accepted)),
    }


def _similarity(prediction: str, answer: str) -> float:
    """DocVQA's: one minus the normalised edit distance, or nothing from a distance of one half."""
    distance = Levenshtein.normalized_distance(prediction, answer)
    return 1 - distance if distance < _ANLS_THRESHOLD else 0.0


def _is_near(prediction: str, answer: str) -> bool:
    """ChartQA's: a number within 5%, and anything else exactly."""
    predicted, expected = _number(prediction), _number(answer)
    if predicted is None or expected is None:
        return prediction == answer
    return abs(predicted - expected) <= _RELAXED_TOLERANCE * abs(expected)


def _number(text: str) -> float | None:
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
