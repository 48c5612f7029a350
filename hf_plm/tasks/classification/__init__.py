"""Training a vision tower as an image classifier."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForImageClassification, ViTImageProcessor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from hf_plm.batching.samplers import TokenBudgetSampler
from hf_plm.config import TrainConfig
from hf_plm.data.digest import columns_digest
from hf_plm.errors import UsageError
from hf_plm.hub import model_type_of
from hf_plm.media.images import normalized
from hf_plm.models.digest import weights_digest
from hf_plm.models.strict import load_whole
from hf_plm.models.towers import resize_positions, tower_pixels
from hf_plm.tasks.base import RunContext
from hf_plm.tasks.classification.collate import PictureCollator
from hf_plm.tasks.classification.data import HELD_OUT_SPLITS, LabelledImages, labelled_images, open_splits
from hf_plm.tasks.trial import random_pictures
from hf_plm.training.checkpoint import StateKey
from hf_plm.training.loss import Sums
from hf_plm.training.task import Job

logger = logging.getLogger(__name__)

_DEFAULT_BATCH = 32
_PICTURES_IN_DIGEST = 256  # All of ImageNet would take an hour.


def build(run: RunContext, model: Any, image_processor: Any) -> Job:
    config = run.config
    training, given = (None, None) if config.is_trial else _read(run)
    if model is None:
        model = _open(config, training and training.classes)
    if training and len(training.classes) != model.config.num_labels:
        raise UsageError(
            f"The model has {model.config.num_labels} classes and the data {len(training.classes)}. "
            "Load it with num_labels."
        )
    image_processor = _image_processor(config, model, image_processor)
    size, patch = image_processor.size["height"], getattr(model.config, "patch_size", 1)
    if size % patch:
        raise UsageError(f"image_size is {size}. It must be a multiple of the model's patch size, {patch}.")
    resize_positions(model, size)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and "mask_token" not in name)  # It never gets a gradient.
    loss = partial(_loss, image_processor.image_mean, image_processor.image_std, config.label_smoothing)
    batch_size = config.micro_batch_size or _DEFAULT_BATCH
    name = training.name if training else "random data"
    collate = PictureCollator(name, size, (size // patch) ** 2, config.flip, config.min_crop_share, config.mixup)
    if training is None:
        feed = run.trial_feed(random_pictures(batch_size, model.config.num_labels), collate)
        return Job(model, image_processor, loss, feed, None, weights_digest(model))

    def planner(rows: Dataset, slots: int, seed: int) -> TokenBudgetSampler:
        return TokenBudgetSampler(np.ones(len(rows)), None, num_replicas=slots, seed=seed, max_rows=batch_size)

    rows, held_out = run.hold_out(training.rows, given and given.relabelled(training.classes).rows)
    if run.is_first_rank:
        logger.info("%s: %d classes", name, len(training.classes))
    plain = replace(collate, name=(given or training).name, flip=False, min_crop_share=1, mixup=0)
    return Job(
        model,
        image_processor,
        loss,
        run.training_feed(rows, planner(rows, run.place.slots, config.seed).steps, collate),
        run.held_out_feed(held_out, plain, planner),
        weights_digest(model),
        {
            StateKey.CLASSES: training.classes,
            StateKey.FIRST_PICTURES: columns_digest(rows.take(min(len(rows), _PICTURES_IN_DIGEST)), "image"),
            StateKey.DATA: columns_digest(rows, "label", "row"),
            StateKey.EVAL_DATA: columns_digest(held_out, "label", "row"),
        },
    )


def _image_processor(config: TrainConfig, model: Any, given: Any) -> ViTImageProcessor:
    """One that resizes whole pictures as evaluation here does, with the size and statistics that the model knows."""
    if given is None:
        pixels = tower_pixels(config.required("model"), model.config)
    else:
        pixels = {"image_mean": given.image_mean, "image_std": given.image_std}
        pixels["tile_size"] = getattr(model.config, "image_size", None)
    size = config.image_size or pixels.get("tile_size") or 224
    statistics = {name: pixels.get(name, [0.5] * 3) for name in ("image_mean", "image_std")}
    return ViTImageProcessor(size={"height": size, "width": size}, resample=Image.Resampling.BICUBIC, **statistics)


def _read(run: RunContext) -> tuple[LabelledImages, LabelledImages | None]:
    """The training pictures, and those held out: `eval_data`, or else the data's own validation or test split."""
    config = run.config

    def opened(setting_name: str) -> tuple[Any, str]:
        source = run.only_source(setting_name)
        return open_splits(source), source if isinstance(source, str) else "the dataset"

    splits, name = opened("data")
    training = labelled_images(splits, config.split, config.columns, name)
    if config.eval_data is not None:
        splits, name = opened("eval_data")
    names = set(splits) if isinstance(splits, dict) else set()
    if config.eval_data is None:  # A dataset's only split is trained on, whatever its name.
        names = names - {config.split} if len(names) > 1 else set()
    usual = next((one for one in HELD_OUT_SPLITS if one in names), None)
    if config.eval_share or (config.eval_data is None and not (config.eval_split or usual)):
        return training, None
    if config.eval_data is None and not isinstance(splits, dict):
        raise UsageError(f"eval_split is {config.eval_split}, but {name} has no splits. Use eval_share or eval_data.")
    return training, labelled_images(splits, config.eval_split or usual, config.columns, name)


def _open(config: TrainConfig, classes: list[str] | None) -> Any:
    source = config.required("model")
    model_type = model_type_of(source) or "timm_wrapper"  # timm's configs name none.
    if model_type not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        raise UsageError(f"{source} is a {model_type} model. The task classification needs one like ViT or DINOv2.")
    shape = AutoConfig.from_pretrained(source)
    if classes:
        shape.id2label = dict(enumerate(classes))
        shape.label2id = {name: index for index, name in enumerate(classes)}
    if config.from_scratch:
        return AutoModelForImageClassification.from_config(shape, dtype=torch.float32)
    heads = ("classifier", ".head.", ".fc.")
    return load_whole(AutoModelForImageClassification, source, spare=heads, config=shape, dtype=torch.float32)


def _loss(
    mean: list[float], std: list[float], smoothing: float, model: Any, inputs: dict[str, Any], targets: dict[str, Any]
) -> Sums:
    pixels, labels, share = normalized(inputs["pixel_values"], mean, std), targets["labels"], targets["own_share"]
    blended = pixels if share == 1 else pixels.roll(1, 0).lerp(pixels, share)
    logits = model(pixel_values=blended).logits[: len(labels)].float()
    summed = partial(cross_entropy, logits, reduction="sum", label_smoothing=smoothing if model.training else 0)
    return Sums(share * summed(labels) + (1 - share) * summed(labels.roll(1)), (logits.argmax(1) == labels).sum())
