"""Finding where a run goes on from: its finished model, or else its last whole checkpoint."""

import json
import logging
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from hf_plm.errors import UsageError
from hf_plm.models import sharded
from hf_plm.run_folder import (
    ADAPTER_FOLDER,
    LAST_STEP_FOLDER,
    MODEL_FILES,
    OPTIMIZER_FILE,
    STATE_FILE,
    WEIGHT_FILES,
    checkpoint_folder,
    list_checkpoints,
)
from hf_plm.storage import JsonDict, atomic_folder, file_checksum
from hf_plm.training.state import FORMAT_VERSION, TrainingState, is_intact

logger = logging.getLogger(__name__)


def resume_point(output_dir: Path) -> Path | None:
    """`output_dir` itself if the run has finished, and None if it has no checkpoint.

    Damaged checkpoints that come after the chosen one are renamed, so that the run can write those steps again.
    """
    if (output_dir / STATE_FILE).exists():
        if not (damage := _damage_in_record(output_dir) or _cut_weights(output_dir)):
            return output_dir
        logger.warning("In %s, %s, so the run is taken as not finished.", output_dir, damage)
    damaged: dict[Path, str] = {}
    for folder in reversed(list_checkpoints(output_dir, with_record=False).values()):
        if damage := damage_in(folder):
            damaged[folder] = damage
            continue
        for later, damage in damaged.items():
            aside = later.with_name(f"damaged-{later.name}")
            logger.warning(
                "%s is damaged: %s. It is kept as %s, and the run goes back to %s.",
                later,
                damage,
                aside.name,
                folder.name,
            )
            shutil.rmtree(aside, ignore_errors=True)
            later.rename(aside)
        return folder
    if damaged:
        problems = "; ".join(f"in {folder.name}, {damage}" for folder, damage in damaged.items())
        raise UsageError(
            f"Every checkpoint in {output_dir} is damaged: {problems}. Restore one, or start again with --overwrite."
        )
    return None


def last_step_of(output_dir: Path, state: TrainingState) -> Path:
    """The checkpoint from which a finished run is extended. If it has none, one is made of its final weights."""
    folder = output_dir / LAST_STEP_FOLDER
    for found in (folder, checkpoint_folder(output_dir, state.step)):
        if found.exists():
            if not (damage := damage_in(found)):
                return found
            raise UsageError(f"{found} is damaged: {damage}. Restore it, or delete it to go on from the final weights.")
    logger.warning(
        "%s has no checkpoint of its last step, so it goes on from its model, with a new optimizer.", output_dir
    )
    source = output_dir / ADAPTER_FOLDER if (output_dir / ADAPTER_FOLDER).exists() else output_dir
    with atomic_folder(folder) as partial:
        for path in (path for pattern in (*MODEL_FILES, "*adapter*.*") for path in source.glob(pattern)):
            shutil.copy(path, partial)
        torch.save({"optimizer": {}, "scaler": None}, partial / OPTIMIZER_FILE)
        replace(state, checksums={path.name: file_checksum(path) for path in partial.iterdir()}).write(partial)
    return folder


def reopen(last_step: Path, settings: JsonDict) -> Path:
    """Make it an ordinary checkpoint, of a run of the length in these settings."""
    state = TrainingState.read(last_step)
    state.take_length(settings)
    state.evaluations_since_best = 0
    state.write(last_step, sharded.FORMAT_VERSION if sharded.is_sharded_checkpoint(last_step) else FORMAT_VERSION)
    return last_step.rename(checkpoint_folder(last_step.parent, state.step))


def damage_in(checkpoint: Path) -> str | None:
    return _damage_in_record(checkpoint) or _damage_in_files(checkpoint)


def _damage_in_record(folder: Path) -> str | None:
    try:
        json.loads((folder / STATE_FILE).read_bytes())
    except FileNotFoundError:
        return f"{STATE_FILE} is missing"
    except ValueError:
        return f"{STATE_FILE} is cut short or is not JSON"
    return None if is_intact(folder) else f"{STATE_FILE} does not match its checksum"


def _damage_in_files(folder: Path) -> str | None:
    checksums = TrainingState.read(folder).checksums
    for name, checksum in checksums.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if file_checksum(folder / name) != checksum:
            return f"{name} does not match its checksum"
    return None if checksums else _damage_without_checksums(folder)


def _damage_without_checksums(folder: Path) -> str | None:
    """Release 1 stored none, but torch's archive has its own."""
    try:
        with zipfile.ZipFile(folder / OPTIMIZER_FILE) as archive:
            if archive.testzip():
                return f"{OPTIMIZER_FILE} does not match its checksum"
    except (OSError, zipfile.BadZipFile) as error:
        return f"{OPTIMIZER_FILE} cannot be read ({error})"
    return _cut_weights(folder) if any(folder.glob("*.safetensors")) else "the weights are missing"


def _cut_weights(folder: Path) -> str | None:
    """A safetensors file's header gives its length."""
    patterns = [pattern for pattern in (*WEIGHT_FILES, "adapter_model.safetensors") if pattern.endswith(".safetensors")]
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        try:
            safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            return f"{path.name} cannot be read ({error})"
    return None
