"""`PLMProcessor`: the settings that turn a conversation into tokens and tiles."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import xxhash

from hf_plm.conversation import OVERFLOWS, TILINGS, conversations_in
from hf_plm.errors import UsageError, require_at_least, require_choice
from hf_plm.hub import HUB_OPTIONS
from hf_plm.media.images import cut_tiles, empty_tiles, normalized
from hf_plm.processor.encoder import Encoder
from hf_plm.processor.example import EXAMPLE_COLUMNS, Example, stored_visuals
from hf_plm.processor.folder import read_settings, write_settings
from hf_plm.processor.visuals import Visual
from hf_plm.storage import expanded
from hf_plm.tokenizer import PLMTokenizer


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
        require_choice("overflow", self.overflow, OVERFLOWS)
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
        settings, tokenizer_source = read_settings(expanded(source), **hub_options)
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
        """Everything that decides what the examples hold. Prepared datasets and checkpoints store it."""
        settings = {name: value for name, value in self.settings.items() if not name.startswith("image_")}
        chat = self.tokenizer.resolve_format(self.conversation_format)
        tokens = {"first_token": chat.opening, "last_token": chat.closing, "image_token": self.tokenizer.image_token}
        return {"tokenizer": self.tokenizer.fingerprint, **settings, **tokens, "system_text": chat.default_system}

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
        examples = list(map(Encoder(self).example, conversations_in(batch)))
        return {name: [example[name] for example in examples] for name in EXAMPLE_COLUMNS}

    def tokens_in(self, visuals: Sequence[Visual]) -> list[int]:
        """The image tokens of each picture or video."""
        return [visual.tiles * self.tokens_per_tile for visual in visuals]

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
        repeats[ids == self.tokenizer.image_token_id] = self.tokens_in(visuals)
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
