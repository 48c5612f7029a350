"""The tiles of a microbatch: each picture is decoded once, and equal tiles get one number."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
import torch
import xxhash

from hf_plm.errors import DataError
from hf_plm.media.images import empty_tiles
from hf_plm.media.transforms import Transform, apply_transform
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example
from hf_plm.processor.visuals import Visual


def load_tiles(
    examples: Sequence[Example], scopes: Sequence[int], processor: PLMProcessor, transform: Transform | None, seed: int
) -> tuple[torch.Tensor, list[list[int] | DataError]]:
    """The tiles and, for each example, the numbers of its own or why they could not be loaded.

    A `transform` is drawn once for each picture in a scope, and is the same for all frames of a video.
    """

    def key(visual: Visual, scope: int) -> Hashable:
        return (visual, scope) if transform else visual

    wanted = {key(one, scope): one for example, scope in zip(examples, scopes, strict=True) for one in example.visuals}
    tiles = empty_tiles(sum(visual.tiles for visual in wanted.values()), processor.tile_size)
    numbers: dict[Hashable, list[int] | DataError] = {}
    first_with_digest: dict[bytes, int] = {}
    start = 0
    draws = np.random.SeedSequence(seed).generate_state(len(wanted)).tolist()
    for (name, visual), draw in zip(wanted.items(), draws, strict=True):
        own = tiles[start : start + visual.tiles]
        try:
            processor.load_tiles([visual], own, transform and partial(apply_transform, transform, seed=draw))
            numbers[name] = [first_with_digest.setdefault(_digest(one), index) for index, one in enumerate(own, start)]
        except DataError as error:
            numbers[name] = error
        start += visual.tiles

    def numbers_of(example: Example, scope: int) -> list[int] | DataError:
        joined: list[int] = []
        for visual in example.visuals:
            if isinstance(found := numbers[key(visual, scope)], DataError):
                return found.for_row(example.origin)
            joined += found
        return joined

    return tiles, list(map(numbers_of, examples, scopes))


def _digest(tile: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(tile.permute(1, 2, 0).numpy().data)
