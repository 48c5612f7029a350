"""The groups of settings that only `train` has, one for each stage of a run."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, NonNegativeFloat, NonNegativeInt

from hf_plm.config.base import Config, Section, setting
from hf_plm.config.shared import (
    CLASSIFICATION,
    CONVERSATION,
    FOR_PLM,
    FOR_VISION,
    MASKED_LM,
    ModelPart,
    SaveDtype,
)
from hf_plm.config.values import (
    Count,
    Fraction,
    FractionAboveZero,
    FractionBelowOne,
    Function,
    Location,
    Many,
    Repository,
    Size,
    UnreadData,
)


@dataclass(kw_only=True)
class OptimizationConfig(Config):
    """What is trained, and for how long."""

    section = Section.OPTIMIZATION

    epochs: Annotated[float, Field(ge=1e-09, le=10**6)] = setting(1.0, "Passes over the data.")
    training_steps: Count | None = setting(
        None,
        "Optimizer steps. This overrides epochs, and repeats the data as needed.",
        unset="as many as the epochs take",
        alias="max_steps",
    )
    gradient_accumulation: Count = setting(
        1, "Microbatches in an optimizer step, on each rank.", may_change=True, section=Section.BATCHES
    )
    learning_rate: NonNegativeFloat | None = setting(
        None, "AdamW's peak learning rate.", unset="4e-5, or 2e-4 with LoRA; for dpo, ipo, simpo and grpo, 1e-6 or 1e-5"
    )
    vision_learning_rate: NonNegativeFloat | None = setting(
        None,
        "The vision tower's learning rate.",
        unset="learning_rate; if that is not given, at most 4e-6 without LoRA",
        tasks=FOR_PLM,
    )
    projector_learning_rate: NonNegativeFloat | None = setting(
        None, "The projector's learning rate.", unset="learning_rate", tasks=FOR_PLM
    )
    warmup_steps: NonNegativeInt = setting(0, "Steps over which the learning rate rises to its peak.")
    final_rate_share: Fraction = setting(0.01, "The fraction of the peak learning rate at which the cosine decay ends.")
    weight_decay: NonNegativeFloat = setting(0.01, "AdamW's weight decay, for weight matrices only.")
    max_grad_norm: NonNegativeFloat = setting(1.0, "Clip gradients to this norm; 0 turns clipping off.")
    freeze: Many[ModelPart] | None = setting(None, "Parts that are not trained.", tasks=FOR_PLM)
    optimizer: Literal["adamw", "adamw_8bit"] = setting(
        "adamw", "adamw_8bit keeps its state in a quarter of the memory; it needs bitsandbytes."
    )


@dataclass(kw_only=True)
class LoraConfig(Config):
    """The adapters that are trained in place of the weights."""

    section = Section.LORA

    lora_rank: NonNegativeInt = setting(
        0, "Train peft LoRA adapters of this rank, and the projector; 0 is full fine-tuning.", tasks=FOR_PLM
    )
    lora_targets: Many[Literal["language", "vision"]] | None = setting(
        None, "The parts that get LoRA adapters.", unset="language", tasks=FOR_PLM
    )
    lora_dropout: FractionBelowOne = setting(0.0, "The dropout on each adapter's input.", tasks=FOR_PLM)
    lora_alpha: Annotated[float, Field(ge=1e-09)] | None = setting(
        None, "LoRA's alpha.", unset="twice the rank", tasks=FOR_PLM
    )


@dataclass(kw_only=True)
class AlignmentConfig(Config):
    """The objectives beyond sft."""

    section = Section.ALIGNMENT

    beta: NonNegativeFloat | None = setting(
        None,
        "How closely the model is held to the reference model; for grpo, the KL coefficient.",
        unset="0.1 for dpo and ipo, 2 for simpo and 0 for grpo",
        tasks=FOR_PLM,
    )
    simpo_gamma: NonNegativeFloat = setting(0.5, "SimPO's target margin.", tasks=FOR_PLM)
    sft_weight: NonNegativeFloat = setting(
        0.0, "Add this much of the chosen answer's mean cross-entropy to a preference loss.", tasks=FOR_PLM
    )
    rewards: Many[Function] | None = setting(
        None, "For grpo: scores by name, as in metrics, or functions, as in rewards.py:is_short.", tasks=FOR_PLM
    )
    reward_weights: Many[FiniteFloat] | None = setting(None, "A weight for each reward.", unset="1 each", tasks=FOR_PLM)
    num_generations: Annotated[int, Field(ge=2)] = setting(
        8, "For grpo: the answers sampled for each prompt.", tasks=FOR_PLM
    )
    temperature: Annotated[float, Field(ge=0.001)] = setting(1.0, "For grpo: the sampling temperature.", tasks=FOR_PLM)


@dataclass(kw_only=True)
class HardwareConfig(Config):
    """Memory and speed."""

    section = Section.MEMORY

    auto_loss_scaling: bool = setting(False, "Train in fp16, with automatic loss scaling.")
    activation_checkpointing: bool | None = setting(
        None,
        "Recompute activations in the backward pass to save memory; also called gradient checkpointing.",
        unset="in as few layers as memory allows; off for other tasks",
        may_change=True,
    )
    max_memory: Size | None = setting(
        None,
        "The memory of each device, as in 22GiB. With random data, the run is only estimated.",
        unset="90% of what is free",
        tasks=FOR_PLM,
        may_change=True,
    )
    fsdp: bool = setting(
        False,
        "Shard weights, gradients and optimizer state among the ranks, with FSDP2.",
        may_change=True,
        section=Section.RANKS,
    )
    step_timeout: NonNegativeFloat | None = setting(
        None,
        "End the run if a step takes more seconds than this; 0 for no limit.",
        unset="1800 with several ranks, and no limit with one",
        may_change=True,
        section=Section.RANKS,
    )
    generation_batch_size: Count = setting(
        32,
        "Answers that are generated at once, for metrics and grpo.",
        tasks=FOR_PLM,
        may_change=True,
        section=Section.GENERATION,
    )


@dataclass(kw_only=True)
class ValidationConfig(Config):
    """Evaluations during a run, and the choice of its best checkpoint."""

    section = Section.EVALUATION

    eval_data: UnreadData | None = setting(None, "Held-out data, for validation.", may_change=True)
    eval_split: str | None = setting(
        None,
        "The split of eval_data, or of data, to hold out; per-source takes each source's own.",
        tasks=(CONVERSATION, CLASSIFICATION),
    )
    eval_every: NonNegativeInt = setting(
        500, "Steps between evaluations; 0 evaluates only at the end.", may_change=True
    )
    sample_answers: NonNegativeInt = setting(
        4, "Generated answers to show at each evaluation.", tasks=FOR_PLM, may_change=True
    )
    best_metric: str | None = setting(
        None, "The held-out metric that decides which checkpoint is the best.", unset="loss or, for grpo, reward"
    )
    greater_is_better: bool | None = setting(
        None, "Whether a higher best_metric is better.", unset="on, unless its name ends in loss"
    )
    early_stopping: Count | None = setting(
        None, "Stop after this many evaluations in a row with no new best.", may_change=True
    )
    deliver: Literal["last", "best"] | None = setting(
        None,
        "Which model output_dir holds at the end.",
        unset="best with early_stopping or best_metric, and otherwise last",
        may_change=True,
    )


@dataclass(kw_only=True)
class OutputConfig(Config):
    """Logs, checkpoints and the finished model."""

    section = Section.OUTPUT

    output_dir: Location | None = setting(None, "Where the model, checkpoints and logs go.")
    log_every: Count = setting(1, "Steps between printed lines; metrics.jsonl gets every step.", may_change=True)
    save_every: NonNegativeInt = setting(
        500, "Steps between checkpoints; with 0, one is saved only on Ctrl-C or SIGTERM.", may_change=True
    )
    save_dtype: SaveDtype = setting("fp32", "The final model's dtype. Checkpoints keep float32.", may_change=True)
    keep_checkpoints: Count = setting(
        2, "How many of the latest checkpoints to keep, beside the best.", may_change=True
    )
    report_to: Many[str] | None = setting(None, "accelerate's trackers, such as tensorboard or wandb.", may_change=True)
    push_to_hub: Repository = setting(
        None, "Upload the finished model to this Hub repository, as in owner/name.", may_change=True
    )
    hub_private: bool = setting(True, "Upload only to a private repository.", may_change=True)
    resume: bool = setting(
        False,
        "Resume from the latest checkpoint in output_dir. Settings that are left out are the run's own. "
        "More epochs or training_steps extend a finished run.",
        may_change=True,
    )
    overwrite: bool = setting(False, "Replace the run in output_dir.", may_change=True)


@dataclass(kw_only=True)
class OtherTasksConfig(Config):
    """Classification and masked sequences."""

    section = Section.OTHER_TASKS

    image_size: Count | None = setting(None, "The side of an image, in pixels.", unset="the model's", tasks=FOR_VISION)
    from_scratch: bool = setting(
        False, "Pre-train: use the model's architecture with random weights.", tasks=FOR_VISION
    )
    flip: bool = setting(False, "Flip half of the images horizontally.", tasks=FOR_VISION)
    min_crop_share: FractionAboveZero = setting(
        1.0, "Crop images at random to at least this fraction of their area.", tasks=FOR_VISION
    )
    mixup: NonNegativeFloat = setting(0.0, "Mixup's alpha; 0 turns it off.", tasks=FOR_VISION)
    label_smoothing: Fraction = setting(
        0.0, "The fraction of each label that is spread over all classes.", tasks=FOR_VISION
    )
    mask_share: FractionAboveZero = setting(0.15, "The fraction of tokens to mask and predict.", tasks=(MASKED_LM,))
