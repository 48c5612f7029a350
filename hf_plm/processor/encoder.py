"""Conversation → Example, from file headers alone."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from hf_plm.conversation import Conversation, Media, Message
from hf_plm.errors import DataError
from hf_plm.media.geometry import choose_grid, frame_indices
from hf_plm.media.regions import BOX_TAG, write_boxes
from hf_plm.processor.example import Example, prefix_key
from hf_plm.processor.visuals import Header, Visual, read_header
from hf_plm.tokenizer.layout import TOO_LONG, Folded, Layout
from hf_plm.tokenizer.turns import arrange

SHRUNK = "fewer tiles or frames"


@dataclass(kw_only=True)
class Encoder:
    """Made by `PLMProcessor.encoder`, with that processor's settings, for one batch of rows.

    It remembers the headers that it reads, because neighbouring rows often ask about one picture.
    """

    layout: Layout
    processor_fingerprint: str
    tile_size: int
    tokens_per_tile: int
    max_tiles: int
    max_frames: int
    max_length: int
    tiling: str
    overflow: str
    read_header: Callable[[Media], Header] = field(default_factory=lambda: cache(read_header))

    def encode(self, conversation: Conversation, as_prompt: bool = False) -> Example:
        """The conversation to learn from or, `as_prompt`, up to where an answer starts."""
        try:
            folded, visuals = self._lay_out(conversation, as_prompt)
        except DataError as error:
            raise error.at(conversation.origin) from None
        example = Example(
            folded.ids, folded.labels(), visuals, folded.length, conversation.origin, self.processor_fingerprint
        )
        example.shortened = folded.shortened
        if folded.shortened != TOO_LONG:  # The accepted answers are those of the last question, which a cut removes.
            example.answers = conversation.answers
        if visuals:  # The prefix ends with the last image token.
            tokens_after = folded.ids[::-1].index(self.layout.image_token_id)
            example.prefix_key = prefix_key(folded.ids[: len(folded.ids) - tokens_after], visuals)
            example.prefix_length = folded.length - tokens_after
        return example

    def try_encode(self, conversation: Conversation) -> Example | DataError:
        try:
            return self.encode(conversation)
        except DataError as error:
            return error

    def _lay_out(self, conversation: Conversation, as_prompt: bool) -> tuple[Folded, list[Visual]]:
        media = conversation.media
        visuals = [self._plan_cut(item, alone=len(media) == 1) for item in media]
        messages = _with_boxes(conversation, self.read_header(media[0]).size if media else (0, 0))
        turns = arrange(messages, [item.kind for item in media])

        def lay_out(visuals: list[Visual], max_length: int | None) -> Folded:
            if as_prompt:
                return self.layout.prompt(turns, self._image_tokens(visuals))
            return self.layout.conversation(turns, self._image_tokens(visuals), max_length)

        may_shrink = self.overflow == "shrink" and bool(visuals)
        folded = lay_out(visuals, None if may_shrink else self.max_length)
        if may_shrink and folded.length > self.max_length:
            visuals = self._shrink(visuals, folded.length - self.max_length)
            folded = lay_out(visuals, self.max_length)
            folded.shortened = folded.shortened or SHRUNK
        return folded, [visuals[index] for index in folded.media]

    def _image_tokens(self, visuals: list[Visual]) -> list[int]:
        return [visual.tiles * self.tokens_per_tile for visual in visuals]

    def _plan_cut(self, media: Media, alone: bool, limit: int = sys.maxsize) -> Visual:
        """Choose frames or a tile grid. `limit` lowers the frame or tile limit; at 0, a picture is its thumbnail."""
        header = self.read_header(media)
        if media.kind == "video":
            count = max(min(limit, self.max_frames), 1)
            try:
                frames = frame_indices(header.num_frames, header.fps, count, media.start_time, media.end_time)
            except DataError as error:
                error.problem = f"in the {media.name}, {error.problem}"
                raise
            return Visual(media, (header.file_size,), frames=tuple(frames))
        max_tiles = min(limit, self.max_tiles)
        grid = choose_grid(*header.size, self.tile_size, max_tiles, self.tiling) if alone and max_tiles else None
        return Visual(media, header.size, grid)

    def _shrink(self, visuals: list[Visual], excess: int) -> list[Visual]:
        """The media at the highest limit that saves `excess` tokens, or at the lowest there is."""
        room = sum(self._image_tokens(visuals)) - excess
        for limit in reversed(range(max(self.max_tiles, self.max_frames))):
            visuals = [self._plan_cut(visual.media, len(visuals) == 1, limit) for visual in visuals]
            if sum(self._image_tokens(visuals)) <= room:
                break
        return visuals


def _with_boxes(conversation: Conversation, media_size: tuple[int, int]) -> Sequence[Message]:
    """The messages, with coordinates in place of each box tag."""
    if not any(BOX_TAG.search(message.content) for message in conversation.messages):
        return conversation.messages
    regions = json.loads(conversation.regions or "{}")
    boxes = regions.get("bbox", [])
    width, height = regions.get("width") or media_size[0], regions.get("height") or media_size[1]
    if boxes and not (width and height):
        raise DataError(
            "the row has boxes, but no size to measure them in", "Add width and height.", cause="missing box"
        )
    return [
        message._replace(content=write_boxes(message.content, boxes, width, height))
        for message in conversation.messages
    ]
