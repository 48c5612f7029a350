"""Boxes and intervals: written into text, read from it, and drawn on frames."""

import re
from collections.abc import Sequence

from PIL import Image, ImageDraw

from hf_plm.errors import DataError

BOX_TAG = re.compile(r"<\|bbox([0-9]{1,9})\|>")
_NUMBER = r"\s*([0-9]{1,12}(?:\.[0-9]+)?)\s*"
_BOX, _INTERVAL = (re.compile(rf"\[{','.join([_NUMBER] * count)}\]") for count in (4, 2))


def first_box(text: str) -> list[float] | None:
    """The first `[x1,y1,x2,y2]` in the text."""
    return _numbers(_BOX.search(text))


def first_interval(text: str) -> list[float] | None:
    """The first `[start, end]` in the text."""
    return _numbers(_INTERVAL.search(text))


def _numbers(match: re.Match[str] | None) -> list[float] | None:
    return list(map(float, match.groups())) if match else None


def write_boxes(text: str, boxes: Sequence[Sequence[float]], width: float, height: float) -> str:
    """Replace each `<|bboxN|>` with the corners of box N, given as pixel `[x, y, w, h]`, in thousandths."""

    def corners(tag: re.Match[str]) -> str:
        if int(tag[1]) >= len(boxes):
            raise DataError(
                f"the text names {tag[0]}, but the row has {len(boxes)} box(es)",
                "Boxes count from 0; add the box to bbox, or correct the tag.",
                cause="missing box",
            )
        x, y, w, h = boxes[int(tag[1])]
        shares = (x / width, y / height, (x + w) / width, (y + h) / height)
        return "[" + ",".join(f"{int(min(max(share, 0), 0.999) * 1000):03d}" for share in shares) + "]"

    return BOX_TAG.sub(corners, text)


def draw_box(frame: Image.Image, corners: Sequence[float]) -> None:
    ImageDraw.Draw(frame).rectangle(tuple(corners), outline="red", width=4)
