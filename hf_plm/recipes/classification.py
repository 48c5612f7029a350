"""Training a vision tower as an image classifier."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2
from transformers import AutoConfig, AutoModelForImageClassification, ViTImageProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from hf_plm.config import TrainConfig
from hf_plm.data.labelled_images import HELD_OUT_SPLITS, LabelledImages, labelled_images, open_splits
from hf_plm.data.microbatch import Microbatch
from hf_plm.data.reading.text import place
from hf_plm.data.reading.values import as_media
from hf_plm.data.samplers import TokenBudgetSampler
from hf_plm.data.splitting import columns_digest
from hf_plm.errors import DataError, UsageError
from hf_plm.hub import read_json
from hf_plm.media.images import cut_tiles, normalized, read_image
from hf_plm.models.compose import resize_positions, tower_pixels
from hf_plm.models.load import load_whole
from hf_plm.recipes.setting import Setting, evaluation_feed, weights_digest
from hf_plm.recipes.trial import random_pictures
from hf_plm.training.job import Job
from hf_plm.training.loss import Sums

logger = logging.getLogger(__name__)

_DEFAULT_BATCH = 32
_PICTURES_IN_DIGEST = 256  # All of ImageNet would take an hour.


def build(setting: Setting, model: Any, image_processor: Any) -> Job:
    config = setting.config
    training, given = (None, None) if config.is_trial else _read(setting)
    if model is None:
        model = _open(config, training and training.classes)
        pixels = tower_pixels(config.model or "", model.config)
    else:
        pixels = {
            "image_mean": image_processor.image_mean,
            "image_std": image_processor.image_std,
            "tile_size": getattr(model.config, "image_size", None),
        }
    if training and len(training.classes) != model.config.num_labels:
        raise UsageError(
            f"The model has {model.config.num_labels} classes and the data {len(training.classes)}. "
            "Load it with num_labels."
        )
    size, patch = config.image_size or pixels.get("tile_size") or 224, getattr(model.config, "patch_size", 1)
    if size % patch:
        raise UsageError(f"image_size is {size}. It must be a multiple of the model's patch size, {patch}.")
    resize_positions(model, size)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and "mask_token" not in name)  # It never gets a gradient.
    statistics = {name: pixels.get(name, [0.5] * 3) for name in ("image_mean", "image_std")}
    # It resizes whole pictures as evaluation here does.
    saved_processor = ViTImageProcessor(
        size={"height": size, "width": size}, resample=Image.Resampling.BICUBIC, **statistics
    )
    loss = partial(_loss, statistics["image_mean"], statistics["image_std"], config.label_smoothing)
    batch_size = config.micro_batch_size or _DEFAULT_BATCH
    collate = _Collator(
        training.name if training else "random data",
        size,
        (size // patch) ** 2,
        config.flip,
        config.min_crop_share,
        config.mixup,
    )
    identity: dict[str, Any] = {"the model": weights_digest(model)}
    if training is None:
        return Job(
            model,
            saved_processor,
            loss,
            setting.trial_feed(random_pictures(batch_size, model.config.num_labels), collate),
            None,
            identity,
        )

    def planner(rows: Dataset, slots: int, seed: int) -> TokenBudgetSampler:
        return TokenBudgetSampler(np.ones(len(rows)), None, num_replicas=slots, seed=seed, max_rows=batch_size)

    rows, held_out = setting.hold_out(training.rows, given and given.relabelled(training.classes).rows)
    if setting.is_first_rank:
        logger.info(
            "%s: %d pictures in %d classes; %d held out",
            training.name,
            len(rows),
            len(training.classes),
            len(held_out or ()),
        )
    identity |= {
        "the classes": training.classes,
        "the first pictures": columns_digest(rows.take(min(len(rows), _PICTURES_IN_DIGEST)), "image"),
        "the data": columns_digest(rows, "label", "row"),
        "the held-out data": columns_digest(held_out, "label", "row"),
    }
    feed = setting.training_feed(rows, collate, planner(rows, setting.place.slots, config.seed).steps)
    plain = replace(collate, name=(given or training).name, flip=False, min_crop_share=1, mixup=0)
    return Job(model, saved_processor, loss, feed, evaluation_feed(held_out, plain, planner, setting.place), identity)


def _read(setting: Setting) -> tuple[LabelledImages, LabelledImages | None]:
    """The training pictures, and those held out: `eval_data`, or else the data's own validation or test split."""
    config = setting.config

    def opened(setting_name: str) -> tuple[Any, str]:
        source = setting.only_source(setting_name)
        return open_splits(source), source if isinstance(source, str) else "the dataset"

    splits, name = opened("data")
    training = labelled_images(splits, config.split, config.columns, name)
    if config.eval_data is not None:
        splits, name = opened("eval_data")
    usual = next(
        (one for one in HELD_OUT_SPLITS if isinstance(splits, dict) and one in splits and one != config.split), None
    )
    if config.eval_share or (config.eval_data is None and not (config.eval_split or usual)):
        return training, None
    if config.eval_data is None and not isinstance(splits, dict):
        raise UsageError(f"eval_split is {config.eval_split}, but {name} has no splits. Use eval_share or eval_data.")
    return training, labelled_images(splits, config.eval_split or usual, config.columns, name)


