"""Settings, which are also the flags and YAML keys. This module imports nothing slow, so that `--help` is quick."""

from dataclasses import dataclass, fields
from typing import Any

from hf_plm.conversation import FORMAT_NAMES, OVERFLOWS, TILINGS
from hf_plm.errors import UsageError
from hf_plm.settings import Settings, setting

CONVERSATION, CLASSIFICATION, MASKED_LM = TASKS = ("conversation", "classification", "masked-lm")
PARTS = ("vision", "projector", "language")
RANDOM_DATA = "random"


def _chat(default: Any, help: str, **options: Any) -> Any:
    return setting(default, help, tasks=(CONVERSATION,), **options)


def _vision(default: Any, help: str, **options: Any) -> Any:
    return setting(default, help, tasks=(CLASSIFICATION,), **options)


def _operation(default: Any, help: str, **options: Any) -> Any:
    return setting(default, help, decides_result=False, **options)


def _path(default: str | None, help: str, **options: Any) -> Any:
    return _operation(default, help, is_path=True, **options)


@dataclass(kw_only=True)
class ModelConfig(Settings):
    """A model and how it sees pictures. A processor setting that is left out comes from the model."""

    model: str | None = _path(None, "A PLM's folder or Hub name; with vision_model, a language model's.")
    vision_model: str | None = _path(None, "A vision tower to join to the language model.", tasks=(CONVERSATION,))
    tokenizer: str | None = _path(None, "A tokenizer to use in place of the model's.", tasks=(CONVERSATION,))
    tile_size: int | None = _chat(None, "The side of a tile, in pixels.", at_least=1)
    pooling_ratio: int | None = _chat(None, "Patches pooled into one token, along each side.", at_least=1)
    max_tiles: int | None = _chat(None, "The most tiles in an image's grid.", at_least=1)
    max_frames: int | None = _chat(None, "The most frames from a video.", at_least=1)
    max_length: int | None = setting(None, "The most tokens in a sample.", tasks=(CONVERSATION, MASKED_LM), at_least=1)
    tiling: str | None = _chat(None, "How an image is cut.", choices=TILINGS)
    overflow: str | None = _chat(
        None, "What a row over max_length loses first: exchanges, or tiles and frames.", choices=OVERFLOWS
    )
    conversation_format: str | None = _chat(None, "How turns are laid out.", choices=FORMAT_NAMES)

    def processor_settings(self) -> dict[str, Any]:
        names = [item.name for item in fields(ModelConfig) if item.name not in ("model", "vision_model", "tokenizer")]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(kw_only=True)
class DataConfig(ModelConfig):
    """Which rows are read, and how."""

    data: Any = _operation(None, "Files, folders, globs or Hub datasets.")
    datasets_yaml: str | None = _path(
        None, "Meta's datasets.yaml, which gives the names used in data.", tasks=(CONVERSATION,)
    )
    media_root: str | None = _path(
        None, "Where media paths start; by default, at the data file.", tasks=(CONVERSATION,)
    )
    columns: dict[str, str] | None = setting(
        None, "Our column names and yours, as in '{question: q, answer: a}'.", tasks=(CONVERSATION, CLASSIFICATION)
    )
    split: str | None = setting(
        None,
        "The split to take from a dataset that has several; by default, train.",
        tasks=(CONVERSATION, CLASSIFICATION),
    )
    allow_urls: bool = _chat(False, "Fetch media from http and https addresses.", decides_result=False)
    num_proc: int | None = _operation(
        None, "Processes that prepare the data; by default, chosen from its size.", at_least=1
    )


@dataclass(kw_only=True)
class SkippingConfig(DataConfig):
    on_error: str = _operation(
        "raise", "Stop at the first bad row, or skip bad rows into a rejects file.", choices=("raise", "skip")
    )


@dataclass(kw_only=True)
class CheckConfig(DataConfig):
    json: bool = _operation(False, "Print the report as JSON, with every problem in it.")


@dataclass(kw_only=True)
class InspectConfig(DataConfig):
    rows: int = _operation(5, "How many rows to show.", at_least=1)
    start: int = _operation(1, "The number of the first row to show, as check gives it.", at_least=1)
    html: str | None = _path(None, "Write a page with the pictures to this file.")


@dataclass(kw_only=True)
class PrepareConfig(SkippingConfig):
    output_dir: str | None = _path(None, "A new folder for the prepared dataset.")


