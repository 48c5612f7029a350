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
from hf_plm.run_folder import ADAPTER, CONFIG, METRICS, RECORD, REJECTS, WEIGHTS, require_free
from hf_plm.training.card import write_card
from hf_plm.training.checkpoint import Progress, remove
from hf_plm.training.task import Job
from hf_plm.training.weights import Weights, no_progress_bars, save_model


@contextmanager
def claimed(folder: Path, config: TrainConfig) -> Iterator[None]:
    """Keep other runs out of the folder. If it is new, and the run fails before writing to it, it is removed."""
    require_free(folder, config)
    is_new, lock = not folder.exists(), FileLock(folder / ".lock")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The loader workers of a killed run hold the lock for a few seconds more.
        lock.acquire(timeout=15)
    except Timeout:
        raise UsageError(f"Another run is writing to {folder}. Stop it, or choose another output_dir.") from None
    try:
        require_free(folder, config)  # Another run may have ended while this one waited.
        if not config.resume:
            (folder / REJECTS).unlink(missing_ok=True)
        yield
    finally:
        if is_new and all(path.name == ".lock" for path in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def begin(folder: Path, config: TrainConfig, resumed: bool) -> None:
    for leftover in folder.glob(".*.partial"):
        shutil.rmtree(leftover)
    if not resumed:
        (folder / RECORD).unlink(missing_ok=True)
        (folder / METRICS).unlink(missing_ok=True)
        _remove_model(folder)  # If this run were cut short, the old model would pass for its result.
        for checkpoint in folder.glob("checkpoint-*/"):
            remove(checkpoint)
    settings = config.as_dict() | {"resume": False, "overwrite": False}
    (folder / CONFIG).write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")


def finish(
    folder: Path, config: TrainConfig, job: Job, weights: Weights, progress: Progress, metrics: dict[str, Any]
) -> None:
    """Write the model, the plot and the card. The record comes last: it marks the run as finished."""
    _remove_model(folder)
    if has_adapter(job.model):
        save_model(job, weights, folder / ADAPTER)
        with no_progress_bars():
            plain = load_model(folder / ADAPTER)
        plain.generation_config = job.model.get_base_model().generation_config
        job, weights = replace(job, model=plain), plain.state_dict()
    save_model(job, weights, folder)
    write_card(folder, config, progress.step, metrics)
    progress.write(folder)


def _remove_model(folder: Path) -> None:
    shutil.rmtree(folder / ADAPTER, ignore_errors=True)
    for path in [path for pattern in ("config.json", *WEIGHTS) for path in folder.glob(pattern)]:
        path.unlink()
