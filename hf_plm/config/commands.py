"""The settings of the commands that have no Python function."""

from dataclasses import dataclass, fields
from typing import Literal

from pydantic import NonNegativeFloat

from hf_plm.config.base import Config, Section, setting
from hf_plm.config.shared import (
    CocoResultsConfig,
    DataConfig,
    ModelConfig,
    OnErrorConfig,
    PrecisionConfig,
    RanksConfig,
    SaveDtype,
    SchemaConfig,
    conflict,
)
from hf_plm.config.values import (
    Count,
    Location,
    Many,
    Seed,
    UnreadData,
)
from hf_plm.core.annotation import CAPTION_FIELD
from hf_plm.errors import UsageError


@dataclass(kw_only=True)
class CheckConfig(DataConfig, ModelConfig):
    eval_data: UnreadData | None = setting(None, "Held-out data, to check too.", section=Section.DATA)
    eval_split: str | None = setting(None, "The held-out split of eval_data, or of data.", section=Section.DATA)
    json: bool = setting(False, "Print the report as JSON, with every problem in it.")


@dataclass(kw_only=True)
class InspectConfig(DataConfig, ModelConfig):
    rows: Count = setting(5, "How many rows to show.")
    start: Count = setting(1, "The number of the first row to show, as check gives it.")
    html: Location | None = setting(None, "Write a page with the images and their tiles to this file.")


@dataclass(kw_only=True)
class PrepareConfig(OnErrorConfig, ModelConfig):
    output_dir: Location | None = setting(None, "A new folder for the prepared dataset.")


@dataclass(kw_only=True)
class ChatConfig(SchemaConfig, PrecisionConfig, ModelConfig):
    section = Section.GENERATION

    image: Many[str] | None = setting(None, "One or more images.")
    video: Location | None = setting(None, "A video.")
    start_time: NonNegativeFloat | None = setting(None, "Where the video's clip starts, in seconds.", unset="its start")
    end_time: NonNegativeFloat | None = setting(None, "Where the clip ends, in seconds.", unset="the video's end")
    system: str | None = setting(None, "The system text; with data, for rows that have none.", unset="the model's")
    max_new_tokens: Count | None = setting(
        None, "The most tokens in a generated answer.", unset="256, or room for the model's longest training answer"
    )
    temperature: NonNegativeFloat = setting(0.0, "The sampling temperature; 0 is greedy decoding.")
    seed: Seed = setting(0, "The seed for sampling.")

    def idle_settings(self) -> dict[str, str]:
        without_video = {} if self.video else dict.fromkeys(("start_time", "end_time"), "without video")
        return super().idle_settings() | without_video

    def sampling_options(self) -> dict[str, object]:
        return {"do_sample": True, "temperature": self.temperature} if self.temperature else {}


@dataclass(kw_only=True)
class GenerateConfig(CocoResultsConfig, ChatConfig, RanksConfig, OnErrorConfig):
    section = Section.GENERATION

    prompt: str | None = setting(
        None,
        "A question; with data, for rows that have none. For a masked model, a sequence with mask tokens.",
        unset="the one that all the model's training rows had",
    )
    caption: str | None = setting(None, "What to find: a thing's box in each image, or a moment in each video.")
    data: UnreadData | None = setting(None, "Files of rows, which need no answers, or folders of images and videos.")
    predictions: Location = setting(
        "predictions.jsonl", "With data: the JSON Lines file of answers. Answers that it already has are kept."
    )
    overwrite: bool = setting(False, "With data: answer every row again.", section=Section.OUTPUT)
    batch_size: Count = setting(8, "With data: the most rows that are answered at once.", section=Section.BATCHES)
    max_tokens: Count | None = setting(
        None, "With data: the most prompt tokens in one pass.", unset="max_length", section=Section.BATCHES
    )
    steps: Count = setting(8, "For a masked model: the rounds in which masks are filled.")

    def _check(self) -> None:
        super()._check()
        if self.data is not None and (self.image or self.video):
            raise conflict("data and image or video")
        if self.caption is not None and not (self.data is not None or self.image or self.video):
            raise UsageError("caption is set, but there is nowhere to find it. Give image, video or data.")
        if self.caption is not None and self.prompt is not None and CAPTION_FIELD not in self.prompt:
            raise UsageError(f"prompt has no place for the caption. Write {CAPTION_FIELD} in it, or leave one out.")

    def idle_settings(self) -> dict[str, str]:
        of_data = {item.name for group in (OnErrorConfig, RanksConfig) for item in fields(group)} - {"prompt", "system"}
        of_data |= {"predictions", "overwrite", "batch_size", "max_tokens", "coco_results"}
        return super().idle_settings() | dict.fromkeys(sorted(of_data) if self.data is None else (), "without data")


@dataclass(kw_only=True)
class DemoConfig(Config):
    name: Literal["clothes", "receipts"] = setting(
        "clothes", "clothes builds a small PLM and teaches it to see; receipts fine-tunes SmolVLM to answer in JSON."
    )
    output_dir: Location | None = setting(
        None, "Where the dataset and the model go.", unset="hf-plm-demo, or hf-plm-receipts"
    )
    model: Location | None = setting(None, "The model to start from.", unset="SmolLM2-135M, or SmolVLM-256M")
    vision_model: Location | None = setting(None, "The vision tower to join to it.", unset="DINOv2 small, for clothes")
    training_steps: Count | None = setting(None, "Optimizer steps.", unset="200, or 24", alias="max_steps")


@dataclass(kw_only=True)
class ConvertConfig(Config):
    source: Location | None = setting(None, "A folder or Hub name, in Meta's layout or transformers'.")
    target: Location | None = setting(None, "A new folder.")
    to: Literal["meta", "transformers"] | None = setting(
        None, "The layout to write.", unset="the one that source is not in"
    )
    dtype: SaveDtype | None = setting(None, "The dtype to write.", unset="the source's; fp32 for an adapter")
    trained_in_4bit: bool = setting(False, "The source is a QLoRA adapter, and has no run beside it to say so.")


@dataclass(kw_only=True)
class CacheConfig(Config):
    clear: bool = setting(False, "Delete the whole cache. No run may be using it.")