@dataclass(kw_only=True)
class GenerateConfig(ModelConfig):
    prompt: str | None = _operation(None, "A question; for a masked model, a sequence with mask tokens.")
    image: list[str] | None = _operation(None, "One or more pictures.")
    video: str | None = _path(None, "A video.")
    start_time: float | None = _operation(None, "Where the video's clip starts, in seconds.", at_least=0)
    end_time: float | None = _operation(None, "Where it ends.", at_least=0)
    system: str | None = _operation(None, "System text in place of the default.")
    max_new_tokens: int = _operation(256, "The longest answer.", at_least=1)
    temperature: float = _operation(0.0, "Sample at this temperature; 0 takes the likeliest token.", at_least=0)
    steps: int = _operation(8, "For a masked model: the rounds in which masks are filled.", at_least=1)
    seed: int = _operation(0, "Decides what is sampled.", at_least=0)


@dataclass(kw_only=True)
class BatchConfig(SkippingConfig):
    """How rows become batches."""

    max_tokens: int | None = setting(
        None,
        "The most tokens in a microbatch; by default max_length, unless micro_batch_size is set.",
        tasks=(CONVERSATION, MASKED_LM),
        at_least=1,
    )
    micro_batch_size: int | None = setting(None, "The most rows in a microbatch.", at_least=1)
    max_batch_tiles: int | None = _chat(None, "The most tiles and frames in a microbatch.", at_least=1)
    packing: bool = _chat(True, "Join a microbatch's rows without padding.")
    share_prefix: bool = _chat(False, "Compute a picture once for all the rows that ask about it.")
    max_group_size: int | None = _chat(None, "The most rows that share one prefix.", at_least=1)
    precision: str = setting(
        "auto",
        "The arithmetic; auto is bf16 on a GPU that has it, fp16 on another, and fp32 on a CPU.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    num_workers: int | None = _operation(
        None, "Processes that load pixels, for each rank; by default, from the cores.", at_least=0
    )
    replication_factor: int = _operation(1, "Start this many ranks on this machine.", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_prefix and not self.packing:
            raise UsageError("share_prefix needs packing. Turn packing on, or share_prefix off.")


@dataclass(kw_only=True)
class EvaluateConfig(BatchConfig):
    predictions: str = _path("predictions.jsonl", "The file that gets each generated answer.")
    generate: bool = _operation(True, "Generate and score answers, as well as taking the loss.")
    batch_size: int = _operation(8, "Rows answered at once.", at_least=1)
    max_new_tokens: int = _operation(128, "The longest answer.", at_least=1)


@dataclass(kw_only=True)
class TrainConfig(BatchConfig):
    """A training run. In Python, `data` and `eval_data` may also be datasets or lists of rows."""

    task: str = setting(CONVERSATION, "What to train.", choices=TASKS)
    data: Any = _operation(None, "Files, folders, globs or Hub datasets, each with an optional :weight; or random.")
    streaming: bool = _chat(False, "Read the data as it is needed, and cache nothing. Needs training_steps.")
    stream_buffer: int = _chat(2000, "Rows of a stream that are shuffled and packed together.", at_least=1)
    eval_data: Any = _operation(None, "Held-out data.")
    eval_split: str | None = setting(
        None, "The split of eval_data, or of data, to hold out.", tasks=(CONVERSATION, CLASSIFICATION)
    )
    eval_share: float = setting(0.0, "Hold out this share of data, keeping each picture on one side.", at_least=0)
    max_eval_rows: int | None = setting(None, "Evaluate on a fixed random sample of the held-out rows.", at_least=1)
    output_dir: str | None = _path(None, "Where the model, checkpoints and logs go.")

    epochs: float = setting(1.0, "Passes over the data.", at_least=1e-9)
    training_steps: int | None = setting(
        None, "Optimizer steps; overrides epochs, repeating the data as needed.", at_least=1
    )
    gradient_accumulation: int = setting(1, "Microbatches in a step, on each rank.", at_least=1, decides_result=False)
    learning_rate: float = setting(4e-5, "AdamW's peak rate.", at_least=0)
    vision_learning_rate: float | None = _chat(None, "The tower's rate, if it differs.", at_least=0)
    projector_learning_rate: float | None = _chat(None, "The projector's rate, if it differs.", at_least=0)
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", at_least=0)
    final_rate_share: float = setting(0.01, "The share of the peak rate at which the cosine decay ends.", at_least=0)
    weight_decay: float = setting(0.01, "AdamW's decay, for matrices alone.", at_least=0)
    max_grad_norm: float = setting(1.0, "Clip gradients to this norm; 0 turns clipping off.", at_least=0)
    freeze: list[str] | None = _chat(None, "Parts that are not trained.", choices=PARTS)
    lora_rank: int = _chat(0, "Train LoRA adapters of this rank in the language model, and the projector.", at_least=0)
    lora_alpha: float | None = _chat(None, "LoRA's alpha; by default, twice the rank.", at_least=1e-9)
    seed: int = setting(0, "Decides the order of the data, new weights and dropout.", at_least=0)

    auto_loss_scaling: bool = setting(False, "Train in fp16, with automatic loss scaling.")
    activation_checkpointing: bool = _operation(
        False, "Compute activations again in the backward pass, to save memory."
    )
    fsdp: bool = _operation(False, "Shard weights, gradients and optimizer state among GPUs, with FSDP2.")

    log_every: int = _operation(1, "Steps between printed lines; metrics.jsonl gets every step.", at_least=1)
    eval_every: int = _operation(500, "Steps between evaluations; 0 for the last step alone.", at_least=0)
    sample_answers: int = _chat(4, "Held-out rows to answer at each evaluation.", at_least=0, decides_result=False)
    save_every: int = _operation(500, "Steps between checkpoints; 0 for none but on a signal.", at_least=0)
    keep_checkpoints: int = _operation(2, "How many of the latest checkpoints to keep, beside the best.", at_least=1)
    report_to: list[str] | None = _operation(None, "accelerate's trackers, such as tensorboard or wandb.")
    resume: bool = _operation(False, "Go on from the latest checkpoint in output_dir; given alone, with its settings.")
    overwrite: bool = _operation(False, "Replace the run in output_dir.")

    image_size: int | None = _vision(None, "The side of a picture, in pixels; by default, the model's.", at_least=1)
    from_scratch: bool = _vision(False, "Take the model's shape, but not its weights.")
    flip: bool = _vision(True, "Mirror half of the pictures.")
    min_crop_share: float = _vision(1.0, "Crop pictures at random to at least this share of their area.", at_least=1e-3)
    mixup: float = _vision(0.0, "Blend pairs of pictures, with this Beta parameter.", at_least=0)
    label_smoothing: float = _vision(0.0, "The share of each label that is spread over all classes.", at_least=0)
    mask_share: float = setting(0.15, "The share of tokens to predict.", tasks=(MASKED_LM,), at_least=1e-3)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.freeze, self.report_to = (
            [names] if isinstance(names, str) else list(names or ()) or None for names in (self.freeze, self.report_to)
        )
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        for item in fields(self):
            if self.task not in (item.metadata["tasks"] or TASKS) and getattr(self, item.name) != item.default:
                raise UsageError(f"{item.name} does not apply to the task {self.task}. Leave it out.")
        for name in ("eval_share", "final_rate_share", "min_crop_share", "label_smoothing", "mask_share"):
            if getattr(self, name) > 1 or (name == "eval_share" and self.eval_share == 1):
                raise UsageError(f"{name} is {getattr(self, name)}. It is a share, between 0 and 1.")

    def _check_combinations(self) -> None:
        clashes = {
            "resume and overwrite": self.resume and self.overwrite,
            "eval_share and eval_data or eval_split": self.eval_share
            and (self.eval_data is not None or self.eval_split),
            "eval_share and streaming": self.eval_share and self.streaming,
            f"auto_loss_scaling, which means fp16, and precision {self.precision}": self.auto_loss_scaling
            and self.precision in ("fp32", "bf16"),
            "lora_rank and freezing the language model": self.lora_rank and "language" in (self.freeze or ()),
        }
        if clash := next((name for name, present in clashes.items() if present), None):
            raise UsageError(f"These settings exclude each other: {clash}. Leave one out.")
        frozen = {*(self.freeze or ()), *["vision"] * bool(self.lora_rank)}
        if frozen == set(PARTS):
            raise UsageError("Every part is frozen, so there is nothing to train. Take one out of freeze.")
        for part in frozen - {"language"}:
            if getattr(self, f"{part}_learning_rate") is not None:
                raise UsageError(
                    f"{part}_learning_rate is set, but freeze or lora_rank keeps that part fixed. Leave it out."
                )
        if self.streaming and not self.training_steps:
            raise UsageError("A stream has no known length. Set training_steps.")

    @property
    def is_trial(self) -> bool:
        """Whether this is a run on random data, to see if it fits."""
        return isinstance(self.data, str | list) and self.data in (RANDOM_DATA, [RANDOM_DATA])

    def deciding_settings(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.metadata["decides_result"]}


@dataclass(kw_only=True)
class DemoConfig(Settings):
    output_dir: str = _path("hf-plm-demo", "Where the dataset and the model go.")
    model: str = _path("HuggingFaceTB/SmolLM2-135M-Instruct", "The language model.")
    vision_model: str = _path("facebook/dinov2-small", "The vision tower.")
    training_steps: int = _operation(200, "Steps of 8 pictures.", at_least=1)


@dataclass(kw_only=True)
class ConvertConfig(Settings):
    source: str | None = _path(None, "A folder or Hub name, in Meta's layout or transformers'.")
    target: str | None = _path(None, "A new folder.")
    to: str | None = _operation(
        None, "The layout to write; by default, the other one.", choices=("meta", "transformers")
    )
