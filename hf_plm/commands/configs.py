"""The settings of the commands that have no Python function. Those of `train` and `evaluate` are in `hf_plm.config`."""

from dataclasses import dataclass

from hf_plm.config import (
    FOUR_BIT_HELP,
    LARGEST_SEED,
    PRECISION_HELP,
    PRECISIONS,
    SAVE_DTYPES,
    DataConfig,
    ModelConfig,
    OnErrorConfig,
)
from hf_plm.config.base import Config, setting


@dataclass(kw_only=True)
class CheckConfig(DataConfig):
    json: bool = setting(False, "Print the report as JSON, with every problem in it.")


@dataclass(kw_only=True)
class InspectConfig(DataConfig):
    rows: int = setting(5, "How many rows to show.", at_least=1)
    start: int = setting(1, "The number of the first row to show, as check gives it.", at_least=1)
    html: str | None = setting(None, "Write a page with the pictures to this file.", is_path=True)


@dataclass(kw_only=True)
class PrepareConfig(OnErrorConfig):
    output_dir: str | None = setting(None, "A new folder for the prepared dataset.", is_path=True)


@dataclass(kw_only=True)
class GenerateConfig(ModelConfig):
    prompt: str | None = setting(None, "A question; for a masked model, a sequence with mask tokens.")
    image: list[str] | None = setting(None, "One or more pictures.")
    video: str | None = setting(None, "A video.", is_path=True)
    start_time: float | None = setting(None, "Where the video's clip starts, in seconds.", at_least=0)
    end_time: float | None = setting(None, "Where it ends.", at_least=0)
    system: str | None = setting(None, "System text in place of the default.")
    max_new_tokens: int = setting(256, "The longest answer.", at_least=1)
    temperature: float = setting(0.0, "Sample at this temperature; 0 takes the likeliest token.", at_least=0)
    precision: str = setting("auto", PRECISION_HELP, choices=PRECISIONS)
    load_in_4bit: bool = setting(False, FOUR_BIT_HELP)
    steps: int = setting(8, "For a masked model: the rounds in which masks are filled.", at_least=1)
    seed: int = setting(0, "Decides what is sampled.", at_least=0, at_most=LARGEST_SEED)

    def idle_settings(self) -> dict[str, str]:
        without_video = {} if self.video else dict.fromkeys(("start_time", "end_time"), "without video")
        return super().idle_settings() | without_video


@dataclass(kw_only=True)
class DemoConfig(Config):
    output_dir: str = setting("hf-plm-demo", "Where the dataset and the model go.", is_path=True)
    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "The language model.", is_path=True)
    vision_model: str = setting("facebook/dinov2-small", "The vision tower.", is_path=True)
    training_steps: int = setting(200, "Steps of 8 pictures.", at_least=1, alias="max_steps")


@dataclass(kw_only=True)
class ConvertConfig(Config):
    source: str | None = setting(None, "A folder or Hub name, in Meta's layout or transformers'.", is_path=True)
    target: str | None = setting(None, "A new folder.", is_path=True)
    to: str | None = setting(None, "The layout to write; by default, the other one.", choices=("meta", "transformers"))
    dtype: str | None = setting(None, "The dtype to write; by default, the source's.", choices=SAVE_DTYPES)


@dataclass(kw_only=True)
class CacheConfig(Config):
    clear: bool = setting(False, "Delete all of it. No run may be using it.")
