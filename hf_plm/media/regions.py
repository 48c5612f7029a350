"""Boxes and intervals: as rows store them, as the model writes them, and as they are drawn on frames."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from hf_plm.errors import DataError
from hf_plm.media.box_formats import SWIFT_FORMATS, Size, to_xywh

BOX_TAG = re.compile(r"<\|bbox([0-9]{1,9})\|>")
SIDE = 1000  # of any image, in the model's units
_NUMBER = r"\s*([0-9]{1,12}(?:\.[0-9]+)?)\s*"
FOUR_NUMBERS, TWO_NUMBERS = (re.compile(rf"\[{','.join([_NUMBER] * count)}\]") for count in (4, 2))


class Region(NamedTuple):
    """A box by its corners, in thousandths of its image, which is how the model reads and writes one."""

    left: float
    top: float
    right: float
    bottom: float

    @staticmethod
    def from_xywh(box: Sequence[float], size: Size) -> "Region":
        """From `[x, y, w, h]` in an image of this size."""
        (x, y, w, h), (width, height) = box, size
        # Digits are cut off when it is written, so these are Meta's operations in Meta's order.
        return Region(x / width * SIDE, y / height * SIDE, (x + w) / width * SIDE, (y + h) / height * SIDE)

    @staticmethod
    def find(text: str) -> "Region | None":
        """The first `[x1,y1,x2,y2]` in the text."""
        match = FOUR_NUMBERS.search(text)
        return Region(*map(float, match.groups())) if match else None

    def as_text(self) -> str:
        """As the model is taught it: three digits for each number."""
        return "[" + ",".join([f"{int(min(max(value, 0), SIDE - 1)):03d}" for value in self]) + "]"

    @property
    def is_inside_image(self) -> bool:
        return min(self) >= 0 and max(self) <= SIDE

    def in_pixels(self, size: Sequence[float]) -> list[float]:
        """Its corners in an image of this width and height, to a tenth of a pixel."""
        return [round(value * side / SIDE, 1) for value, side in zip(self, (*size, *size), strict=True)]

    def in_percent(self) -> list[float]:
        """Left, top, width and height, as a page places a box."""
        sides = max(self.right - self.left, 0), max(self.bottom - self.top, 0)
        return [value * 100 / SIDE for value in (self.left, self.top, *sides)]


class Interval(NamedTuple):
    """A stretch of a video, counted in the frames that the model is shown."""

    start: float
    end: float


class RowRegions(NamedTuple):
    """The boxes that a row's `<|bboxN|>` tags stand for. `Conversation.regions` holds its JSON.

    They keep the row's own numbers, as the size that they are measured in may be known only once the image is opened.
    """

    boxes: Sequence[Sequence[float]] = ()
    width: float | None = None
    height: float | None = None
    box_format: str = "xywh"
    bbox_type: str | None = None  # if they are ms-swift's, whose format this decides
    as_written: bool = False  # The answer came as `answer_text`, so its numbers need be no box or interval.

    @staticmethod
    def from_json(text: str | None) -> "RowRegions":
        stored = json.loads(text or "{}")
        bbox_type = stored.get("bbox_type")
        box_format = SWIFT_FORMATS[bbox_type] if bbox_type else stored.get("box_format", "xywh")
        size = stored.get("width"), stored.get("height")
        return RowRegions(stored.get("bbox", ()), *size, box_format, bbox_type, stored.get("as_written", False))

    def to_json(self) -> str:
        box_format = None if self.bbox_type or self.box_format == "xywh" else self.box_format
        stored: dict[str, object] = {"bbox": self.boxes, "width": self.width, "height": self.height}
        stored |= {"box_format": box_format, "bbox_type": self.bbox_type, "as_written": self.as_written or None}
        return json.dumps({name: value for name, value in stored.items() if value is not None})

    def size(self, image_size: Size) -> Size:
        """What the boxes are measured in: the size that the row gives, or else the image's."""
        return self.width or image_size[0], self.height or image_size[1]

    def in_image(self, image_size: Size) -> list[Region]:
        """A row without media gives (0, 0)."""
        boxes = [to_xywh(box, self.box_format, self.size(image_size)) for box in self.boxes]
        if not all(all(size) for _, size in boxes):
            raise DataError(
                "the row has boxes, but no size to measure them in", "Add width and height.", cause="missing box"
            )
        return [Region.from_xywh(box, size) for box, size in boxes]


def fill_box_tags(text: str, regions: Sequence[Region]) -> str:
    """Replace each `<|bboxN|>` with region N."""

    def corners(tag: re.Match[str]) -> str:
        if int(tag[1]) >= len(regions):
            raise DataError(
                f"the text names {tag[0]}, but the row has {len(regions)} box(es)",
                "Boxes count from 0; add the box to bbox, or correct the tag.",
                cause="missing box",
            )
        return regions[int(tag[1])].as_text()

    return BOX_TAG.sub(corners, text)


class FrameBoxes(NamedTuple):
    """The boxes that are drawn on a video's frames. `Media.bbox_map` holds its JSON, and digests are made of that."""

    corners: Mapping[int, Sequence[float]]  # in pixels, by the frame's index

    @staticmethod
    def from_json(text: str | None) -> "FrameBoxes":
        return FrameBoxes({int(index): corners for index, corners in json.loads(text or "{}").items()})

    def to_json(self) -> str | None:
        return json.dumps(self.corners) if self.corners else None

    def draw_on(self, frame: Image.Image, index: int) -> None:
        if corners := self.corners.get(index):
            ImageDraw.Draw(frame).rectangle(tuple(corners), outline="red", width=4)
