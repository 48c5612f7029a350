"""What a finished run leaves in its folder: the model, a plot of its loss, and a model card."""

import html
import re
from dataclasses import replace
from pathlib import Path

import yaml
from accelerate import Accelerator

from hf_plm.batching.loader import B
from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError, escape, plural
from hf_plm.models.adapters import gather_adapter, has_adapter, save_adapter, without_wrapper
from hf_plm.models.precision import DTYPES
from hf_plm.models.save import save_model
from hf_plm.run_folder import (
    ADAPTER_FOLDER,
    CARD_FILE,
    CONFIG_FILE,
    PLOT_FILE,
    REJECTS_FILE,
    read_metrics,
    remove_model,
)
from hf_plm.storage import JsonDict
from hf_plm.training.checkpoint import writing
from hf_plm.training.model_setup import ModelSetup
from hf_plm.training.state import TrainingState
from hf_plm.training.task import Task
from hf_plm.version import __version__


def export_run(
    accelerator: Accelerator,
    config: TrainConfig,
    task: Task[B],
    setup: ModelSetup,
    state: TrainingState,
    metrics: JsonDict,
    folder: Path,
) -> None:
    """All ranks must call this."""
    is_main = accelerator.is_main_process
    adapter = gather_adapter(task.model) if has_adapter(task.model) else None
    try:
        with writing(folder):
            if is_main:
                remove_model(folder)
                task.processor.save_pretrained(folder)
            if is_main and adapter:
                task.processor.save_pretrained(folder / ADAPTER_FOLDER)
                save_adapter(task.model, adapter, task.base_fingerprint, folder / ADAPTER_FOLDER)
        with writing(folder):
            model, dtype = without_wrapper(task.model), DTYPES[config.save_dtype]
            if is_main or setup.is_sharded:
                save_model(model, folder if is_main else None, dtype, setup.full_weights())
            if is_main:
                _plot(read_metrics(folder), folder / PLOT_FILE)
                card = _model_card(folder, config, task.pipeline_tag, state.step, metrics)
                (folder / CARD_FILE).write_text(card, encoding="utf-8")
                replace(state, checksums={}).write(folder)  # This comes last, because it marks the run as finished.
    except UsageError:
        if is_main:  # Half a model must not pass for a whole one.
            remove_model(folder)
        raise


def _plot(records: list[JsonDict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), dpi=120)
    axes = figure.add_axes((0.12, 0.14, 0.85, 0.8), xlabel="Step", ylabel="Loss")
    for name, label, style in (("loss", "Training", "-"), ("eval_loss", "Held out", "o-")):
        if points := [(record["step"], record[name]) for record in records if name in record]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def _model_card(folder: Path, config: TrainConfig, pipeline_tag: str, steps: int, metrics: JsonDict) -> str:
    header = {"library_name": "transformers", "pipeline_tag": pipeline_tag, "tags": ["hf_plm"]}
    if bases := [name for name in (config.model, config.vision_model) if name and not Path(name).exists()]:
        header["base_model"] = bases
    labels = {"loss": "Loss at the last step"}
    labels |= {name: f"Held-out {name.removeprefix('eval_')}" for name in metrics if name.startswith("eval_")}
    results = "".join(f"| {label} | {metrics[name]:.4f} |\n" for name, label in labels.items() if name in metrics)
    rejects = f" Skipped rows are listed in `{REJECTS_FILE}`." if (folder / REJECTS_FILE).exists() else ""
    return (
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n# {_as_markdown(folder.resolve().name)}\n\n"
        f"Trained for {plural(steps, 'step')} with hf_plm {__version__}. `{CONFIG_FILE}` holds every setting.{rejects} "
        "The licences of the base models and the data apply.\n\n"
        f"| Measure | Value |\n|---|---|\n{results}\n![The loss at each step]({PLOT_FILE})\n"
    )


def _as_markdown(text: str) -> str:
    """Text that shows as it is written, on one line."""
    line = escape(text).replace("\n", "\\n")
    return html.escape(re.sub(r"[\\`*_\[\]#|~!$]", r"\\\g<0>", line), quote=False)
