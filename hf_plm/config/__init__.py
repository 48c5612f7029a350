"""Settings, which are also the flags and YAML keys. This module imports nothing slow, so that `--help` is quick."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from hf_plm.config.base import Config, Data, setting, with_settings_in_docstring
from hf_plm.conversation import FORMAT_NAMES, OVERFLOWS, TILINGS
from hf_plm.errors import UsageError, quoted
from hf_plm.storage import JsonDict

CONVERSATION, CLASSIFICATION, MASKED_LM = "conversation", "classification", "masked-lm"
TASKS = {
    CONVERSATION: "hf_plm.tasks.sft",
    CLASSIFICATION: "hf_plm.tasks.classification",
    MASKED_LM: "hf_plm.tasks.masked_lm",
}
"""For each value of `task`, the module whose `build` function returns its `Task`."""

PARTS = ("vision", "projector", "language")
RANDOM_DATA = "random"
LARGEST_SEED = 2**64 - 1  # torch's
OPTIMIZERS = ("adamw", "adamw_8bit")
SAVE_DTYPES = ("fp32", "bf16")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
PRECISION_HELP = "The arithmetic; auto is bf16 on a GPU that has it, fp16 on another, and fp32 on a CPU."
FOUR_BIT_HELP = "Hold the language model's frozen layers in 4 bits, as QLoRA does; it needs bitsandbytes."
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


_SFT, _VISION = (CONVERSATION,), (CLASSIFICATION,)


@dataclass(kw_only=True)
class ModelConfig(Config):
    """A model and how it sees pictures. A processor setting that is left out comes from the model."""

    model: str | None = setting(
        None, "A PLM's folder or Hub name; with vision_model, a language model's.", is_path=True
    )
    vision_model: str | None = setting(None, "A vision tower to join to the language model.", tasks=_SFT, is_path=True)
    tokenizer: str | None = setting(None, "A tokenizer to use in place of the model's.", tasks=_SFT, is_path=True)
    tile_size: int | None = setting(None, "The side of a tile, in pixels.", tasks=_SFT, at_least=1)
    pooling_ratio: int | None = setting(None, "Patches pooled into one token, along each side.", tasks=_SFT, at_least=1)
    max_tiles: int | None = setting(None, "The most tiles in an image's grid.", tasks=_SFT, at_least=1)
    max_frames: int | None = setting(None, "The most frames from a video.", tasks=_SFT, at_least=1)
    max_length: int | None = setting(None, "The most tokens in a sample.", tasks=(CONVERSATION, MASKED_LM), at_least=1)
    tiling: str | None = setting(None, "How an image is cut.", tasks=_SFT, choices=TILINGS)
    overflow: str | None = setting(
        None, "What a row over max_length loses first: exchanges, or tiles and frames.", tasks=_SFT, choices=OVERFLOWS
    )
    conversation_format: str | None = setting(None, "How turns are laid out.", tasks=_SFT, choices=FORMAT_NAMES)

    def idle_settings(self) -> dict[str, str]:
        return {"max_tiles": "with the tiling vanilla"} if self.tiling == "vanilla" else {}

    def processor_settings(self) -> dict[str, Any]:
        """Those that are set, as keyword arguments for `PLMProcessor`."""
        names = [item.name for item in fields(ModelConfig) if item.name not in ("model", "vision_model", "tokenizer")]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(kw_only=True)
class DataConfig(ModelConfig):
    """Which rows are read, and how."""

    data: Data | None = setting(None, "Files, folders, globs or Hub datasets.", may_change=True)
    datasets_yaml: str | None = setting(
        None, "Meta's datasets.yaml, which gives the names used in data.", tasks=_SFT, is_path=True
    )
    media_root: str | None = setting(
        None, "Where media paths start; by default, at the data file.", tasks=_SFT, is_path=True
    )
    columns: dict[str, str] | None = setting(
        None, "Our column names and yours, as in '{question: q, answer: a}'.", tasks=(CONVERSATION, CLASSIFICATION)
    )
    ignore_columns: list[str] | None = setting(
        None, "Keys to pass over without a word.", tasks=(CONVERSATION, CLASSIFICATION), may_change=True
    )
    encoding: str | None = setting(
        None,
        "That of the text files, as in cp1251; by default, UTF-8, UTF-16 or Windows-1252, whichever fits.",
        tasks=(CONVERSATION, MASKED_LM),
        may_change=True,
    )
    split: str | None = setting(
        None,
        "The split to take from a dataset that has several; by default, train.",
        tasks=(CONVERSATION, CLASSIFICATION),
    )
    allow_urls: bool = setting(False, "Fetch media from http and https addresses.", tasks=_SFT, may_change=True)
    num_proc: int | None = setting(
        None, "Processes that prepare the data; by default, chosen from its size.", at_least=1, may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ignore_columns = _as_list(self.ignore_columns)
        require_encoding(self.encoding)


@dataclass(kw_only=True)
class OnErrorConfig(DataConfig):
    """What becomes of bad rows."""

    on_error: str = setting(
        "raise",
        "Stop at the first bad row, or skip bad rows into a rejects file.",
        choices=("raise", "skip"),
        may_change=True,
    )


@dataclass(kw_only=True)
class BatchConfig(OnErrorConfig):
    """How rows become batches."""

    max_tokens: int | None = setting(
        None,
        "The most tokens in a microbatch; by default max_length, unless micro_batch_size is set.",
        tasks=(CONVERSATION, MASKED_LM),
        at_least=1,
    )
    micro_batch_size: int | None = setting(None, "The most rows in a microbatch.", at_least=1)
    max_batch_tiles: int | None = setting(None, "The most tiles and frames in a microbatch.", tasks=_SFT, at_least=1)
    packing: bool = setting(True, "Join a microbatch's rows without padding.", tasks=_SFT)
    share_prefix: bool = setting(False, "Compute a picture once for all the rows that ask about it.", tasks=_SFT)
    max_group_size: int | None = setting(None, "The most rows that share one prefix.", tasks=_SFT, at_least=1)
    precision: str = setting("auto", PRECISION_HELP, choices=PRECISIONS)
    load_in_4bit: bool = setting(False, FOUR_BIT_HELP, tasks=_SFT)
    num_workers: int | None = setting(
        None, "Processes that load pixels, for each rank; by default, from the cores.", at_least=0, may_change=True
    )
    replication_factor: int = setting(
        1, "Start this many ranks on this machine.", at_least=1, may_change=True, alias="num_processes"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_prefix and not self.packing:
            raise UsageError("share_prefix needs packing. Turn packing on, or share_prefix off.")

    def idle_settings(self) -> dict[str, str]:
        return super().idle_settings() | ({} if self.share_prefix else {"max_group_size": "without share_prefix"})


@with_settings_in_docstring
@dataclass(kw_only=True)
class EvaluateConfig(BatchConfig):
    """The settings of `evaluate` and `hf-plm evaluate`. `model` and `data` are required.

    Example:

    ```python
    >>> config = EvaluateConfig(model="facebook/Perception-LM-1B", data="train.jsonl", max_new_tokens=32)
    ```
    """

    predictions: str = setting("predictions.jsonl", "The file that gets each generated answer.", is_path=True)
    generate: bool = setting(True, "Generate and score answers, as well as taking the loss.")
    batch_size: int = setting(8, "Rows answered at once.", at_least=1)
    max_new_tokens: int = setting(128, "The longest answer.", at_least=1)

    def idle_settings(self) -> dict[str, str]:
        of_answers = () if self.generate else ("batch_size", "max_new_tokens")
        return super().idle_settings() | dict.fromkeys(of_answers, "with generate off")


@with_settings_in_docstring
@dataclass(kw_only=True)
class TrainConfig(BatchConfig):
    """The settings of `train` and `hf-plm train`. Each is also a flag and a key in a `--config` YAML file.

    `model`, `data` and `output_dir` are required. In Python, `data` and `eval_data` may also be datasets or lists of
    rows.

    Example:

    ```python
    >>> config = TrainConfig(
    ...     model="facebook/Perception-LM-1B", data="train.jsonl", output_dir="runs/first", lora_rank=16
    ... )
    ```
    """

    task: str = setting(CONVERSATION, "What to train.", choices=TASKS)
    data: Data | None = setting(
        None, "Files, folders, globs or Hub datasets, each with an optional :weight; or random.", may_change=True
    )
    streaming: bool = setting(
        False, "Read the data as it is needed, and cache nothing. Needs training_steps.", tasks=_SFT
    )
    stream_buffer: int = setting(
        2000, "Rows of a stream that are shuffled and packed together.", tasks=_SFT, at_least=1
    )
    eval_data: Data | None = setting(None, "Held-out data.", may_change=True)
    eval_split: str | None = setting(
        None, "The split of eval_data, or of data, to hold out.", tasks=(CONVERSATION, CLASSIFICATION)
    )
    eval_share: float = setting(
        0.0, "Hold out this share of data, keeping each picture on one side.", at_least=0, alias="eval_fraction"
    )
    max_eval_rows: int | None = setting(None, "Evaluate on a fixed random sample of the held-out rows.", at_least=1)
    output_dir: str | None = setting(None, "Where the model, checkpoints and logs go.", is_path=True)

    epochs: float = setting(1.0, "Passes over the data.", at_least=1e-09, at_most=10**6)
    training_steps: int | None = setting(
        None, "Optimizer steps; overrides epochs, repeating the data as needed.", at_least=1, alias="max_steps"
    )
    gradient_accumulation: int = setting(1, "Microbatches in a step, on each rank.", at_least=1, may_change=True)
    learning_rate: float = setting(4e-5, "AdamW's peak rate.", at_least=0)
    vision_learning_rate: float | None = setting(None, "The tower's rate, if it differs.", tasks=_SFT, at_least=0)
    projector_learning_rate: float | None = setting(
        None, "The projector's rate, if it differs.", tasks=_SFT, at_least=0
    )
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", at_least=0)
    final_rate_share: float = setting(0.01, "The share of the peak rate at which the cosine decay ends.", at_least=0)
    weight_decay: float = setting(0.01, "AdamW's decay, for matrices alone.", at_least=0)
    max_grad_norm: float = setting(1.0, "Clip gradients to this norm; 0 turns clipping off.", at_least=0)
    freeze: list[str] | None = setting(None, "Parts that are not trained.", tasks=_SFT, choices=PARTS)
    optimizer: str = setting(
        "adamw", "adamw_8bit keeps its state in a quarter of the memory; it needs bitsandbytes.", choices=OPTIMIZERS
    )
    lora_rank: int = setting(0, "Train LoRA adapters of this rank, and the projector.", tasks=_SFT, at_least=0)
    lora_targets: list[str] | None = setting(
        None, "The parts that get adapters; by default, language.", tasks=_SFT, choices=("language", "vision")
    )
    lora_dropout: float = setting(0.0, "The dropout on each adapter's input.", tasks=_SFT, at_least=0)
    lora_alpha: float | None = setting(None, "LoRA's alpha; by default, twice the rank.", tasks=_SFT, at_least=1e-09)
    seed: int = setting(0, "Decides the order of the data, new weights and dropout.", at_least=0, at_most=LARGEST_SEED)

    auto_loss_scaling: bool = setting(False, "Train in fp16, with automatic loss scaling.")
    activation_checkpointing: bool | None = setting(
        None,
        "Recompute activations in the backward pass, to save memory; by default, in only as many layers as must.",
        may_change=True,
    )
    max_memory: str | None = setting(
        None,
        "The memory of each device, as in 22GiB; by default, what is free. With data random, only estimate.",
        tasks=_SFT,
        may_change=True,
    )
    fsdp: bool = setting(
        False, "Shard weights, gradients and optimizer state among the ranks, with FSDP2.", may_change=True
    )
    step_timeout: float | None = setting(
        None,
        "End the run if a step takes more seconds than this; by default 1800 with several ranks. 0 for no limit.",
        at_least=0,
        may_change=True,
    )

    log_every: int = setting(
        1, "Steps between printed lines; metrics.jsonl gets every step.", at_least=1, may_change=True
    )
    eval_every: int = setting(500, "Steps between evaluations; 0 for the last step alone.", at_least=0, may_change=True)
    sample_answers: int = setting(
        4, "Held-out rows to answer at each evaluation.", tasks=_SFT, at_least=0, may_change=True
    )
    save_every: int = setting(
        500, "Steps between checkpoints; 0 for none but on a signal.", at_least=0, may_change=True
    )
    save_dtype: str = setting(
        "fp32", "The final model's dtype. Checkpoints keep float32.", choices=SAVE_DTYPES, may_change=True
    )
    keep_checkpoints: int = setting(
        2, "How many of the latest checkpoints to keep, beside the best.", at_least=1, may_change=True
    )
    report_to: list[str] | None = setting(None, "accelerate's trackers, such as tensorboard or wandb.", may_change=True)
    resume: bool = setting(
        False, "Go on from the latest checkpoint in output_dir; given alone, with its settings.", may_change=True
    )
    overwrite: bool = setting(False, "Replace the run in output_dir.", may_change=True)

    image_size: int | None = setting(
        None, "The side of a picture, in pixels; by default, the model's.", tasks=_VISION, at_least=1
    )
    from_scratch: bool = setting(False, "Take the model's shape, but not its weights.", tasks=_VISION)
    flip: bool = setting(True, "Mirror half of the pictures.", tasks=_VISION)
    min_crop_share: float = setting(
        1.0, "Crop pictures at random to at least this share of their area.", tasks=_VISION, at_least=0.001
    )
    mixup: float = setting(0.0, "Blend pairs of pictures, with this Beta parameter.", tasks=_VISION, at_least=0)
    label_smoothing: float = setting(
        0.0, "The share of each label that is spread over all classes.", tasks=_VISION, at_least=0
    )
    mask_share: float = setting(0.15, "The share of tokens to predict.", tasks=(MASKED_LM,), at_least=0.001)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.freeze = _as_list(self.freeze)
        self.lora_targets = _as_list(self.lora_targets)
        self.report_to = _as_list(self.report_to)
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        for item in fields(self):
            tasks = item.metadata["tasks"]
            if tasks and self.task not in tasks and getattr(self, item.name) != item.default:
                raise UsageError(f"{item.name} does not apply to the task {self.task}. Leave it out.")
        below_one = ("eval_share", "lora_dropout")
        for name in (*below_one, "final_rate_share", "min_crop_share", "label_smoothing", "mask_share"):
            if getattr(self, name) > 1 or (name in below_one and getattr(self, name) == 1):
                raise UsageError(f"{name} is {getattr(self, name)}. It is a share, between 0 and 1.")
        if self.max_memory is not None:
            parse_memory(self.max_memory)

    def _check_combinations(self) -> None:
        frozen = set(self.freeze or ())
        if self.resume and self.overwrite:
            raise _conflict("resume and overwrite")
        if self.eval_share and (self.eval_data is not None or self.eval_split):
            raise _conflict("eval_share and eval_data or eval_split")
        if self.eval_share and self.streaming:
            raise _conflict("eval_share and streaming")
        if self.auto_loss_scaling and self.precision in ("fp32", "bf16"):
            raise _conflict(f"auto_loss_scaling, which means fp16, and precision {self.precision}")
        if self.fsdp and (self.load_in_4bit or self.optimizer == "adamw_8bit"):
            raise _conflict("fsdp and load_in_4bit or adamw_8bit, whose tensors cannot be sharded")
        if self.load_in_4bit and not self.lora_rank and "language" not in frozen:
            raise UsageError("4-bit weights cannot be trained. With load_in_4bit, set lora_rank or freeze language.")
        for part in self.lora_parts:
            if part in frozen:
                raise _conflict(f"lora_rank and freezing the {part} model")
        if self.lora_rank:
            frozen |= {"vision", "language"} - set(self.lora_parts)
        if frozen == set(PARTS):
            raise UsageError("Every part is frozen, so there is nothing to train. Take one out of freeze.")
        for part in frozen - {"language"}:
            if getattr(self, f"{part}_learning_rate") is not None:
                raise UsageError(
                    f"{part}_learning_rate is set, but freeze or lora_rank keeps that part fixed. Leave it out."
                )
        if self.streaming and not self.training_steps:
            raise UsageError("A stream has no known length. Set training_steps.")

    def idle_settings(self) -> dict[str, str]:
        # Classification finds a dataset's held-out split by itself.
        evaluates = self.eval_data is not None or self.eval_split or self.eval_share or self.task == CLASSIFICATION
        rules = [
            (not self.lora_rank, "without lora_rank", ("lora_alpha", "lora_targets", "lora_dropout")),
            (not self.streaming, "without streaming", ("stream_buffer",)),
            (self.streaming and not evaluates, "with streaming", ("num_proc",)),
            (self.training_steps, "beside training_steps", ("epochs",)),
            (not evaluates, "without held-out data", ("max_eval_rows", "eval_every")),
            (self.sample_answers and not evaluates, "without held-out data", ("sample_answers",)),
            (self.sample_answers and self.fsdp, "with fsdp", ("sample_answers",)),
        ]
        return super().idle_settings() | {name: reason for holds, reason, names in rules if holds for name in names}

    @property
    def is_dry_run(self) -> bool:
        """Whether this is a run on random data, to see if it fits."""
        return isinstance(self.data, str | list) and self.data in (RANDOM_DATA, [RANDOM_DATA])

    @property
    def lora_parts(self) -> list[str]:
        """The parts that get adapters; none without `lora_rank`."""
        return (self.lora_targets or ["language"]) if self.lora_rank else []

    def fixed_settings(self) -> JsonDict:
        """Those that decide the result, and so may not change when the run is resumed."""
        return {item.name: getattr(self, item.name) for item in fields(self) if not item.metadata["may_change"]}


def parse_memory(size: str) -> int:
    """The bytes in a size such as `22GiB` or `24GB`."""
    match = re.fullmatch(r"(\d+\.?\d*) *([kmg]i?b)", str(size).strip().lower())
    if not match:
        raise UsageError(f"max_memory is {quoted(size)}. Give a number and a unit, as in 22GiB or 24GB.")
    return int(float(match[1]) * _BYTES[match[2]])


def require_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UsageError(
            f"encoding is {quoted(encoding)}. Give one that Python knows, such as cp1251 or gbk."
        ) from None


def _as_list(names: str | Iterable[str] | None) -> list[str] | None:
    if isinstance(names, str):
        return [names]
    return list(names or ()) or None


def _conflict(settings: str) -> UsageError:
    return UsageError(f"These settings exclude each other: {settings}. Leave one out.")
