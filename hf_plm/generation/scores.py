"""How close an answer is to the best of the accepted ones."""

import math
import operator
from collections.abc import Callable, Sequence

from rapidfuzz.distance import Levenshtein

_ANLS_THRESHOLD = 0.5
_RELAXED_TOLERANCE = 0.05


def score_answer(prediction: str, answers: Sequence[str]) -> dict[str, float]:
    """Each of `SCORES`, against the accepted answer that suits it best. Case and runs of whitespace do not count."""
    prediction, *accepted = (" ".join(text.lower().split()) for text in (prediction, *answers))
    return {name: float(max(score(prediction, answer) for answer in accepted)) for name, score in SCORES.items()}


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


SCORES: dict[str, Callable[[str, str], float]] = {
    "exact_match": operator.eq,
    "anls": _similarity,
    "relaxed_accuracy": _is_near,
}
"""Each takes a prediction and one accepted answer."""
