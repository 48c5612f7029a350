"""A run's folder: claiming it, and what it holds at the end."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError
from hf_plm.models.adapters import has_adapter
from hf_plm.models.load import load_model
from hf_plm.training.card import CARD, PLOT, write_card
from hf_plm.training.checkpoint import RECORD, Progress, checkpoints, remove
from hf_plm.training.job import Job
from hf_plm.training.logs import CONFIG, METRICS, REJECTS, read_metrics
from hf_plm.training.weights import Weights, save_model

ADAPTER, BASE = "adapter", "base"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_SETTINGS = ("config.json", "generation_config.json", "*processor*.json", "tokenizer_config.json")
_WOULD_BE_REPLACED = (*_WEIGHTS, *_SETTINGS, "tokenizer.*", "chat_template.jinja", CARD, PLOT, ADAPTER, "checkpoint-*")


def _check_unused(folder: Path, config: TrainConfig) -> None:
    for source in filter(None, (config.model, config.vision_model)):
        if Path(source).exists() and Path(source).resolve().is_relative_to(folder.resolve()):
            raise UsageError(
                f"The model {source} is inside output_dir, where it could be replaced. Choose another output_dir."
            )
    has_run = (folder / CONFIG).exists() and bool(read_metrics(folder) or checkpoints(folder))
    if has_run and not (config.resume or config.overwrite):
        raise UsageError(
            f"{folder} already holds a run. Add --resume to go on with it or --overwrite to replace it, "
            "or choose another output_dir."
        )
    # A run that was stopped before its first step has left its config, and may have left these two.
    patterns = _WOULD_BE_REPLACED + (METRICS, BASE) * (not (folder / CONFIG).exists())
    present = [path.name for pattern in patterns for path in folder.glob(pattern)]
    if present and not has_run and not config.overwrite:
        raise UsageError(
            f"{folder} holds {present[0]}, which the run would replace. Choose another output_dir, or add --overwrite."
        )


@contextmanager
def claimed(folder: Path, config: TrainConfig) -> Iterator[None]:
    """Keep other runs out of the folder, and refuse one that holds anything that this run would replace unasked."""
    if folder.is_file():
        raise UsageError(f"output_dir {folder} is a file. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The loader workers of a killed run hold the lock for a few seconds more.
        lock = FileLock(folder / ".lock").acquire(timeout=15)
    except Timeout:
        raise UsageError(f"Another run is writing to {folder}. Stop it, or choose another output_dir.") from None
    with lock:
        _check_unused(folder, config)
        if not config.resume:
            (folder / REJECTS).unlink(missing_ok=True)
        yield


def begin(folder: Path, config: TrainConfig, resumed: bool) -> None:
    for leftover in folder.glob(".*.partial"):
        shutil.rmtree(leftover)
    if not resumed:
        (folder / RECORD).unlink(missing_ok=True)
        (folder / METRICS).unlink(missing_ok=True)
        for checkpoint in folder.glob("checkpoint-*/"):
            remove(checkpoint)
    settings = config.as_dict() | {"resume": False, "overwrite": False}
    (folder / CONFIG).write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")


def finish(
    folder: Path, config: TrainConfig, job: Job, weights: Weights, progress: Progress, metrics: dict[str, Any]
) -> None:
    """Write the model, the plot and the card. The record comes last: it marks the run as finished."""
    shutil.rmtree(folder / ADAPTER, ignore_errors=True)
    if has_adapter(job.model):
        save_model(job, weights, folder / ADAPTER)
        job = replace(job, model=load_model(folder / ADAPTER))
        weights = job.model.state_dict()
    for stale in [path for pattern in _WEIGHTS for path in folder.glob(pattern)]:
        stale.unlink()
    save_model(job, weights, folder)
    write_card(folder, config, progress.step, metrics)
    progress.write(folder)
