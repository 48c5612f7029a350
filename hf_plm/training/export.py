"""What a finished run leaves in its folder: the model, a plot and a model card; and uploading them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from accelerate import Accelerator
from huggingface_hub import create_repo, upload_folder

from hf_plm.batching.loader import B
from hf_plm.config import TrainConfig
from hf_plm.config.base import required
from hf_plm.errors import UsageError, escape
from hf_plm.models.adapters import gather_adapter, has_adapter, save_adapter, without_wrapper
from hf_plm.models.precision import DTYPES
from hf_plm.models.save import save_model
from hf_plm.run_folder import (
    ADAPTER_FOLDER,
    CARD_FILE,
    CONFIG_FILE,
    MODEL_FILES,
    PLOT_FILE,
    WEIGHT_FILES,
    read_metrics,
    remove_model,
)
from hf_plm.storage import JsonDict
from hf_plm.training.card import model_card, plot_metrics
from hf_plm.training.checkpoint import writing
from hf_plm.training.model_setup import ModelSetup
from hf_plm.training.state import TrainingState
from hf_plm.training.task import Task
from hf_plm.version import __version__

_UPLOADED = (*MODEL_FILES, f"{ADAPTER_FOLDER}/*", CARD_FILE, PLOT_FILE, CONFIG_FILE)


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
                plot_metrics(read_metrics(folder), folder / PLOT_FILE)
                card = model_card(folder, config, task, state.step, metrics)
                (folder / CARD_FILE).write_text(card, encoding="utf-8")
                replace(state, checksums={}).write(folder)  # This comes last, because it marks the run as finished.
    except UsageError:
        if is_main:  # Half a model must not pass for a whole one.
            remove_model(folder)
        raise


def create_repository(config: TrainConfig) -> None:
    """Before step 0, so that a missing token is not found after the training."""
    with _explaining_the_hub(config, "Run `hf auth login` with a token that may write, and check the name."):
        create_repo(required(config.push_to_hub, "push_to_hub"), private=config.hub_private, exist_ok=True)


def upload_run(config: TrainConfig, folder: Path) -> None:
    """Checkpoints, logs and rejects stay here: they are large, or hold rows of the data."""
    with _explaining_the_hub(config, f"The model is whole in {folder}; run again with --resume to upload it."):
        repository = create_repo(required(config.push_to_hub, "push_to_hub"), private=config.hub_private, exist_ok=True)
        files = [path.relative_to(folder).as_posix() for pattern in _UPLOADED for path in folder.glob(pattern)]
        upload_folder(
            repo_id=repository.repo_id,
            folder_path=folder,
            allow_patterns=files,
            delete_patterns=[*WEIGHT_FILES, f"{ADAPTER_FOLDER}/*"],  # Those of an earlier model would be loaded.
            commit_message=f"Trained with hf_plm {__version__}",
        )
    print(escape(f"Uploaded the model to {repository}."), flush=True)


@contextmanager
def _explaining_the_hub(config: TrainConfig, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client raises those of its HTTP library, which differs by version.
        problem = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UsageError(
            f"push_to_hub is {config.push_to_hub}, which cannot be written ({problem}). {remedy}"
        ) from None
