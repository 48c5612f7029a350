"""What a finished run shows of itself: a plot of its loss, and a model card."""

from pathlib import Path
from typing import Any

import yaml

from hf_plm.config import CLASSIFICATION, CONVERSATION, MASKED_LM, TrainConfig
from hf_plm.run_folder import CARD, CONFIG, PLOT, REJECTS, read_metrics
from hf_plm.terminal import counted
from hf_plm.version import __version__

_PIPELINES = {CONVERSATION: "image-text-to-text", CLASSIFICATION: "image-classification", MASKED_LM: "fill-mask"}


def write_card(folder: Path, config: TrainConfig, steps: int, metrics: dict[str, Any]) -> None:
    _plot(read_metrics(folder), folder / PLOT)
    (folder / CARD).write_text(_card(folder, config, steps, metrics), encoding="utf-8")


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


def _card(folder: Path, config: TrainConfig, steps: int, metrics: dict[str, Any]) -> str:
    bases = [name for name in (config.model, config.vision_model) if name and not Path(name).exists()]
    header = {
        "library_name": "transformers",
        "pipeline_tag": _PIPELINES[config.task],
        "tags": ["hf_plm"],
        **({"base_model": bases} if bases else {}),
    }
    names = {"loss": "Loss at the last step", "eval_loss": "Held-out loss", "eval_accuracy": "Held-out accuracy"}
    results = "".join(f"| {label} | {metrics[name]:.4f} |\n" for name, label in names.items() if name in metrics)
    rejects = f" Skipped rows are listed in `{REJECTS}`." if (folder / REJECTS).exists() else ""
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n# {folder.resolve().name}\n\n"
        f"Trained for {counted(steps, 'step')} with hf_plm {__version__}. `{CONFIG}` holds every setting.{rejects} "
        "The licences of the base models and the data apply.\n\n"
        f"| Measure | Value |\n|---|---|\n{results}\n![The loss at each step]({PLOT})\n"
    )
