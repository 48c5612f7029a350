"""A run's folder: its files, and who may write to it.

This module imports nothing slow, so that a folder in use is refused at once.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from hf_plm.config import TrainConfig
from hf_plm.errors import UsageError
from hf_plm.storage import JsonDict, read_json_lines, remove_folder, write_atomically

CONFIG_FILE = "train_config.yaml"
METRICS_FILE = "metrics.jsonl"
REJECTS_FILE = "rejects.jsonl"
LOADING_STAGES = TRAINING_STAGE, STOPPED_STAGE = "training", "stopped"  # of a row that was skipped, or ended the run
LEDGER_FILE = "training_rows.arrow"
STATE_FILE = "training_state.json"
OPTIMIZER_FILE = "optimizer.pt"
CARD_FILE = "README.md"
PLOT_FILE = "loss.png"
ADAPTER_FOLDER = "adapter"
BASE_FOLDER = "base"
LAST_STEP_FOLDER = "last_step"  # the checkpoint from which a finished run can be extended
_MODEL_FOLDERS = ("checkpoint-", ADAPTER_FOLDER, LAST_STEP_FOLDER)
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
MODEL_FILES = (
    *WEIGHT_FILES,
    *("config.json", "generation_config.json", "*processor*.json", "tokenizer_config.json"),
    *("tokenizer.*", "chat_template.jinja"),
)
_OUTPUT_FILES = (*MODEL_FILES, CARD_FILE, PLOT_FILE, ADAPTER_FOLDER, "checkpoint-*", LAST_STEP_FOLDER)


def list_checkpoints(output_dir: Path, with_record: bool = True) -> dict[int, Path]:
    """The checkpoint folders by step, oldest first. Unless `with_record`, also those that have lost theirs."""
    found = {}
    for folder in output_dir.glob("checkpoint-*/"):
        match = re.fullmatch(r"checkpoint-(\d+)", folder.name)
        if match and ((folder / STATE_FILE).exists() or not with_record):
            found[int(match[1])] = folder
    return dict(sorted(found.items()))


def checkpoint_folder(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def latest_checkpoint(output_dir: Path) -> Path | None:
    return next(reversed(list_checkpoints(output_dir).values()), None)


def read_metrics(folder: Path) -> list[JsonDict]:
    return list(read_json_lines(folder / METRICS_FILE))


def run_to_evaluate(given: JsonDict) -> JsonDict | None:
    """The config of the run that `evaluate`'s settings name, by its folder, a checkpoint or its adapter.

    None if they name both a model and data, and so need no run's.
    """
    name = given.get("run") or given.get("model")
    if not name or (given.get("model") and given.get("data") is not None):
        return None
    folder = Path(name).expanduser()
    for run in (folder, folder.parent):
        if (run / CONFIG_FILE).is_file() and (run == folder or folder.name.startswith(_MODEL_FOLDERS)):
            return yaml.safe_load((run / CONFIG_FILE).read_bytes()) | {"output_dir": str(run)}
    if given.get("run"):
        raise UsageError(f"run is {name}, which holds no run. Give a run's output_dir.")
    return None


def latest_values(records: list[JsonDict]) -> JsonDict:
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
    has_run = (folder / CONFIG_FILE).exists() and bool(read_metrics(folder) or list_checkpoints(folder))
    if has_run and not (config.resume or config.overwrite):
        raise UsageError(
            f"{folder} already holds a run. Add --resume to go on with it or --overwrite to replace it, "
            "or choose another output_dir."
        )
    patterns = list(_OUTPUT_FILES)
    if not (folder / CONFIG_FILE).exists():  # Beside a config, these are left by a run that stopped before step 0.
        patterns += [METRICS_FILE, BASE_FOLDER]
    present = [path.name for pattern in patterns for path in folder.glob(pattern)]
    if present and not has_run and not config.overwrite:
        raise UsageError(
            f"{folder} holds {present[0]}, which the run would replace. Choose another output_dir, or add --overwrite."
        )


def require_finished(model: str) -> None:
    """A run that has not ended holds its models in checkpoints, and none at the top."""
    folder = Path(model)
    if (folder / CONFIG_FILE).is_file() and not (folder / "config.json").exists():
        checkpoint = latest_checkpoint(folder)
        alternative = f", or give {checkpoint} as the model" if checkpoint else ""
        raise UsageError(f"The run in {model} has not finished. Finish it with --resume{alternative}.")


@contextmanager
def lock_output_dir(folder: Path, config: TrainConfig) -> Iterator[None]:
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
            (folder / REJECTS_FILE).unlink(missing_ok=True)
        yield
    finally:
        if is_new and all(path.name == ".lock" for path in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def start_run(folder: Path, config: TrainConfig, resumed: bool) -> None:
    """Clear away what an earlier run left, and save the config."""
    for leftover in folder.glob(".*.partial"):
        shutil.rmtree(leftover)
    (folder / STATE_FILE).unlink(missing_ok=True)
    if (folder / LAST_STEP_FOLDER).exists():
        remove_folder(folder / LAST_STEP_FOLDER)
    remove_model(folder)  # If this run were cut short, the old model would pass for its result.
    if not resumed:
        (folder / METRICS_FILE).unlink(missing_ok=True)
        for checkpoint in folder.glob("checkpoint-*/"):
            remove_folder(checkpoint)
    settings = config.as_dict() | {"resume": False, "overwrite": False}
    write_atomically(folder / CONFIG_FILE, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def remove_model(folder: Path) -> None:
    shutil.rmtree(folder / ADAPTER_FOLDER, ignore_errors=True)
    for path in [path for pattern in ("config.json", *WEIGHT_FILES) for path in folder.glob(pattern)]:
        path.unlink()
