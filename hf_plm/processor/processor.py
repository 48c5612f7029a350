"""`PLMProcessor`: the settings that turn a conversation into tokens and tiles."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import xxhash

from hf_plm.conversation import OVERFLOWS, TILINGS, conversations_in
from hf_plm.errors import UsageError, require_at_least, require_choice
from hf_plm.hub import HUB_OPTIONS
from hf_plm.media.images import cut_tiles, empty_tiles, normalize
from hf_plm.processor.encoder import Encoder
from hf_plm.processor.example import EXAMPLE_SCHEMA, Example, Row
from hf_plm.processor.folder import read_settings, write_settings
from hf_plm.processor.visuals import Visual
from hf_plm.storage import JsonDict, PathLike, expand_user
from hf_plm.tokenizer import PLMTokenizer
from hf_plm.tokenizer.layout import unfold


@dataclass
class PLMProcessor:
    """Encodes conversations from file headers alone, and loads their pixels later.

    Args:
        tokenizer (`PLMTokenizer`): The tokenizer.
        tile_size (`int`, *optional*, defaults to 448): The side of a tile, in pixels.
        patch_size (`int`, *optional*, defaults to 14): The side of the vision tower's patches, in pixels.
        pooling_ratio (`int`, *optional*, defaults to 2): Patches pooled into one token, along each side.
        max_tiles (`int`, *optional*, defaults to 36): The most tiles in an image's grid.
        max_frames (`int`, *optional*, defaults to 32): The most frames from a video.
        max_length (`int`, *optional*, defaults to 11520): The most tokens in an example.
        tiling (`str`, *optional*, defaults to `"thumb+tile"`):
            `"thumb+tile"` (Meta's), `"vanilla"` (one tile) or `"fit"` (the fewest tiles that hold the image).
        overflow (`str`, *optional*, defaults to `"cut"`):
            With `"cut"`, a row over `max_length` loses its last exchanges; with `"shrink"`, tiles or frames first.
        conversation_format (`str`, *optional*): `"plm_sft"`, `"warmup"` or `"chatml"`; by default, the tokenizer's.
        image_mean (`Sequence[float]`, *optional*): Each channel's mean, for pixels between 0 and 1.
        image_std (`Sequence[float]`, *optional*): Each channel's standard deviation.

    Example:

    ```python
    >>> processor = PLMProcessor.from_pretrained("facebook/Perception-LM-1B", max_tiles=16)
    >>> rows = read_conversations("train.jsonl")
    >>> examples = rows.map(processor.encode_batch, batched=True, remove_columns=rows.column_names)
    ```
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
    def from_pretrained(cls, source: PathLike, **options: Any) -> Self:
        """Load the processor of a PLM checkpoint, in transformers' layout or Meta's.

        Args:
            source (`str` or `os.PathLike`): A folder or a Hub name.
            **options: Any argument of the class, which overrides the saved one, or of the Hub client, such as `token`.

        Returns:
            `PLMProcessor`
        """
        hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
        settings, tokenizer_source = read_settings(expand_user(source), hub_options)
        tokenizer = options.pop("tokenizer", None)
        if tokenizer is None:
            tokenizer = PLMTokenizer.from_pretrained(tokenizer_source, **hub_options)
        return cls(tokenizer, **settings | options)

    def save_pretrained(self, folder: PathLike) -> None:
        """Write files that both this class and transformers' `AutoProcessor` load.

        Args:
            folder (`str` or `os.PathLike`): Where to write them.
        """
        tokenizer = copy.copy(self.tokenizer)
        if self.conversation_format and self.conversation_format != tokenizer.conversation_format:
            tokenizer.conversation_format = self.conversation_format
            tokenizer.chat_template = tokenizer.template_for(self.conversation_format)
        write_settings(self.settings, tokenizer, Path(folder))

    @property
    def settings(self) -> JsonDict:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "tokenizer"}

    @property
    def encoding_settings(self) -> JsonDict:
        """Everything that decides what the examples hold. Prepared datasets and checkpoints store it."""
        settings = {name: value for name, value in self.settings.items() if not name.startswith("image_")}
        chat = self.tokenizer.resolve_format(self.conversation_format)
        tokens = {"first_token": chat.bos, "last_token": chat.eos, "image_token": self.tokenizer.image_token}
        return {"tokenizer": self.tokenizer.fingerprint, **settings, **tokens, "system_text": chat.default_system}

    @property
    def fingerprint(self) -> str:
        """A digest of what a collator's processor must share with the one that made an example. Examples store it."""
        shared = (self.tokenizer.vocabulary.digest, self.tokenizer.image_token_id, self.tile_size, self.tokens_per_tile)
        return xxhash.xxh32_hexdigest(repr(shared).encode())

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_size // self.patch_size // self.pooling_ratio) ** 2

    @property
    def stop_tokens(self) -> list[int]:
        return self.tokenizer.stop_tokens_for(self.conversation_format)

    def encoder(self) -> Encoder:
        """An encoder with the settings as they are now."""
        return Encoder(
            layout=self.tokenizer.layout(self.conversation_format),
            processor_fingerprint=self.fingerprint,
            tile_size=self.tile_size,
            tokens_per_tile=self.tokens_per_tile,
            max_tiles=self.max_tiles,
            max_frames=self.max_frames,
            max_length=self.max_length,
            tiling=self.tiling,
            overflow=self.overflow,
        )

    def encode_batch(self, batch: Row) -> dict[str, list[Any]]:
        """Encode a batch of rows, for `Dataset.map(batched=True)`.

        Args:
            batch (`Mapping[str, list]`): Columns of the dataset from `read_conversations`.

        Returns:
            `dict[str, list]`: The columns that `prepare_dataset` gives.
        """
        encoder = self.encoder()
        rows = [encoder.encode(conversation).to_row() for conversation in conversations_in(batch)]
        return {name: [row[name] for row in rows] for name in EXAMPLE_SCHEMA.names}

    def unfold(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """An example's ids and labels, with every image token written out."""
        if example.processor_fingerprint != self.fingerprint:
            raise UsageError(
                f"{example.origin} was prepared with another vocabulary, tile_size or pooling_ratio. "
                "Prepare the data with the processor that collates it."
            )
        image_tokens = [visual.tiles * self.tokens_per_tile for visual in example.visuals]
        return unfold(example.input_ids, example.labels, self.tokenizer.image_token_id, image_tokens)

    def load_tiles(self, visuals: Sequence[Visual], out: torch.Tensor | None = None) -> torch.Tensor:
        """uint8 [tiles, 3, S, S] for all the media, written into `out` if it is given."""
        if out is None:
            out = empty_tiles(sum(visual.tiles for visual in visuals), self.tile_size)
        start = 0
        for visual in visuals:
            count = 1 if visual.frames else visual.tiles
            for picture in visual.pictures():
                cut_tiles(picture, self.tile_size, visual.grid, out[start : start + count])
                start += count
        return out

    def normalize(self, tiles: torch.Tensor) -> torch.Tensor:
        """Normalise pixels with `image_mean` and `image_std`.

        Args:
            tiles (`torch.Tensor`): uint8, of shape `(..., 3, tile_size, tile_size)`.

        Returns:
            `torch.Tensor`: The float32 values that the vision tower takes, on the same device.
        """
        return normalize(tiles, self.image_mean, self.image_std)
