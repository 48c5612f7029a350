"""The names of the files in a run's folder, and reading them. `RunDirectory` writes them."""

import re
from pathlib import Path

from hf_plm.errors import UsageError
from hf_plm.storage import JsonDict, read_json_lines

CONFIG_FILE = "train_config.yaml"
METRICS_FILE = "metrics.jsonl"
REJECTS_FILE = "rejects.jsonl"
LOADING_STAGES = TRAINING_STAGE, STOPPED_STAGE = "training", "stopped"  # of a row that was skipped, or ended the run
LEDGER_FILE = "training_rows.arrow"
STATE_FILE = "training_state.json"
SHARDED_VERSION = 2  # of that file in a sharded checkpoint; in any other, it is 1
OPTIMIZER_FILE = "optimizer.pt"
CARD_FILE = "README.md"
PLOT_FILE = "loss.png"
ADAPTER_FOLDER = "adapter"
ADAPTER_CONFIG_FILE, ADAPTER_RECORD_FILE = "adapter_config.json", "plm_adapter.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG_FILE, ADAPTER_RECORD_FILE, ADAPTER_WEIGHTS_FILE)
BASE_FOLDERS = BASE_FOLDER, DEQUANTIZED_FOLDER = "base", "dequantized_base"
LAST_STEP_FOLDER = "last_step"  # the checkpoint from which a finished run can be extended
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
MODEL_FILES = (
    *WEIGHT_FILES,
    *("config.json", "generation_config.json", "processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "plm_processor.json", "chat_template.jinja"),
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
)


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
    """Without any notes that a user has added."""
    return [record for record in read_json_lines(folder / METRICS_FILE) if "step" in record]


def holds_rejects(path: Path) -> bool:
    """Whether each line is one of our records of a skipped row, or the start of one."""
    with path.open("rb") as lines:
        return all(
            b'{"origin": '.startswith(line[:11]) and (b'"stage": ' in line or not line.rstrip().endswith(b"}"))
            for line in lines
        )


def run_holding(model: Path) -> Path | None:
    """The run whose folder this is, or whose checkpoint, adapter or base."""
    is_inside = model.name.startswith(("checkpoint-", ADAPTER_FOLDER, LAST_STEP_FOLDER, *BASE_FOLDERS))
    runs = (model, model.parent) if is_inside else (model,)
    return next((run for run in runs if (run / CONFIG_FILE).is_file()), None)


def latest_values(records: list[JsonDict]) -> JsonDict:
    return {name: value for record in records for name, value in record.items()}


def require_finished(model: str) -> None:
    """A run that has not ended holds its models in checkpoints, and none at the top."""
    folder = Path(model)
    if (folder / CONFIG_FILE).is_file() and not (folder / "config.json").exists():
        checkpoint = latest_checkpoint(folder)
        alternative = f", or give {checkpoint} as the model" if checkpoint else ""
        raise UsageError(f"The run in {model} has not finished. Finish it with --resume{alternative}.")
