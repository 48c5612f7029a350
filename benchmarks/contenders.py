"""Passes over some rows by each trainer, with a learning rate of 0 so that their losses compare."""

import tempfile
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from measuring import now, peak_gib
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

from hf_plm import PLMCollator, PLMProcessor, TrainConfig, prepare_dataset, train

ON_GPU = torch.cuda.is_available()
WORKERS = 8 if ON_GPU else 0  # On two cores, a worker would take its time from the step.
LORA_RANK = 16


class Workload(NamedTuple):
    model: Path
    data: Path
    rows_per_step: int
    has_lora: bool = True


class Outcome(NamedTuple):
    seconds: list[float]  # of each pass
    loss: float  # in the last pass
    peak_gib: float
    waiting_share: float | None = None


def ours(work: Workload, passes: int, settings: dict[str, Any]) -> Outcome:
    steps: list[dict[str, float]] = []

    def note(record: dict[str, float]) -> None:
        steps.append(record | {"peak": peak_gib()})  # Like the peers, it is not charged for saving.

    with tempfile.TemporaryDirectory() as folder:
        common = {"learning_rate": 0, "save_every": 0, "save_dtype": "bf16", "num_workers": WORKERS, "epochs": passes}
        config = TrainConfig(
            model=work.model,
            data=work.data,
            output_dir=folder,
            lora_rank=LORA_RANK * work.has_lora,
            **common | settings,
        )
        train(config, callbacks=[note])
    rows = [0, *accumulate(step["rows"] for step in steps)]
    by_pass: list[list[dict[str, float]]] = [[] for _ in range(passes)]
    for rows_before, step in zip(rows, steps, strict=False):
        by_pass[int(rows_before * passes // rows[-1])].append(step)
    later = steps[1:] or steps  # The first batch has no step to load behind.
    return Outcome(
        [sum(step["seconds"] for step in own) for own in by_pass],
        sum(step["loss"] * step["targets"] for step in by_pass[-1]) / sum(step["targets"] for step in by_pass[-1]),
        steps[-1]["peak"],
        sum(step["seconds_waiting"] for step in later) / sum(step["seconds"] for step in later),
    )


def stock_model(work: Workload) -> Any:
    """Frozen weights are in 16 bits on a GPU, as ours are."""
    dtype = torch.bfloat16 if ON_GPU and work.has_lora else torch.float32
    model = AutoModelForImageTextToText.from_pretrained(work.model, dtype=dtype)
    model.config.text_config.use_cache = False
    return model


def stock_lora() -> LoraConfig:
    """The weights that `lora_rank` trains."""
    return LoraConfig(
        r=LORA_RANK,
        lora_alpha=2 * LORA_RANK,
        target_modules=r".*language_model.*_proj",
        modules_to_save=["multi_modal_projector"],
    )


def stock_arguments(work: Workload, folder: str, passes: int, rows_at_once: int, checkpointing: bool) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "learning_rate": 0,
        "num_train_epochs": passes,
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": max(work.rows_per_step // rows_at_once, 1),
        "bf16": ON_GPU,
        "optim": "adamw_torch_fused",
        "activation_checkpointing": checkpointing,
        "dataloader_num_workers": WORKERS,
        "dataloader_pin_memory": ON_GPU,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }


def stock_trainer(work: Workload, passes: int, rows_at_once: int, checkpointing: bool) -> Outcome:
    """With our collator, because the stock processor cannot batch rows with different numbers of tiles."""
    model, processor = stock_model(work), PLMProcessor.from_pretrained(work.model)
    model = get_peft_model(model, stock_lora()) if work.has_lora else model
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(**stock_arguments(work, folder, passes, rows_at_once, checkpointing))
        return timed(Trainer(model, arguments, PLMCollator(processor), prepare_dataset(work.data, processor)))


def trl_sft(work: Workload, passes: int, rows_at_once: int, checkpointing: bool) -> Outcome:
    from trl import SFTConfig, SFTTrainer

    processor = PLMProcessor.from_pretrained(work.model)
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(
            **stock_arguments(work, folder, passes, rows_at_once, checkpointing),
            gradient_checkpointing=checkpointing,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            remove_unused_columns=False,
        )
        rows, stock_processor = prepare_dataset(work.data, processor), AutoProcessor.from_pretrained(work.model)
        return timed(
            SFTTrainer(
                stock_model(work),
                arguments,
                PLMCollator(processor),
                rows,
                processing_class=stock_processor,
                peft_config=stock_lora(),
            )
        )


def timed(trainer: Trainer) -> Outcome:
    """From the start of the first pass, loading included."""
    times, losses = [], []
    take_step = trainer.training_step

    def recorded_step(model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        loss = take_step(model, inputs, num_items_in_batch)  # its share of the step's mean
        count = 1 if num_items_in_batch is None else num_items_in_batch
        losses.append((loss * count, count / trainer.current_gradient_accumulation_steps))
        return loss

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(now())

        on_epoch_end = on_train_begin

    trainer.training_step = recorded_step
    trainer.add_callback(Clock)
    trainer.train()
    loss, count = (float(sum(values)) for values in zip(*losses, strict=True))
    return Outcome([end - start for start, end in pairwise(times)], loss / count, peak_gib())
