"""What a row's label holds beyond the text that is taught, and what a run remembers of its rows' labels."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

CAPTION_FIELD = "{caption}"
"""In a prompt, it stands for the row's description of what is to be found."""


class LabelKind(StrEnum):
    """Datasets and processors store these values."""

    OBJECTS = "objects"
    BOX = "box"
    CLASS = "class"
    OPTIONS = "options"
    OPEN = "open"  # It has options, but its answer reasons, or names several.
    MOMENTS = "moments"


class Annotation(NamedTuple):
    """It changes no token. It lets a reply be chosen among options, and be judged in the user's own units."""

    kind: str = ""  # a `LabelKind`, if the row's answer is of one
    template: str = ""  # the prompt that the row's caption, or its question and options, were put into
    options: Sequence[str] = ()  # the row's own or, once it is answered, all the classes
    labels: Sequence[str] = ()  # its class, or that of each of its regions
    left_out: Sequence[str] = ()  # why each of the last regions is not taught: `CROWD` or `DIFFICULT`
    image_id: int | str | None = None  # COCO's
    intervals: Sequence[Sequence[float]] = ()  # those that `<|timeN|>` names, in seconds
    total_frames: float | None = None  # PLM-VideoBench counts its intervals in so many frames instead.
    # The `Encoder` adds these.
    corners: Sequence[Sequence[float]] = ()  # of each region, in thousandths that are not cut to three digits
    seconds: Sequence[Sequence[Sequence[float]]] = ()  # the intervals of each accepted answer
    clip: Sequence[float | None] = ()  # its video's `start_time` and `end_time`, which a stored `Visual` lacks

    def reasons_left_out(self, num_regions: int) -> list[str]:
        """One for each region, which is empty if it is taught."""
        return [""] * (num_regions - len(self.left_out)) + list(self.left_out)

    @staticmethod
    def from_json(text: str | None) -> "Annotation":
        return Annotation(**json.loads(text)) if text else NO_ANNOTATION

    def to_json(self) -> str | None:
        given = {name: value for name, value in self._asdict().items() if value or value == 0}
        return json.dumps(given) if given else None


NO_ANNOTATION = Annotation()
JSON_LABEL, TEXT_LABEL = "json", "text"  # Rows with these have no `LabelKind`.
CROWD, DIFFICULT = "crowd", "difficult"


def class_name(text: str) -> str:
    """On one line, and with each accent in its letter: macOS names folders with the two apart."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


class TaskDefaults(NamedTuple):
    """A run saves these with its processor, so that new media can be asked about as its rows were."""

    prompt: str | None = None
    system: str | None = None  # if only some rows had it, so that it is not the tokenizer's default
    kind: str = ""  # the `LabelKind` of all the rows
    classes: Sequence[str] = ()
    max_new_tokens: int = 256  # or more, if the rows' answers need it
    # The other labels that were asked `prompt`: `LabelKind`s, `JSON_LABEL` or `TEXT_LABEL`.
    also_for: Sequence[str] = ()

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "TaskDefaults":
        task = TaskDefaults(**record)
        return task._replace(classes=tuple(task.classes), also_for=tuple(task.also_for))


NO_TASK = TaskDefaults()
