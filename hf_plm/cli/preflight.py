"""Slips that can be found in a moment, before the seconds that importing torch and transformers takes.

Callers from Python meet the same checks where the data, model or folder is opened.
"""

from pathlib import Path

from hf_plm.config import (
    ConvertConfig,
    DataConfig,
    GenerateConfig,
    ModelConfig,
    PrepareConfig,
    TrainConfig,
)
from hf_plm.errors import UsageError
from hf_plm.folders import require_unused
from hf_plm.hub import find_file
from hf_plm.reading.mixes import ingredients
from hf_plm.runs import require_finished, require_free
from hf_plm.settings import Settings


def preflight(settings: Settings) -> None:
    match settings:
        case TrainConfig(is_trial=False):
            settings.required("model")
            require_free(Path(settings.required("output_dir")).expanduser(), settings)
        case PrepareConfig():
            require_unused(Path(settings.required("output_dir")).expanduser())
        case ConvertConfig():
            require_unused(Path(settings.required("target")).expanduser())
        case GenerateConfig():
            _check_question(settings)
    # With --json, a wrong path belongs in the report.
    if isinstance(settings, DataConfig) and not (
        getattr(settings, "is_trial", False) or getattr(settings, "json", False)
    ):
        for data in filter(None, (settings.required("data"), getattr(settings, "eval_data", None))):
            ingredients(data, settings.datasets_yaml)
    if isinstance(settings, ModelConfig | ConvertConfig):
        for model in filter(None, (getattr(settings, name, None) for name in ("model", "vision_model", "source"))):
            find_file(model, "config.json")
            require_finished(model)


def _check_question(settings: GenerateConfig) -> None:
    if settings.prompt is None and settings.image and len(settings.image) > 1:
        raise UsageError("prompt is not set: --image takes all the words after it. Put --prompt before the question.")
    settings.required("prompt")
    for path in filter(None, (*(settings.image or ()), settings.video)):
        if not Path(path).expanduser().is_file():
            raise UsageError(f"There is no file {path}. Check the path.")
