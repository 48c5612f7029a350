"""Answers that list all of an image's objects, each with its class and its box."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import ClassVar, NamedTuple

import numpy as np

from hf_plm.answers.boxes import WrittenBox, image_size, written_boxes
from hf_plm.answers.coco import THRESHOLDS, Truth, average_precisions, overlaps
from hf_plm.answers.extents import ENOUGH_OVERLAP
from hf_plm.answers.final import final_answer
from hf_plm.answers.kind import OTHERS, AnswerKind, Expected, Reply, Token, tally
from hf_plm.answers.text import plain
from hf_plm.core.annotation import LabelKind
from hf_plm.media.objects import NO_OBJECTS
from hf_plm.media.regions import Region
from hf_plm.storage import JsonDict


def class_key(label: str) -> str:
    """Case does not count, and nor does Markdown or a colon."""
    return plain(label).removeprefix("- ").strip("*:=\"'` ") or plain(label)


def _listed(reply: str) -> list[WrittenBox] | None:
    """A reply that lists nothing must say so."""
    if boxes := written_boxes(reply):
        return boxes
    return [] if (final_answer(reply, plain) or "").removesuffix(".") == NO_OBJECTS else None


def truths_of(row: Expected) -> list[Truth] | None:
    annotation = row.annotation
    if not row.answers:
        return None
    if annotation.kind != LabelKind.OBJECTS:
        listed = _listed(row.answers[0])
        return None if listed is None else [Truth(one.label, one.region, "") for one in listed]
    reasons = annotation.reasons_left_out(len(annotation.labels))
    objects = zip(annotation.labels, annotation.corners, reasons, strict=True)
    return [Truth(label, Region(*corners), why) for label, corners, why in objects]


class Matching(NamedTuple):
    """As many boxes as can be are paired with an object of their class that they overlap enough."""

    given: Sequence[WrittenBox]
    truths: Sequence[Truth]
    pairs: dict[int, int]  # a box's index, and its object's
    excused: set[int]  # Other boxes, which lie on an object that is left out, count neither way.

    @staticmethod
    def of(given: Sequence[WrittenBox], truths: Sequence[Truth], threshold: float = ENOUGH_OVERLAP) -> "Matching":
        from scipy.optimize import linear_sum_assignment

        if not (given and truths):
            return Matching(given, truths, {}, set())
        keys = [np.array([class_key(one.label) for one in side]) for side in (given, truths)]
        overlap = overlaps([one.region for one in given], truths) * (keys[0][:, None] == keys[1])
        is_near, is_left_out = overlap >= threshold, np.array([bool(one.left_out) for one in truths])
        # One more pair is worth more than any overlap, which only breaks ties.
        worth = (is_near & ~is_left_out) * (len(given) + overlap)
        best = zip(*linear_sum_assignment(worth, maximize=True), strict=True)
        pairs = {int(box): int(truth) for box, truth in best if worth[box, truth]}
        excused = set(np.flatnonzero((is_near & is_left_out).any(1)).tolist()) - pairs.keys()
        return Matching(given, truths, pairs, excused)

    @property
    def wrong(self) -> list[int]:
        return [index for index in range(len(self.given)) if index not in self.pairs and index not in self.excused]

    def counts(self) -> tuple[Counter[str], Counter[str], Counter[str]]:
        """By class, the boxes that are right, given and expected."""
        right = Counter(class_key(self.given[index].label) for index in self.pairs)
        given = right + Counter(class_key(self.given[index].label) for index in self.wrong)
        return right, given, Counter(class_key(one.label) for one in self.truths if not one.left_out)


def matching_of(reply: str, row: Expected) -> Matching | None:
    return None if (truths := truths_of(row)) is None else Matching.of(written_boxes(reply), truths)


def _share(name: str, reply: str, row: Expected) -> float | None:
    if (matching := matching_of(reply, row)) is None:
        return None
    counts = [one.total() for one in matching.counts()]
    if any(counts):
        return tally(*counts)[name]
    return float(_listed(reply) is not None) if name == "f1" else None


def _own_map(thresholds: Sequence[float], reply: str, row: Expected) -> float | None:
    """For one image, as a reward: with no ranking, a class's average precision is its precision times its recall.

    Unlike COCO's, it counts the classes that the image lacks, or listing all of them would cost nothing.
    """
    if (truths := truths_of(row)) is None:
        return None
    boxes, values = written_boxes(reply), []
    for threshold in thresholds:
        right, given, expected = Matching.of(boxes, truths, threshold).counts()
        own = [right[key] and right[key] ** 2 / (given[key] * expected[key]) for key in given | expected]
        values.append(fmean(own) if own else float(_listed(reply) is not None))
    return fmean(values)


def _precisions(replies: Sequence[Reply], thresholds: Sequence[float]) -> dict[str, list[float]]:
    images = []
    for text, row, details in replies:
        if (truths := truths_of(row)) is not None:
            boxes = written_boxes(text)
            # With no details, they all tie.
            confidences = [one["confidence"] for one in details.get("objects", ())] or [1.0] * len(boxes)
            given = [(class_key(box.label), box.region, own) for box, own in zip(boxes, confidences, strict=True)]
            images.append((given, [one._replace(label=class_key(one.label)) for one in truths]))
    return average_precisions(images, thresholds)


class Objects(AnswerKind):
    name = "objects"
    labels = (LabelKind.OBJECTS,)
    scores: ClassVar[dict[str, Callable[[str, Expected], float | None]]] = {
        "box_f1": partial(_share, "f1"),
        "map": partial(_own_map, THRESHOLDS),
        "map_50": partial(_own_map, THRESHOLDS[:1]),
    }
    beside: ClassVar = {"box_f1": {f"box_{name}": partial(_share, name) for name in ("precision", "recall")}}
    pooled_scores = ("map", "map_50")

    def is_kind_of(self, row: Expected) -> bool:
        """Only its label can tell: the words before a box may be any sentence."""
        return False

    def read(self, reply: str, row: Expected) -> list[tuple[str, Region]] | None:
        return None if (listed := _listed(reply)) is None else [(one.label, one.region) for one in listed]

    def suspicion(self, reply: Reply, margin: float) -> float:
        """That of an object which the label lacks or gives another class, as far as the model finds the label's own."""
        matching = matching_of(reply.text, reply.row)
        if not matching:
            return 0.0
        repeats = Matching.of([matching.given[index] for index in matching.wrong], matching.truths).pairs
        wrong = [index for position, index in enumerate(matching.wrong) if position not in repeats]
        truths = [one._replace(label="") for one in matching.truths if not one.left_out]
        placed = Matching.of([one._replace(label="") for one in matching.given], truths).pairs
        surest = max((reply.details["objects"][index]["confidence"] for index in wrong), default=0.0)
        return surest * (len(placed) / len(truths) if truths else 1)

    def details(self, reply: str, row: Expected, tokens: Sequence[Token]) -> JsonDict:
        if row.annotation.kind != LabelKind.OBJECTS:
            return {}
        size, image_id, boxes = image_size(row), row.annotation.image_id, written_boxes(reply, tokens)
        objects = [
            {"label": label, "pixels": region.in_pixels(size), "confidence": confidence}
            for label, region, confidence in boxes
        ]
        # The probability of the whole list would only measure its length.
        own = {"confidence": fmean(box.confidence for box in boxes)} if objects else {}
        return {"objects": objects, **own} | ({} if image_id is None else {"image_id": image_id})

    def pooled(self, replies: Sequence[Reply]) -> dict[str, float]:
        if not (by_class := list(_precisions(replies, THRESHOLDS).values())):
            return {}
        return {"map": fmean(map(fmean, by_class)), "map_50": fmean(own[0] for own in by_class)}

    def tables(self, replies: Sequence[Reply]) -> JsonDict:
        totals: list[Counter[str]] = [Counter(), Counter(), Counter()]
        names: dict[str, str] = {}
        for matching in filter(None, (matching_of(text, row) for text, row, _ in replies)):
            names |= {class_key(one.label): one.label for one in matching.truths if not one.left_out}
            for whole, part in zip(totals, matching.counts(), strict=True):
                whole.update(part)
        precisions = _precisions(replies, THRESHOLDS[:1])
        classes = {
            names[key]: tally(*(own[key] for own in totals)) | {"ap_50": precisions[key][0]} for key in sorted(names)
        }
        if invented := sum(count for key, count in totals[1].items() if key not in names):
            classes[OTHERS] = tally(0, invented, 0) | {"ap_50": None}
        return {"object_classes": classes} if classes else {}
