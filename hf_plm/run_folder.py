"""What a run's folder holds. This module imports nothing slow, so that a folder in use is refused at once."""

import json
import re
from pathlib import Path
from typing import Any

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError

CONFIG, METRICS, REJECTS = "train_config.yaml", "metrics.jsonl", "rejects.jsonl"
RECORD, OPTIMIZER = "training_state.json", "optimizer.pt"
CARD, PLOT = "README.md", "loss.png"
ADAPTER, BASE = "adapter", "base"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_SETTINGS = ("config.json", "generation_config.json", "*processor*.json", "tokenizer_config.json")
_WOULD_BE_REPLACED = (*WEIGHTS, *_SETTINGS, "tokenizer.*", "chat_template.jinja", CARD, PLOT, ADAPTER, "checkpoint-*")


def checkpoints(output_dir: Path) -> dict[int, Path]:
    """The folders by step, oldest first."""
    matches = (
        re.fullmatch(r"checkpoint-(\d+)", path.parent.name) for path in output_dir.glob(f"checkpoint-*/{RECORD}")
    )
    return dict(sorted((int(match[1]), output_dir / match[0]) for match in matches if match))


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / METRICS
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # A kill may cut the last line short.


def latest_values(records: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for record in records for name, value in record.items()}


def require_free(folder: Path, config: TrainConfig) -> None:
    """Refuse a folder that holds anything that this run would replace unasked."""
    if folder.is_file():
        raise UsageError(f"output_dir {folder} is a file. Give a folder.")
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


def require_finished(model: str) -> None:
    """A run that has not ended holds its models in checkpoints, and none at the top."""
    folder = Path(model)
    if (folder / CONFIG).is_file() and not (folder / "config.json").exists():
        latest = "".join(f", or give {path} as the model" for path in list(checkpoints(folder).values())[-1:])
        raise UsageError(f"The run in {model} has not finished. Finish it with --resume{latest}.")
