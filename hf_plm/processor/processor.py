"""`PLMProcessor`: the settings that turn a conversation into tokens and tiles."""

import copy
import json
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import xxhash

from hf_plm.conversation import Conversation, Media, Message, conversations_in
from hf_plm.errors import DataError, UsageError, require_at_least, require_choice
from hf_plm.hub import HUB_OPTIONS
from hf_plm.media.geometry import TILINGS, choose_grid, frame_indices
from hf_plm.media.images import cut_tiles, empty_tiles, normalized
from hf_plm.media.regions import BOX_TAG, write_boxes
from hf_plm.processor.folder import read_settings, write_settings
from hf_plm.processor.visuals import Header, Visual, read_header, store_visuals, stored_visuals
from hf_plm.tokenizer import PLMTokenizer
from hf_plm.tokenizer.layout import Folded, Layout
from hf_plm.tokenizer.turns import Turn, arrange

Example = Mapping[str, Any]
"""What `datasets.map` caches for one row.

`input_ids` and `labels` hold one image token for each picture or video, and `length` counts them unfolded.
`pixel_values` holds no pixels, but all else that the collator needs, because a stock `Trainer` drops every column that
is not named after a model argument: media references, the row's `origin`, the processor's `stamp`, and a `prefix` key
that is equal for rows that can share their start. `shortened` says why the row is not whole, and `answers` lists in
JSON the accepted answers of a row that has several; both may be empty.
"""
EXAMPLE_COLUMNS = ("input_ids", "labels", "pixel_values", "length", "tiles", "shortened", "answers")
SHRUNK = "fewer tiles or frames"


