"""One row as it is stored: tokens, and references to its media."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hf_plm.conversation import Media
from hf_plm.processor.visuals import Visual

Example = Mapping[str, Any]
"""What `datasets.map` caches for one row.

`input_ids` and `labels` hold one image token for each picture or video, and `length` counts them unfolded.
`pixel_values` holds no pixels, but all else that the collator needs, because a stock `Trainer` drops every column that
is not named after a model argument: media references, the row's `origin`, the processor's `stamp`, and a `prefix` key
that is equal for rows that can share their start. `shortened` says why the row is not whole, and `answers` lists in
JSON the accepted answers of a row that has several; both may be empty.
"""
EXAMPLE_COLUMNS = ("input_ids", "labels", "pixel_values", "length", "tiles", "shortened", "answers")


def store_visuals(visuals: Sequence[Visual], origin: str, stamp: str) -> dict[str, Any]:
    """An example's `pixel_values`, with no prefix to share.

    The media are JSON text and one run of bytes. These types never vary, so Arrow cannot misjudge them from a text-only
    batch.
    """
    references = [
        {
            "kind": media.kind,
            "path": media.path,
            "bytes": None if media.data is None else len(media.data),
            "bbox_map": media.bbox_map,
            "signature": signature,
            "grid": grid,
            "frames": frames,
        }
        for media, signature, grid, frames in visuals
    ]
    return {
        "origin": origin,
        "stamp": stamp,
        "media": json.dumps(references) if references else "[]",
        "data": b"".join([visual.media.data or b"" for visual in visuals]),
        "prefix": 0,
        "prefix_length": 0,
    }


def stored_visuals(stored: Mapping[str, Any]) -> list[Visual]:
    visuals, offset = [], 0
    for item in json.loads(stored["media"]):
        data = None if item["bytes"] is None else bytes(stored["data"][offset : offset + item["bytes"]])
        offset += item["bytes"] or 0
        media = Media(item["kind"], item["path"], data, bbox_map=item["bbox_map"])
        grid = item["grid"] and (item["grid"][0], item["grid"][1])
        visuals.append(Visual(media, tuple(item["signature"]), grid, tuple(item["frames"])))
    return visuals
