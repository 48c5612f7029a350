"""One epoch by each trainer, on the same model and rows, with a learning rate of 0 so that their losses compare."""

import contextlib
import io
import json
import math
import multiprocessing
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
import transformers
from material import llama3_tokenizer
from measuring import peak_gib
from transformers import AutoProcessor, Trainer, TrainingArguments

from hf_plm import PLMCollator, PLMTrainer, TrainConfig, prepare_dataset, train
from hf_plm.testing import tiny_model

SIZES: dict[str, dict[str, Any]] = {
    "small": {
        "tile_size": 224,
        "text": {"dim": 256, "n_layers": 4, "n_heads": 8, "n_kv_heads": 2, "ffn_dim_multiplier": 1.5},
        "vision": {"width": 128, "layers": 4, "heads": 2},
    },
    "1b": {
        "tile_size": 448,
        "text": {
            "dim": 2048,
            "n_layers": 16,
            "n_heads": 32,
            "n_kv_heads": 8,
            "ffn_dim_multiplier": 1.5,
            "multiple_of": 256,
        },
        "vision": {"width": 1024, "layers": 23, "heads": 16},
    },
}


@dataclass
class Workload:
    data: Path
    size: str
    tile_size: int
    batch_size: int
    workers: int
    checkpointing: bool


class Outcome(NamedTuple):
    seconds: float
    summed_loss: float
    peak_gib: float
    waiting_share: float | None = None


def run(name: str, work: Workload) -> Outcome:
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they do in any script.
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, processor = tiny_model(
        llama3_tokenizer(),
        max_tiles=16,
        tiling="fit",
        max_length=11520,
        **SIZES[work.size] | {"tile_size": work.tile_size},
    )
    examples = prepare_dataset(work.data, processor)
    # As many optimizer steps as the peers take, give or take the last.
    steps = math.ceil(len(examples) / work.batch_size)
    budget = max(math.ceil(1.05 * sum(examples["length"]) / steps), *examples["length"])
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if name.startswith("train"):
            return _our_loop(model, processor, examples, work, budget, "share_prefix" in name, Path(folder))
        return _timed(_trainer(name, model, processor, examples, work, budget, folder))


def _our_loop(
    model: Any, processor: Any, examples: Any, work: Workload, budget: int, share_prefix: bool, folder: Path
) -> Outcome:
    config = TrainConfig(
        data=examples,
        output_dir=str(folder),
        learning_rate=0,
        max_tokens=budget,
        share_prefix=share_prefix,
        save_every=0,
        num_workers=work.workers,
        activation_checkpointing=work.checkpointing,
    )
    train(config, model=model, processor=processor)
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    later = steps[1:] or steps  # The first batch has no step to load behind.
    waiting = sum(step["seconds_waiting"] for step in later) / sum(step["seconds"] for step in later)
    return Outcome(
        sum(step["seconds"] for step in steps),
        sum(step["loss"] * step["targets"] for step in steps),
        peak_gib(),
        waiting,
    )


def _trainer(name: str, model: Any, processor: Any, examples: Any, work: Workload, budget: int, folder: str) -> Trainer:
    on_gpu = torch.cuda.is_available()
    arguments: dict[str, Any] = {
        "output_dir": folder,
        "learning_rate": 0,
        "num_train_epochs": 1,
        "per_device_train_batch_size": work.batch_size,
        "bf16": on_gpu,
        "optim": "adamw_torch_fused",
        "activation_checkpointing": work.checkpointing,
        "dataloader_num_workers": work.workers,
        "dataloader_pin_memory": on_gpu,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    model.config.text_config.use_cache = False
    if work.checkpointing:
        model.model.vision_tower.timm_model.set_grad_checkpointing(True)
    if "sorted" in name:  # The best that grouping by length can do; on so few rows, the stock sampler hardly groups.
        examples, arguments["train_sampling_strategy"] = examples.sort("length"), "sequential"
    if name == "PLMTrainer":
        return PLMTrainer(
            model=model,
            args=TrainingArguments(**arguments),
            processing_class=processor,
            train_dataset=examples,
            max_tokens=budget,
        )
    if name.startswith("Trainer"):
        return Trainer(model, TrainingArguments(**arguments), PLMCollator(processor), examples)

    from trl import SFTConfig, SFTTrainer

    # TRL's own collator calls the stock processor, which cannot batch rows with different tile counts.
    processor.save_pretrained(folder)
    config = SFTConfig(
        **arguments,
        gradient_checkpointing=work.checkpointing,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
    )
    return SFTTrainer(
        model, config, PLMCollator(processor), examples, processing_class=AutoProcessor.from_pretrained(folder)
    )


def _timed(trainer: Trainer) -> Outcome:
    """From the start of the epoch, loading included, to the end of its last step."""
    times, losses = [], []
    take_step = trainer.training_step

    def recorded_step(model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        loss = take_step(model, inputs, num_items_in_batch)
        losses.append(loss * num_items_in_batch)
        return loss

    class Clock(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

        on_step_end = on_epoch_begin

    trainer.training_step = recorded_step
    trainer.add_callback(Clock)
    trainer.train()
    return Outcome(times[-1] - times[0], float(sum(losses)), peak_gib())