def _open(config: TrainConfig, classes: list[str] | None) -> Any:
    source = config.model or ""
    model_type = (read_json(source, "config.json") or {}).get("model_type", "timm_wrapper")
    if model_type not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise UsageError(f"{source} is a {model_type} model. The task classification needs one like ViT or DINOv2.")
    shape = AutoConfig.from_pretrained(source)
    if classes:
        shape.id2label = dict(enumerate(classes))
        shape.label2id = {name: index for index, name in enumerate(classes)}
    if config.from_scratch:
        return AutoModelForImageClassification.from_config(shape, dtype=torch.float32)
    return load_whole(
        AutoModelForImageClassification,
        source,
        spare=("classifier", ".head.", ".fc."),
        config=shape,
        dtype=torch.float32,
    )


@dataclass
class _Collator:
    name: str
    size: int
    tokens_per_picture: int
    flip: bool
    min_crop_share: float
    mixup: float

    def __call__(self, rows: list[dict[str, Any]], seed: int) -> Microbatch:
        random = np.random.default_rng(seed)
        pixels = torch.zeros(max(len(rows), 1), 3, self.size, self.size, dtype=torch.uint8)
        labels: list[int] = []
        origins, errors = [], []
        for row in rows:
            origin = place(self.name, row["row"])
            try:
                picture = read_image(as_media(row["image"], "image", str(Path.cwd())))
            except DataError as error:
                errors.append(error.at(origin))
                continue
            cut_tiles(self._augmented(picture, random), self.size, None, pixels[len(labels) : len(labels) + 1])
            labels.append(row["label"])
            origins.append(origin)
        # Each picture is blended with the one before it, and keeps the larger share.
        blend = random.beta(self.mixup, self.mixup) if self.mixup else 1.0
        targets = {"labels": torch.tensor(labels, dtype=torch.long), "own_share": max(blend, 1 - blend)}
        inputs = {
            "pixel_values": pixels[: max(len(labels), 1)]
        }  # With no rows, a blank picture keeps the ranks in step.
        return Microbatch(
            inputs, targets, len(labels), len(labels) * self.tokens_per_picture, tuple(origins), tuple(errors)
        )

    def _augmented(self, picture: Image.Image, random: np.random.Generator) -> Image.Image:
        if self.min_crop_share < 1:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(random.integers(2**62)))
                top, left, height, width = v2.RandomResizedCrop.get_params(
                    picture, [self.min_crop_share, 1], [3 / 4, 4 / 3]
                )
            picture = picture.crop((left, top, left + width, top + height))
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip and random.random() < 0.5 else picture


def _loss(
    mean: list[float], std: list[float], smoothing: float, model: Any, inputs: dict[str, Any], targets: dict[str, Any]
) -> Sums:
    pixels, labels, share = normalized(inputs["pixel_values"], mean, std), targets["labels"], targets["own_share"]
    logits = (
        model(pixel_values=pixels if share == 1 else pixels.roll(1, 0).lerp(pixels, share))
        .logits[: len(labels)]
        .float()
    )
    summed = partial(cross_entropy, logits, reduction="sum", label_smoothing=smoothing if model.training else 0)
    return Sums(share * summed(labels) + (1 - share) * summed(labels.roll(1)), (logits.argmax(1) == labels).sum())