@dataclass
class PLMProcessor:
    """Encodes conversations from file headers alone, and loads their pixels later.

    `tiling` is `thumb+tile` (Meta's), `vanilla` (one tile) or `fit` (the fewest tiles that hold the image). A row over
    `max_length` loses its last exchanges; with `overflow="shrink"` it first loses tiles or frames.
    """

    tokenizer: PLMTokenizer = field(repr=False)
    tile_size: int = 448
    patch_size: int = 14
    pooling_ratio: int = 2
    max_tiles: int = 36
    max_frames: int = 32
    max_length: int = 11520
    _: KW_ONLY
    tiling: str = "thumb+tile"
    overflow: str = "cut"
    conversation_format: str | None = None
    image_mean: Sequence[float] = (0.5, 0.5, 0.5)
    image_std: Sequence[float] = (0.5, 0.5, 0.5)

    model_input_names: ClassVar = ["input_ids", "attention_mask", "pixel_values"]

    def __post_init__(self) -> None:
        if not isinstance(self.tokenizer, PLMTokenizer):
            raise UsageError(f"The tokenizer is a {type(self.tokenizer).__name__}. Use PLMTokenizer.from_pretrained.")
        require_at_least(1, **{name: value for name, value in self.settings.items() if isinstance(value, int)})
        require_choice("tiling", self.tiling, TILINGS)
        require_choice("overflow", self.overflow, ("cut", "shrink"))
        if self.tile_size % self.patch_size or not self.tokens_per_tile:
            raise UsageError(
                f"tile_size is {self.tile_size}. It must be a multiple of the patch size, {self.patch_size}, and at "
                f"least {self.patch_size * self.pooling_ratio} with pooling_ratio {self.pooling_ratio}."
            )
        self.conversation_format = self.conversation_format or self.tokenizer.conversation_format
        self.tokenizer.resolve_format(self.conversation_format)
        self.image_mean = tuple(np.broadcast_to(self.image_mean, 3).tolist())
        self.image_std = tuple(np.broadcast_to(self.image_std, 3).tolist())

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str], **options: Any) -> Self:
        """Open a PLM checkpoint's processor, in either layout. Options override settings, or go to the Hub client."""
        hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        settings, tokenizer_source = read_settings(os.fspath(source), **hub_options)
        tokenizer = options.pop("tokenizer", None)
        if tokenizer is None:
            tokenizer = PLMTokenizer.from_pretrained(tokenizer_source, **hub_options)
        return cls(tokenizer, **settings | options)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write files that this class and transformers' `AutoProcessor` both open."""
        tokenizer = copy.copy(self.tokenizer)
        if self.conversation_format and self.conversation_format != tokenizer.conversation_format:
            tokenizer.conversation_format = self.conversation_format
            tokenizer.chat_template = tokenizer.template_for(self.conversation_format)
        write_settings(self.settings, tokenizer, Path(folder))

    @property
    def settings(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "tokenizer"}

    @property
    def encoding_settings(self) -> dict[str, Any]:
        """Everything that decides what the examples hold."""
        settings = {name: value for name, value in self.settings.items() if not name.startswith("image_")}
        chat = self.tokenizer.resolve_format(self.conversation_format)
        return {"tokenizer": self.tokenizer.fingerprint, **settings, "system_text": chat.default_system}

    @property
    def stamp(self) -> str:
        """A digest of what a collator's processor must share with the one that made an example."""
        shared = (self.tokenizer.vocabulary.digest, self.tokenizer.image_token_id, self.tile_size, self.tokens_per_tile)
        return xxhash.xxh32_hexdigest(repr(shared).encode())

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_size // self.patch_size // self.pooling_ratio) ** 2

    @property
    def stop_tokens(self) -> list[int]:
        return self.tokenizer.stop_tokens_for(self.conversation_format)

    def encode_batch(self, batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        """Examples for a batch of rows from `read_conversations`, as `Dataset.map(batched=True)` wants them."""
        columns: dict[str, list[Any]] = {name: [] for name in EXAMPLE_COLUMNS}
        for example in self.encode_each(list(conversations_in(batch))):
            if isinstance(example, DataError):
                raise example
            for name, column in columns.items():
                column.append(example[name])
        return columns

    def encode_each(
        self, conversations: Sequence[Conversation], prompts: bool = False
    ) -> Iterator[Example | DataError]:
        """An example or an error for each conversation. As `prompts`, they end where an answer starts."""
        layout = Layout(self.tokenizer, self.tokenizer.resolve_format(self.conversation_format))
        stamp = self.stamp
        headers: dict[Media, Header] = {}  # Neighbouring rows often ask about one picture.
        for conversation in conversations:
            try:
                for media in conversation.media:
                    if media not in headers:
                        headers[media] = read_header(media)
                folded, visuals = self._encode(conversation, headers, layout, prompts)
            except DataError as error:
                yield error.at(conversation.origin)
                continue
            stored = {"origin": conversation.origin, "stamp": stamp, **store_visuals(visuals)}
            stored["prefix"], stored["prefix_length"] = self._prefix(folded, stored) if visuals else (0, 0)
            yield {
                "input_ids": folded.ids,
                "labels": folded.labels(),
                "pixel_values": stored,
                "length": folded.length,
                "tiles": sum([visual.tiles for visual in visuals]),
                "shortened": folded.shortened,
                "answers": json.dumps(conversation.answers) if conversation.answers else "",
            }

    def _prefix(self, folded: Folded, stored: dict[str, Any]) -> tuple[int, int]:
        """A digest of the media and of the tokens up to the last image token, and their unfolded length."""
        text_after = folded.ids[::-1].index(self.tokenizer.image_token_id)
        digest = xxhash.xxh3_64(array("i", folded.ids[: len(folded.ids) - text_after]))
        digest.update(stored["media"].encode())
        digest.update(stored["data"])
        return digest.intdigest() >> 1 | 1, folded.length - text_after

    def _encode(
        self, conversation: Conversation, headers: dict[Media, Header], layout: Layout, as_prompt: bool
    ) -> tuple[Folded, list[Visual]]:
        media = conversation.media
        turns = arrange(
            with_boxes(conversation, headers[media[0]].size if media else None), [item.kind for item in media]
        )
        visuals = [self._cut(item, headers[item], alone=len(media) == 1) for item in media]
        if as_prompt:
            folded = layout.prompt(turns, self._sizes(visuals))
            if self.overflow == "shrink":
                visuals = self._shrunk(visuals, headers, folded.length)
                folded = layout.prompt(turns, self._sizes(visuals))
        elif self.overflow == "shrink" and visuals:
            folded, visuals = self._shrink_to_fit(turns, visuals, headers, layout)
        else:
            folded = layout.conversation(turns, self._sizes(visuals), self.max_length)
        return folded, [visuals[index] for index in folded.media]

    def _sizes(self, visuals: list[Visual]) -> list[int]:
        return [visual.tiles * self.tokens_per_tile for visual in visuals]

    def _cut(self, media: Media, header: Header, alone: bool, limit: int | None = None) -> Visual:
        """How to cut the media. `limit` lowers the tile or frame limit; at 0, a picture is its thumbnail."""
        if media.kind == "video":
            count = self.max_frames if limit is None else max(min(limit, self.max_frames), 1)
            try:
                frames = frame_indices(header.num_frames, header.fps, count, media.start_time, media.end_time)
            except DataError as error:
                error.problem = f"in the {media.name}, {error.problem}"
                raise
            return Visual(media, (header.file_size,), frames=tuple(frames))
        tiles = self.max_tiles if limit is None else min(limit, self.max_tiles)
        grid = choose_grid(*header.size, self.tile_size, tiles, self.tiling) if alone and tiles else None
        return Visual(media, header.size, grid)

    def _shrink_to_fit(
        self, turns: list[Turn], visuals: list[Visual], headers: dict[Media, Header], layout: Layout
    ) -> tuple[Folded, list[Visual]]:
        whole = layout.conversation(turns, self._sizes(visuals), None)
        if whole.length <= self.max_length:
            return whole, visuals
        smaller = self._shrunk(visuals, headers, whole.length)
        folded = layout.conversation(turns, self._sizes(smaller), self.max_length)
        folded.shortened = folded.shortened or SHRUNK
        return folded, smaller

    def _shrunk(self, visuals: list[Visual], headers: dict[Media, Header], length: int) -> list[Visual]:
        """The media at the highest limit that brings `length` within `max_length`, or at the lowest there is."""
        room = self.max_length - length + sum(self._sizes(visuals))
        for limit in reversed(range(max(self.max_tiles, self.max_frames))):
            if sum(self._sizes(visuals)) <= room:
                break
            visuals = [self._cut(one.media, headers[one.media], len(visuals) == 1, limit) for one in visuals]
        return visuals

    def unfold(self, example: Example) -> tuple[np.ndarray, np.ndarray, list[Visual]]:
        """An example's ids and labels with every image token written out, and the media that they stand for."""
        stored = example.get("pixel_values")
        if not isinstance(stored, Mapping):
            raise UsageError(f"A row with the columns {list(example)} is not an example. Run prepare_dataset first.")
        if stored["stamp"] != self.stamp:
            raise UsageError(
                f"{stored['origin']} was prepared with another vocabulary, tile_size or pooling_ratio. "
                "Prepare the data with the processor that collates it."
            )
        visuals = stored_visuals(stored)
        ids, labels = np.asarray(example["input_ids"], np.int64), np.asarray(example["labels"], np.int64)
        repeats = np.ones_like(ids)
        repeats[ids == self.tokenizer.image_token_id] = self._sizes(visuals)
        return ids.repeat(repeats), labels.repeat(repeats), visuals

    def load_tiles(self, visuals: Sequence[Visual], out: torch.Tensor | None = None) -> torch.Tensor:
        """uint8 [tiles, 3, S, S] for all the media, written into `out` if it is given."""
        if out is None:
            out = self.empty_tiles(sum(visual.tiles for visual in visuals))
        start = 0
        for visual in visuals:
            count = 1 if visual.frames else visual.tiles
            for picture in visual.pictures():
                cut_tiles(picture, self.tile_size, visual.grid, out[start : start + count])
                start += count
        return out

    def empty_tiles(self, count: int) -> torch.Tensor:
        return empty_tiles(count, self.tile_size)

    def normalize(self, tiles: torch.Tensor) -> torch.Tensor:
        """uint8 tiles as the float32 that the tower takes, on the same device."""
        return normalized(tiles, self.image_mean, self.image_std)


def with_boxes(conversation: Conversation, media_size: tuple[int, int] | None) -> Sequence[Message]:
    """The messages, with coordinates in place of each box tag."""
    if not any(BOX_TAG.search(message.content) for message in conversation.messages):
        return conversation.messages
    regions = json.loads(conversation.regions or "{}")
    boxes = regions.get("bbox", [])
    width, height = (
        regions.get(name) or side for name, side in zip(("width", "height"), media_size or (0, 0), strict=True)
    )
    if boxes and not (width and height):
        raise DataError(
            "the row has boxes, but no size to measure them in", "Add width and height.", cause="missing box"
        )
    return [
        message._replace(content=write_boxes(message.content, boxes, width, height))
        for message in conversation.messages
    ]
