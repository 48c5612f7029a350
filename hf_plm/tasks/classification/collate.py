"""Batches of labelled pictures, augmented from a seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from hf_plm.batching.batch import Batch
from hf_plm.data.text import format_origin
from hf_plm.errors import DataError
from hf_plm.media.images import cut_tiles, read_image
from hf_plm.media.transforms import Transform, apply_transform
from hf_plm.processor.example import Row
from hf_plm.rows.media_values import as_media


@dataclass(kw_only=True)
class PictureBatch(Batch):
    pixels: torch.Tensor  # uint8 [pictures, 3, S, S]
    labels: torch.Tensor  # [pictures]
    own_share: float  # Mixup blends each picture with the one before it, and it keeps this share.


@dataclass
class PictureCollator:
    name: str
    size: int
    tokens_per_picture: int
    flip: bool
    min_crop_share: float
    mixup: float
    transform: Transform | None = None

    def __call__(self, rows: Sequence[Row], seed: int) -> PictureBatch:
        random = np.random.default_rng(seed)
        pixels = torch.zeros(max(len(rows), 1), 3, self.size, self.size, dtype=torch.uint8)
        labels: list[int] = []
        origins, errors = [], []
        for row in rows:
            origin = format_origin(self.name, row["row"])
            try:
                picture = read_image(as_media(row["image"], "image", str(Path.cwd())))
            except DataError as error:
                errors.append(error.at(origin))
                continue
            cut_tiles(self._augmented(picture, random), self.size, None, pixels[len(labels) : len(labels) + 1])
            labels.append(row["label"])
            origins.append(origin)
        blend = random.beta(self.mixup, self.mixup) if self.mixup else 1.0
        return PictureBatch(
            pixels=pixels[: max(len(labels), 1)],  # With no rows, a blank picture keeps the ranks in step.
            labels=torch.tensor(labels, dtype=torch.long),
            own_share=max(blend, 1 - blend),
            num_targets=len(labels),
            num_tokens=len(labels) * self.tokens_per_picture,
            origins=tuple(origins),
            errors=tuple(errors),
        )

    def _augmented(self, picture: Image.Image, random: np.random.Generator) -> Image.Image:
        if self.transform:
            picture = apply_transform(self.transform, picture, int(random.integers(2**32)))
        if self.min_crop_share < 1:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(random.integers(2**62)))
                top, left, height, width = v2.RandomResizedCrop.get_params(
                    picture, [self.min_crop_share, 1], [3 / 4, 4 / 3]
                )
            picture = picture.crop((left, top, left + width, top + height))
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip and random.random() < 0.5 else picture
