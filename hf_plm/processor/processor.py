"""`PLMProcessor`: the settings that turn a conversation into tokens and tiles."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
import xxhash
from transformers import BatchFeature, ProcessorMixin

from hf_plm.core.annotation import NO_TASK, TaskDefaults
from hf_plm.core.conversation import OVERFLOWS, TILINGS
from hf_plm.core.origin import Origin
from hf_plm.errors import UsageError, require_at_least, require_choice
from hf_plm.families.layout import ImageLayout, StockSettings
from hf_plm.hub import hub_options_in, without_hub_options
from hf_plm.log import get_logger
from hf_plm.media.images import empty_tiles, normalize
from hf_plm.media.transforms import Transform
from hf_plm.media.visuals import Visual
from hf_plm.processor.calling import STOCK_SETTINGS, chat_ending, fold_chat, fold_texts, model_inputs, split_options
from hf_plm.processor.encoder import Encoder
from hf_plm.processor.example import ANNOTATION, EXAMPLE_SCHEMA, Example, Row
from hf_plm.processor.folder import LAYOUTS, read_settings, write_settings
from hf_plm.processor.in_memory import parse_batch
from hf_plm.rows.parser import ParseOptions
from hf_plm.storage import JsonDict, PathLike, expand_user
from hf_plm.tokenizer import PLMTokenizer

logger = get_logger(__name__)

_TOKENIZER_OPTIONS = ("padding_side", "truncation_side", "model_max_length", "chat_template", "default_system")
_NO_EFFECT = ("trust_remote_code", "use_fast", "backend")  # They choose among implementations, and here there is one.
_LAYOUT_FIELDS = [item.name for item in fields(ImageLayout)]


@dataclass
class PLMProcessor(ProcessorMixin):
    """A transformers processor whose ids and pixels are those of training.

    Called, or through `apply_chat_template`, it gives a model's inputs. `encode_batch` tokenizes rows from their files'
    headers alone, and leaves the pixels to `PLMCollator`.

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
        overflow (`str`, *optional*, defaults to `"refuse"`):
            A row over `max_length` is a bad row. With `"cut"`, it loses its last exchanges instead; with `"shrink"`,
            tiles or frames first.
        conversation_format (`str`, *optional*):
            `"plm_sft"`, `"warmup"`, `"chatml"` or `"smolvlm"`; by default, the tokenizer's.
        image_mean (`Sequence[float]`, *optional*): Each channel's mean, for pixels between 0 and 1.
        image_std (`Sequence[float]`, *optional*): Each channel's standard deviation.
        model_type (`str`, *optional*, defaults to `"perception_lm"`):
            As in the model's config: also `"idefics3"` for SmolVLM, or `"smolvlm"` for SmolVLM2. It decides how media
            are cut. The other defaults are PLM's, so open any other with `from_pretrained`.

    Example:

    ```python
    >>> processor = PLMProcessor.from_pretrained("facebook/Perception-LM-1B", max_tiles=16)
    >>> content = [{"type": "image", "path": "a.jpg"}, {"type": "text", "text": "What is this?"}]
    >>> inputs = processor.apply_chat_template(
    ...     [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True
    ... )
    >>> sorted(inputs)
    ['attention_mask', 'input_ids', 'pixel_values']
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
    overflow: str = "refuse"
    conversation_format: str | None = None
    image_mean: Sequence[float] = (0.5, 0.5, 0.5)
    image_std: Sequence[float] = (0.5, 0.5, 0.5)
    model_type: str = "perception_lm"

    model_input_names: ClassVar = ["input_ids", "attention_mask", "pixel_values"]
    # The settings, and `StockSettings` for them. It is no field, as it does not change what this class does.
    _stock = cast("tuple[JsonDict, StockSettings] | None", None)
    task_defaults = NO_TASK  # no field either, for the same reason
    # Its classes hold for the weights that it was opened with, and for those that our own code saves it with.
    _source, _vouches = cast("Path | None", None), False

    def __post_init__(self) -> None:
        if not isinstance(self.tokenizer, PLMTokenizer):
            raise UsageError(f"The tokenizer is a {type(self.tokenizer).__name__}. Use PLMTokenizer.from_pretrained.")
        require_at_least(1, **{name: value for name, value in self.settings.items() if isinstance(value, int)})
        require_choice("tiling", self.tiling, TILINGS)
        require_choice("overflow", self.overflow, OVERFLOWS)
        require_choice("model_type", self.model_type, LAYOUTS)
        (layout := self.image_layout).require_usable()
        self.conversation_format = self.conversation_format or self.tokenizer.conversation_format
        require_choice(
            f"With model_type {self.model_type}, conversation_format", self.conversation_format, layout.formats
        )
        self.tokenizer.resolve_format(self.conversation_format)
        self.image_mean = tuple(np.broadcast_to(self.image_mean, 3).tolist())
        self.image_std = tuple(np.broadcast_to(self.image_std, 3).tolist())

    @classmethod
    def from_pretrained(cls, source: PathLike, **options: Any) -> Self:
        """Load the processor of a PLM, in transformers' layout or Meta's, or of a SmolVLM.

        Args:
            source (`str` or `os.PathLike`): A folder or a Hub name.
            **options:
                Any argument of the class, which overrides the saved one; of the Hub client, such as `token`; or of the
                tokenizer, such as `padding_side`.

        Returns:
            `PLMProcessor`
        """
        hub_options, options = hub_options_in(options), without_hub_options(options)
        settings, tokenizer_source = read_settings(expand_user(source), hub_options)
        tokenizer_options = {
            name: options.pop(name) for name in list(options) if name in _TOKENIZER_OPTIONS or name.endswith("_token")
        }
        options = {STOCK_SETTINGS.get(name, name): value for name, value in options.items() if name not in _NO_EFFECT}
        layout = LAYOUTS[settings.get("model_type", cls.model_type)]
        options |= layout.take_stock_options(options, settings.get("tile_size", cls.tile_size))
        tokenizer = options.pop("tokenizer", None)
        if tokenizer is None:
            tokenizer = PLMTokenizer.from_pretrained(tokenizer_source, **hub_options, **tokenizer_options)
        elif tokenizer_options:
            raise UsageError(
                f"{next(iter(tokenizer_options))} is an option of the tokenizer. Set it on the one you give."
            )
        if unknown := sorted(options.keys() - {item.name for item in fields(cls)}):
            known = [*(item.name for item in fields(cls)), *STOCK_SETTINGS, *layout.stock_options]
            raise UsageError(f"PLMProcessor has no setting {unknown[0]}. It takes {', '.join(known)}.")
        stock = settings.pop("stock", None)
        task_defaults = TaskDefaults.from_record(settings.pop("task", {}))
        processor = cls(tokenizer, **settings | options)
        processor.task_defaults, processor._source = task_defaults, Path(expand_user(source)).resolve()
        if stock and options.items() <= settings.items():
            return processor.with_stock_settings(StockSettings(**stock))
        return processor

    def with_stock_settings(self, stock: StockSettings) -> Self:
        """A copy that saves these for transformers' own processor, for as long as its settings stay as they are."""
        other = copy.copy(self)
        other._stock = self.settings, stock
        return other

    def vouching(self) -> Self:
        """A copy that saves its classes in any folder, for a caller who knows that they are those of the weights."""
        other = copy.copy(self)
        other._vouches = True
        return other

    @property
    def stock_settings(self) -> StockSettings:
        if self._stock and self._stock[0] == self.settings:
            return self._stock[1]
        return StockSettings.nearest(self.settings)

    def save_pretrained(self, folder: PathLike, *, push_to_hub: bool = False, **hub_options: Any) -> list[str]:
        """Write files that both this class and transformers' `AutoProcessor` load.

        Args:
            folder (`str` or `os.PathLike`): Where to write them.
            push_to_hub (`bool`, *optional*, defaults to `False`): Upload them too, to `repo_id` or the folder's name.
            **hub_options: The arguments of `push_to_hub`.

        Returns:
            `list[str]`: The files that hold the processor's settings.
        """
        tokenizer = copy.copy(self.tokenizer)
        if self.conversation_format and self.conversation_format != tokenizer.conversation_format:
            tokenizer.chat_template, tokenizer.conversation_format = self.chat_template, self.conversation_format
        # It has no BOS, and transformers' processor would add the tokenizer's.
        if self.conversation_format == "chatml":
            tokenizer.add_bos_token = False
        layout = replace(self.image_layout, tokenizer=tokenizer)
        task = self.task_defaults
        if task.classes and not (self._vouches or Path(folder).resolve() == self._source):
            task = task._replace(classes=())
            logger.info("The classes are not saved in %s, as its model may have learned others.", folder)
        files = write_settings(layout, self.settings, self.stock_settings, task, Path(folder))
        if push_to_hub:
            self.push_to_hub(hub_options.pop("repo_id", Path(folder).resolve().name), **hub_options)
        return files

    def __call__(
        self, images: Any = None, text: str | Sequence[str] | None = None, videos: Any = None, **options: Any
    ) -> BatchFeature:
        """Make a model's inputs from text in which the chat template's placeholders mark the media's places.

        Those are PLM's `<|image|>` and `<|video|>`, or SmolVLM's `<image>` and `<video>`. Rows may differ in their
        numbers of tiles.

        Args:
            images (`PIL.Image.Image`, array, path or `list`, *optional*): The images, in the order of their places.
            text (`str` or `list[str]`, *optional*): As `apply_chat_template` writes it. It gets no second BOS.
            videos (path, array or `list`, *optional*): The videos, each a file or its frames.
            **options:
                Padding, truncation and `return_tensors`, as in transformers; `max_num_tiles`, `vision_input_type` and
                `num_frames`, or SmolVLM's `size` and `do_image_splitting`, override the processor's settings.

        Returns:
            `BatchFeature`: `input_ids` and `attention_mask`, and `pixel_values` with the tiles and frames of all rows.
        """
        call_options, settings = split_options(options, self.image_layout)
        chat = self.tokenizer.resolve_format(self.conversation_format)
        rows = fold_texts(self.tokenizer, chat, text, images, videos, call_options.add_special_tokens)
        if text is None:
            call_options.padding = True
        own = self.with_settings(settings)
        inputs = model_inputs(rows, own.encoder(), self.tokenizer, own._load_pixels, call_options)
        return inputs if text is not None else BatchFeature({"pixel_values": inputs["pixel_values"]})

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = False,
        return_dict: bool = False,
        return_assistant_tokens_mask: bool = False,
        processor_kwargs: JsonDict | None = None,
        **options: Any,
    ) -> Any:
        """Write messages as text or, with `tokenize`, as a model's inputs, laid out by the code that training uses.

        Args:
            conversation (`list[dict]` or `list[list[dict]]`): Messages, whose parts may hold images and videos.
            chat_template (`str`, *optional*): A Jinja template in place of the conversation format.
            add_generation_prompt (`bool`, *optional*, defaults to `False`): End with the start of an answer.
            continue_final_message (`bool`, *optional*, defaults to `False`): Leave the last message open.
            tokenize (`bool`, *optional*, defaults to `False`): Return ids, and not text.
            return_dict (`bool`, *optional*, defaults to `False`): With `tokenize`, return the pixels and masks too.
            return_assistant_tokens_mask (`bool`, *optional*, defaults to `False`):
                Add `assistant_masks`, which is 1 where training has loss.
            processor_kwargs (`dict`, *optional*): More options of a call.
            **options: The options of a call, such as `padding`, or variables of the template.

        Returns:
            `str`, `list` or `BatchFeature`
        """
        template = chat_template or self.chat_template
        flags = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        if not tokenize:
            return self.tokenizer.apply_chat_template(
                conversation, chat_template=template, tokenize=False, **flags, **options
            )
        template_options = None
        if template != self.tokenizer.template_for(self.conversation_format or ""):
            variables = {name: options.pop(name) for name in list(options) if name in template}
            template_options = flags | variables | {"chat_template": template}
            template_options["return_assistant_tokens_mask"] = return_assistant_tokens_mask
        call_options, settings = split_options(options | (processor_kwargs or {}), self.image_layout)
        own, ending = self.with_settings(settings), chat_ending(**flags)
        encoder = own.encoder()
        is_batch = bool(conversation) and not isinstance(conversation[0], Mapping)
        rows = [
            fold_chat(
                getattr(chat, "messages", chat),
                Origin.of_chat(number),
                encoder,
                self.tokenizer,
                ending,
                template_options,
            )
            for number, chat in enumerate(conversation if is_batch else [conversation], start=1)
        ]
        inputs = model_inputs(
            rows, encoder, self.tokenizer, own._load_pixels, call_options, return_assistant_tokens_mask
        )
        return inputs if return_dict else inputs["input_ids"]

    def with_settings(self, settings: JsonDict) -> Self:
        if not settings:
            return self
        other = replace(self, **settings)
        other.task_defaults, other._source, other._vouches = self.task_defaults, self._source, self._vouches
        return other

    def _load_pixels(self, visuals: list[Visual]) -> torch.Tensor:
        return self.normalize(self.load_tiles(visuals))

    @property
    def chat_template(self) -> str:
        if self.conversation_format == self.tokenizer.conversation_format:
            return self.tokenizer.get_chat_template()
        return self.tokenizer.template_for(self.conversation_format or "")

    @chat_template.setter
    def chat_template(self, template: str) -> None:
        self.tokenizer.chat_template = template

    def __getattr__(self, name: str) -> Any:
        """What other libraries read from a processor. The stock processors are copies, for reading alone."""
        if name in ("image_token", "image_token_id", "video_token", "video_token_id"):
            return getattr(self.tokenizer, name)
        if name in ("image_processor", "video_processor"):
            parts = self.image_layout.stock_parts(StockSettings.nearest(self.settings))
            if name in parts:
                return _read_only(parts[name])
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def to_dict(self) -> JsonDict:
        return {**self.settings, "processor_class": type(self).__name__}

    @property
    def settings(self) -> JsonDict:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "tokenizer"}

    @property
    def encoding_settings(self) -> JsonDict:
        """Everything that decides what the examples hold. Prepared datasets and checkpoints store it."""
        settings = {name: one for name, one in self.settings.items() if not name.startswith(("image_", "model_type"))}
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
        return self.image_layout.tokens_per_tile

    @property
    def stop_tokens(self) -> list[int]:
        return self.tokenizer.stop_tokens_for(self.conversation_format)

    @property
    def image_layout(self) -> ImageLayout:
        return LAYOUTS[self.model_type](**{name: getattr(self, name) for name in _LAYOUT_FIELDS})

    def encoder(self) -> Encoder:
        """An encoder with the settings as they are now."""
        return Encoder(
            layout=self.tokenizer.layout(self.conversation_format),
            processor_fingerprint=self.fingerprint,
            images=self.image_layout,
            max_tiles=self.max_tiles,
            max_frames=self.max_frames,
            max_length=self.max_length,
            overflow=self.overflow,
        )

    def encode_batch(
        self,
        batch: Row,
        *,
        media_root: PathLike | None = None,
        columns: Mapping[str, str] | None = None,
        ignore_columns: Sequence[str] = (),
        box_format: str = "xywh",
        prompt: str | None = None,
        system: str | None = None,
    ) -> dict[str, list[Any]]:
        """Encode a batch of rows, for `map(batched=True)` on any kind of dataset. Options go in its `fn_kwargs`.

        Args:
            batch (`Mapping[str, list]`): Columns of rows in any known format, or of those from `read_conversations`.
            media_root (`str` or `os.PathLike`, *optional*): Where media paths start; by default, the working folder.
            columns (`dict[str, str]`, *optional*): As in `read_conversations`.
            ignore_columns (`list[str]`, *optional*): As in `read_conversations`.
            box_format (`str`, *optional*, defaults to `"xywh"`): As in `read_conversations`.
            prompt (`str`, *optional*): As in `read_conversations`.
            system (`str`, *optional*): As in `read_conversations`.

        Returns:
            `dict[str, list]`: The columns that `prepare_dataset` gives.
        """
        encoder = self.encoder()
        options = ParseOptions(
            columns=columns, ignore_columns=ignore_columns, box_format=box_format, prompt=prompt, system=system
        ).asking_as(self.task_defaults)
        rows = [encoder.encode(conversation).to_row() for conversation in parse_batch(batch, options, media_root)]
        # Arrow takes a column's type from the first batch, so none may hold nulls alone.
        annotations = [row[ANNOTATION] or "" for row in rows]
        return {name: [row[name] for row in rows] for name in EXAMPLE_SCHEMA.names} | {ANNOTATION: annotations}

    def unfold(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """An example's ids and labels, with every image token written out."""
        if example.processor_fingerprint != self.fingerprint:
            raise UsageError(
                f"{example.origin} was prepared with another vocabulary, tile_size or pooling_ratio. "
                "Prepare the data with the processor that collates it."
            )
        return self.image_layout.unfold(example.input_ids, example.labels, example.visuals)

    def load_tiles(
        self, visuals: Sequence[Visual], out: torch.Tensor | None = None, transform: Transform | None = None
    ) -> torch.Tensor:
        """uint8 [tiles, 3, S, S] for all the media, written into `out` if it is given."""
        if out is None:
            out = empty_tiles(sum(visual.tiles for visual in visuals), self.tile_size)
        start, layout = 0, self.image_layout
        for visual in visuals:
            count = 1 if visual.frames else visual.tiles
            for image in map(transform, visual.images()) if transform else visual.images():
                layout.cut(image, visual.grid, out[start : start + count])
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


def own_processor(processor: object, user: str) -> PLMProcessor:
    if not isinstance(processor, PLMProcessor):
        raise UsageError(
            f"{user} needs hf_plm's processor, and was given a {type(processor).__name__}. Open the same model with "
            "PLMProcessor.from_pretrained."
        )
    return processor


def _read_only(part: Any) -> Any:
    """People set a stock processor's attributes to configure it, which on a copy would do nothing."""
    settings = set(part.to_dict())

    def refuse(self: object, name: str, value: object) -> None:
        if name in settings:
            raise UsageError(
                f"Setting {name} here would have no effect. Give it, or max_tiles, max_frames or tiling, to "
                "PLMProcessor.from_pretrained."
            )
        object.__setattr__(self, name, value)

    part.__class__ = type(type(part).__name__, (type(part),), {"__setattr__": refuse})
    return part
