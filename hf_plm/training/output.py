"""A run's folder: claiming it, and what it holds at the end."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from hf_plm.config import CLASSIFICATION, CONVERSATION, TrainConfig
from hf_plm.errors import UsageError
from hf_plm.training.checkpoint import RECORD, Progress, checkpoints, remove
from hf_plm.training.job import Job
from hf_plm.training.logs import METRICS, REJECTS, read_metrics
from hf_plm.training.weights import Weights, has_adapter, save_weights
from hf_plm.version import __version__

CONFIG = "train_config.yaml"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_WOULD_BE_REPLACED = (
    *_WEIGHTS,
    *(
        "config.json",
        "*processor*.json",
        "generation_config.json",
        "tokenizer.*",
        "tokenizer_config.json",
        "chat_template.jinja",
    ),
    *("README.md", "loss.png", "adapter", "checkpoint-*"),
)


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
    present = [path.name for pattern in _WOULD_BE_REPLACED for path in folder.glob(pattern)]
    present += [METRICS] * ((folder / METRICS).exists() and not (folder / CONFIG).exists())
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
    model = job.model
    shutil.rmtree(folder / "adapter", ignore_errors=True)
    if has_adapter(model):
        save_weights(model, weights, folder / "adapter")
        job.processor.save_pretrained(folder / "adapter")
        model = job.merged(folder / "adapter")
        weights = model.state_dict()
    for stale in [path for pattern in _WEIGHTS for path in folder.glob(pattern)]:
        stale.unlink()
    save_weights(model, weights, folder)
    job.processor.save_pretrained(folder)
    _plot(read_metrics(folder), folder / "loss.png")
    (folder / "README.md").write_text(_model_card(folder, config, progress.step, metrics), encoding="utf-8")
    progress.write(folder)


def _plot(records: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss")
    for name, label, style in (("loss", "Training", "-"), ("eval_loss", "Held out", "o-")):
        if points := [(record["step"], record[name]) for record in records if name in record]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def _model_card(folder: Path, config: TrainConfig, steps: int, metrics: dict[str, Any]) -> str:
    pipeline = {CONVERSATION: "image-text-to-text", CLASSIFICATION: "image-classification"}.get(
        config.task, "fill-mask"
    )
    bases = [name for name in (config.model, config.vision_model) if name and not Path(name).exists()]
    header = {
        "library_name": "transformers",
        "pipeline_tag": pipeline,
        "tags": ["hf_plm"],
        **({"base_model": bases} if bases else {}),
    }
    names = {"loss": "Loss at the last step", "eval_loss": "Held-out loss", "eval_accuracy": "Held-out accuracy"}
    results = "".join(f"| {label} | {metrics[name]:.4f} |\n" for name, label in names.items() if name in metrics)
    rejects = f" Skipped rows are listed in `{REJECTS}`." if (folder / REJECTS).exists() else ""
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n# {folder.resolve().name}\n\n"
        f"Trained for {steps:,} steps with hf_plm {__version__}. `{CONFIG}` holds every setting.{rejects} "
        "The licences of the base models and the data apply.\n\n"
        f"| Measure | Value |\n|---|---|\n{results}\n![The loss at each step](loss.png)\n"
    )
