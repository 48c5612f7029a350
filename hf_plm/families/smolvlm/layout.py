"""SmolVLM's tiles and frames, as transformers' processor cuts them, and that processor's files."""

import json
import math
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import transformers
from num2words import num2words
from PIL import Image

from hf_plm.core.conversation import Media
from hf_plm.errors import DataError, UsageError, quoted
from hf_plm.families.layout import EVERY_FRAME, OWN_FILE, ImageLayout, StockSettings, image_processor_config
from hf_plm.hub import HubOptions, find_file, read_json
from hf_plm.media.geometry import Grid, clip_frames
from hf_plm.media.images import pixels_of, split_canvas
from hf_plm.media.visuals import Header, Visual
from hf_plm.run_folder import ADAPTER_CONFIG_FILE
from hf_plm.storage import JsonDict, read_json_file
from hf_plm.tokenizer.text_encoder import TextEncoder

_FENCE, _THUMBNAIL = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096  # transformers scales no image beyond it.
_FIXED_SETTINGS = {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": Image.Resampling.LANCZOS}
_TORCH_HAS_LANCZOS = torch.__version__ >= "2.12"


class SmolVlmLayout(ImageLayout):
    """The image is scaled, up or down, to a longest edge of ⌊√max_tiles⌋ tiles.

    A token names each tile's row and column, and the thumbnail comes last.
    """

    name = "SmolVLM"
    model_type = "idefics3"
    formats = ("smolvlm",)
    tiles_several = True
    text_per_tile = 2
    stock_options = ("size", "do_image_splitting")
    unsaved_settings = ("max_tiles", "patch_size", "pooling_ratio")
    stock_prefix: ClassVar[str] = "Idefics3"  # of the names of transformers' classes

    @property
    def pixel_settings(self) -> tuple[object, ...]:
        return *super().pixel_settings, self._edge(self.max_tiles)

    def require_usable(self) -> None:
        if not self.tokens_per_tile:
            raise UsageError(
                f"tile_size is {self.tile_size}, which gives no tokens. Leave it out, for the model's own."
            )

    def _edge(self, max_tiles: int) -> int:
        return self.tile_size * max(min(math.isqrt(max_tiles), _LONGEST_EDGE // self.tile_size), 1)

    def grid(self, size: tuple[int, int], max_tiles: int) -> Grid | None:
        edge = self._edge(max_tiles)
        if self.tiling == "fit":
            edge = min(edge, self.tile_size * math.ceil(max(size) / self.tile_size))
        if self.tiling == "vanilla" or edge == self.tile_size:
            return None
        width, height = _scaled(size, edge)
        # The short side is worked out anew from the aspect, and may lose a pixel to rounding.
        aspect = width / height
        sides = (edge, int(edge / aspect)) if width >= height else (int(edge * aspect), edge)
        columns, rows = (max(math.ceil(side / self.tile_size), 1) for side in sides)
        return columns, rows

    def limit_for(self, grid: Grid) -> int:
        return max(grid) ** 2

    def plan_video(self, media: Media, header: Header, max_frames: int) -> Visual:
        raise DataError(
            f"the row has the {media.name}, but {self.name} takes only images",
            "Use a SmolVLM2, such as HuggingFaceTB/SmolVLM2-256M-Video-Instruct, or a PLM.",
            cause="video for an image model",
        )

    def cut(self, image: Image.Image, grid: Grid | None, out: torch.Tensor) -> None:
        """Each resize starts from the one before, as in transformers. One alone would give other pixels."""
        size = self.tile_size
        pixels = _resize(
            pixels_of(image), _scaled(image.size, size * max(grid) if grid else self._edge(self.max_tiles))
        )
        if grid:
            pixels = _resize(pixels, (grid[0] * size, grid[1] * size))
            split_canvas(pixels[0], out[:-1])
        out[-1] = _resize(pixels, (size, size))[0]

    def token_ids(self, visual: Visual) -> np.ndarray:
        tokenizer = self.tokenizer
        return _ids(tokenizer.encoder, tokenizer.image_token, self.tokens_per_tile, visual.grid, visual.seconds)

    def stack_tiles(self, pixels: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """Beam search repeats these by row. The model passes over the tiles of zeros that pad one."""
        return torch.nn.utils.rnn.pad_sequence(list(pixels.split(list(counts))), batch_first=True)

    @classmethod
    def read_stock(cls, source: str, hub_options: HubOptions) -> JsonDict | None:
        stock = read_json(source, "processor_config.json", hub_options) or {}
        if stock.get("processor_class") != f"{cls.stock_prefix}Processor":
            return None
        image = image_processor_config(source, hub_options)
        for name, usual in _FIXED_SETTINGS.items():
            if image.get(name, usual) != usual:
                raise UsageError(
                    f"The processor of {source} sets {name} to {quoted(image[name])}, which training cannot follow. "
                    f"Set it to {json.dumps(usual)}, as {cls.name} has it."
                )
        model = _model_config(source, hub_options)
        tile_size = image["max_image_size"]["longest_edge"]
        patch_size = model.get("vision_config", {}).get("patch_size", 16)
        return {
            "tile_size": tile_size,
            "patch_size": patch_size,
            "pooling_ratio": tile_size // patch_size // math.isqrt(stock["image_seq_len"]),
            "max_length": model.get("text_config", {}).get("max_position_embeddings", 8192),
            "max_frames": (stock.get("video_processor") or image).get("video_sampling", {}).get("max_frames"),
            **{name: image.get(name) for name in ("image_mean", "image_std")},
            **cls.take_stock_options({"do_image_splitting": True, **image}, tile_size),
        }

    @classmethod
    def take_stock_options(cls, options: JsonDict, tile_size: int) -> JsonDict:
        settings: JsonDict = {}
        if any(one["fps"] != 1 for one in options.pop("video_metadata", ())):
            raise UsageError(
                "video_metadata has an fps other than 1. Give a frame for each second, or the video's file."
            )
        if "do_image_splitting" in options:
            settings["tiling"] = "thumb+tile" if options.pop("do_image_splitting") else "vanilla"
        if size := options.pop("size", None):
            side, rest = divmod(size.get("longest_edge", 0), tile_size)
            if rest or not side:
                raise UsageError(f"The processor's size is {size}. Make its longest_edge a multiple of {tile_size}.")
            settings["max_tiles"] = side**2
        return settings

    def _stock_pixels(self, stock: StockSettings) -> JsonDict:
        return {
            "size": {"longest_edge": self._edge(stock.max_num_tiles)},
            "max_image_size": {"longest_edge": self.tile_size},
            "image_mean": self.image_mean,
            "image_std": self.image_std,
        }

    def stock_parts(self, stock: StockSettings) -> JsonDict:
        options = self._stock_pixels(stock) | self.tiling_options(stock.vision_input_type)
        return {"image_processor": getattr(transformers, f"{self.stock_prefix}ImageProcessor")(**options)}

    def save_stock(self, stock: StockSettings, folder: str) -> list[str]:
        processor = getattr(transformers, f"{self.stock_prefix}Processor")(
            **self.stock_parts(stock),
            tokenizer=self.tokenizer,
            image_seq_len=self.tokens_per_tile,
            chat_template=self.tokenizer.chat_template,
        )
        files = processor.save_pretrained(folder)
        # The stock processor asks for a character's token, which only transformers' own tokenizer can tell it.
        path = Path(folder, "tokenizer_config.json")
        config = read_json_file(path) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        return list(map(str, files))

    def tiling_options(self, tiling: str) -> JsonDict:
        return {"do_image_splitting": tiling != "vanilla"}

    def frames_options(self, stock: StockSettings, frames: int) -> JsonDict:
        return {"video_metadata": [{"total_num_frames": frames, "fps": 1, "duration": frames}]}

    def video_notes(self, stock: StockSettings) -> list[str]:
        return []


class SmolVlm2Layout(SmolVlmLayout):
    """It also takes video: a frame for each second, each one tile, with its time written before it."""

    name = "SmolVLM2"
    model_type = "smolvlm"
    stock_prefix = "SmolVLM"

    def plan_video(self, media: Media, header: Header, max_frames: int) -> Visual:
        """A clip is sampled and timed as if it were a file of its own."""
        clip = clip_frames(header.num_frames, header.fps, media.start_time, media.end_time)
        duration, first, last = len(clip) / header.fps, 0, len(clip) - 1
        count = len(clip) if max_frames == EVERY_FRAME else max(min(round(duration), max_frames), 1)
        if duration - 2 > max_frames:  # A long one loses a second at each end.
            first, last = int(header.fps), min(int(len(clip) - header.fps), last)
        chosen = np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        seconds = (*(int(index / header.fps) for index in chosen), int(duration))
        return Visual(media, (header.file_size,), frames=tuple(clip[index] for index in chosen), seconds=seconds)

    def stock_parts(self, stock: StockSettings) -> JsonDict:
        pixels = self._stock_pixels(stock)
        sampling = {"fps": 1, "max_frames": stock.num_frames, "video_size": pixels["size"]}
        video = transformers.SmolVLMVideoProcessor(**pixels, video_sampling=sampling, do_sample_frames=True)
        return super().stock_parts(stock) | {"video_processor": video}

    def video_arguments(self) -> list[str]:
        """For a video, it passes over the saved template, which holds the default system text."""
        return ["chat_template=processor.chat_template"] * (self.tokenizer.default_system is not None)

    def video_notes(self, stock: StockSettings) -> list[str]:
        return [
            "**Video:** the prompt holds each frame's time. Give transformers all of a file's frames, with its true "
            "`total_num_frames`, `fps` and `duration` in `video_metadata`. A list of images was taken at 1 fps.",
            "**An image and a video in one conversation:** transformers fails. Use `PLMProcessor`.",
            *(
                f"**Video:** transformers leaves out the system text, unless you pass `{one}`."
                for one in self.video_arguments()
            ),
        ]


def _model_config(source: str, hub_options: HubOptions) -> JsonDict:
    """The stock processor's files lack the patch size. Our own file has it, and so needs no config."""
    if find_file(source, OWN_FILE, hub_options):
        return {}
    if config := read_json(source, "config.json", hub_options):
        return config
    base = (read_json(source, ADAPTER_CONFIG_FILE, hub_options) or {}).get("base_model_name_or_path")
    return (base and read_json(base, "config.json")) or {}


def _scaled(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """With this longest edge, and the other one even. The grid turns on rounding, so the order of operations counts."""
    aspect = size[0] / size[1]
    short = int(edge / aspect if aspect >= 1 else edge * aspect)
    short = max(short + short % 2, 1)
    return (edge, short) if aspect >= 1 else (short, edge)


def _resize(pixels: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    if pixels.shape[2:] == size[::-1]:
        return pixels
    if _TORCH_HAS_LANCZOS:
        return torch.nn.functional.interpolate(pixels, size[::-1], mode="lanczos", antialias=True)
    return pixels_of(Image.fromarray(pixels[0].permute(1, 2, 0).numpy()).resize(size, Image.Resampling.LANCZOS))


@lru_cache(maxsize=1024)
def _ids(
    encoder: TextEncoder, image_token: str, per_tile: int, grid: Grid | None, seconds: tuple[int, ...]
) -> np.ndarray:
    """For a video, it goes on from the words that the conversation format puts before one."""
    text = thumbnail = f"{_FENCE}{_THUMBNAIL}{image_token}{_FENCE}"
    if seconds:
        *times, duration = seconds
        text = f" {num2words(len(times))} frames from a {timedelta(seconds=duration)} [H:MM:SS] video.\n"
        text += "".join(f"\nFrame from {time // 60:02d}:{time % 60:02d}:{thumbnail}" for time in times)
    elif grid:
        columns, rows = (range(1, count + 1) for count in grid)
        lines = ["".join(f"{_FENCE}<row_{row}_col_{column}>{image_token}" for column in columns) for row in rows]
        text = "\n".join([*lines, "", thumbnail])
    ids = np.array(encoder.encode(text, special_tokens=True))
    return ids.repeat(np.where(ids == encoder.encode(image_token, special_tokens=True)[0], per_tile, 1))
