"""Conversation → Example, from file headers alone."""

import json
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import xxhash

from hf_plm.conversation import Conversation, Media, Message
from hf_plm.errors import DataError
from hf_plm.media.geometry import choose_grid, frame_indices
from hf_plm.media.regions import BOX_TAG, write_boxes
from hf_plm.processor.example import Example, store_visuals
from hf_plm.processor.visuals import Header, Visual, read_header
from hf_plm.tokenizer.layout import TOO_LONG, Folded, Layout
from hf_plm.tokenizer.turns import arrange

if TYPE_CHECKING:
    from hf_plm.processor.processor import PLMProcessor

SHRUNK = "fewer tiles or frames"


class Encoder:
    """Encodes one batch of rows. It remembers headers, because neighbouring rows often ask about one picture."""

    def __init__(self, processor: "PLMProcessor", header_of: Callable[[Media], Header] | None = None) -> None:
        tokenizer = processor.tokenizer
        self.layout = Layout(tokenizer, tokenizer.resolve_format(processor.conversation_format))
        self.header_of = header_of or cache(read_header)
        self._processor, self._stamp = processor, processor.stamp

    def example(self, conversation: Conversation, as_prompt: bool = False) -> Example:
        """The conversation to learn from or, `as_prompt`, up to where an answer starts."""
        try:
            folded, visuals = self._encode(conversation, as_prompt)
        except DataError as error:
            raise error.at(conversation.origin) from None
        stored = store_visuals(visuals, conversation.origin, self._stamp)
        if visuals:
            stored["prefix"], stored["prefix_length"] = self._prefix(folded, stored)
        is_whole = folded.shortened != TOO_LONG  # The accepted answers are those of the last question.
        return {
            "input_ids": folded.ids,
            "labels": folded.labels(),
            "pixel_values": stored,
            "length": folded.length,
            "tiles": sum([visual.tiles for visual in visuals]),
            "shortened": folded.shortened,
            "answers": json.dumps(conversation.answers) if conversation.answers and is_whole else "",
        }

    def example_or_error(self, conversation: Conversation) -> Example | DataError:
        try:
            return self.example(conversation)
        except DataError as error:
            return error

    def _prefix(self, folded: Folded, stored: dict[str, Any]) -> tuple[int, int]:
        """A digest of the media and of the tokens up to the last image token, and their unfolded length."""
        text_after = folded.ids[::-1].index(self._processor.tokenizer.image_token_id)
        digest = xxhash.xxh3_64(array("i", folded.ids[: len(folded.ids) - text_after]))
        digest.update(stored["media"].encode())
        digest.update(stored["data"])
        return digest.intdigest() >> 1 | 1, folded.length - text_after

    def _encode(self, conversation: Conversation, as_prompt: bool) -> tuple[Folded, list[Visual]]:
        processor, media = self._processor, conversation.media
        visuals = [self._cut(item, alone=len(media) == 1) for item in media]
        messages = _with_boxes(conversation, self.header_of(media[0]).size if media else None)
        turns = arrange(messages, [item.kind for item in media])

        def lay_out(visuals: list[Visual], max_length: int | None) -> Folded:
            sizes = processor.tokens_in(visuals)
            return self.layout.prompt(turns, sizes) if as_prompt else self.layout.conversation(turns, sizes, max_length)

        may_shrink = processor.overflow == "shrink" and visuals
        folded = lay_out(visuals, None if may_shrink else processor.max_length)
        if may_shrink and folded.length > processor.max_length:
            visuals = self._shrunk(visuals, folded.length - processor.max_length)
            folded = lay_out(visuals, processor.max_length)
            folded.shortened = folded.shortened or SHRUNK
        return folded, [visuals[index] for index in folded.media]

    def _cut(self, media: Media, alone: bool, limit: int = sys.maxsize) -> Visual:
        """How to cut the media. `limit` lowers the tile or frame limit; at 0, a picture is its thumbnail."""
        processor, header = self._processor, self.header_of(media)
        if media.kind == "video":
            count = max(min(limit, processor.max_frames), 1)
            try:
                frames = frame_indices(header.num_frames, header.fps, count, media.start_time, media.end_time)
            except DataError as error:
                error.problem = f"in the {media.name}, {error.problem}"
                raise
            return Visual(media, (header.file_size,), frames=tuple(frames))
        tiles = min(limit, processor.max_tiles)
        grid = choose_grid(*header.size, processor.tile_size, tiles, processor.tiling) if alone and tiles else None
        return Visual(media, header.size, grid)

    def _shrunk(self, visuals: list[Visual], excess: int) -> list[Visual]:
        """The media at the highest limit that saves `excess` tokens, or at the lowest there is."""
        processor = self._processor
        room = sum(processor.tokens_in(visuals)) - excess
        for limit in reversed(range(max(processor.max_tiles, processor.max_frames))):
            visuals = [self._cut(one.media, len(visuals) == 1, limit) for one in visuals]
            if sum(processor.tokens_in(visuals)) <= room:
                break
        return visuals


def _with_boxes(conversation: Conversation, media_size: tuple[int, int] | None) -> Sequence[Message]:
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
