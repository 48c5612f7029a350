"""A processor's folder: the files of its family's stock processor, and ours for the settings that those lack."""

from dataclasses import dataclass
from pathlib import Path

from hf_plm.core.annotation import NO_TASK, TaskDefaults
from hf_plm.errors import UsageError, escape
from hf_plm.families.layout import OWN_FILE, ImageLayout, StockSettings
from hf_plm.families.plm.layout import PlmLayout, meta_settings
from hf_plm.families.smolvlm.layout import SmolVlm2Layout, SmolVlmLayout
from hf_plm.hub import HubOptions, MetaCheckpoint, find_file, find_meta_checkpoint, read_json
from hf_plm.run_folder import ADAPTER_CONFIG_FILE, require_finished
from hf_plm.storage import JsonDict, PathLike, read_record, write_record

LAYOUTS: dict[str, type[ImageLayout]] = {one.model_type: one for one in (PlmLayout, SmolVlmLayout, SmolVlm2Layout)}

FORMAT_VERSION = 2
"""In version 2, the stock file may hold other settings than ours, and there may be a default system text and task."""
_OWN_SETTINGS = ("tiling", "max_frames", "max_length", "conversation_format", "overflow")


def unsupported(subject: str, model_type: object) -> UsageError:
    """Another architecture may well run, and be wrong: Gemma 3's image tokens attend both ways, and ours do not."""
    supported = ", ".join(f"{layout.name} ({name})" for name, layout in LAYOUTS.items())
    return UsageError(
        f"{subject} is a {escape(str(model_type))} model, and only these are supported: {supported}. To give a "
        "language model a vision tower, use compose_model (--vision-model on the command line)."
    )


def require_supported(source: str, hub_options: HubOptions) -> None:
    """By its `config.json`, if it has one."""
    if (config := read_json(source, "config.json", hub_options)) and config.get("model_type") not in LAYOUTS:
        raise unsupported(source, config.get("model_type"))


def task_defaults_in(folder: str) -> TaskDefaults:
    own_file = find_file(folder, OWN_FILE)
    return TaskDefaults.from_record(read_record(own_file, FORMAT_VERSION).get("task", {})) if own_file else NO_TASK


def write_settings(
    layout: ImageLayout, settings: JsonDict, cuts: StockSettings, task: TaskDefaults, folder: Path
) -> list[str]:
    files = layout.save_stock(cuts, str(folder))
    own = {name: settings[name] for name in (*_OWN_SETTINGS, *layout.unsaved_settings)}
    if cuts == StockSettings.nearest(settings) and layout.tokenizer.default_system is None and task == NO_TASK:
        write_record(folder / OWN_FILE, 1, own)  # Whoever reads only version 1 reads this folder rightly.
    else:
        own |= {"max_tiles": settings["max_tiles"], "stock": cuts._asdict(), "task": task._asdict()}
        write_record(folder / OWN_FILE, FORMAT_VERSION, own)
    return [*files, str(folder / OWN_FILE)]


@dataclass(frozen=True)
class _TokenizerPath:
    """A path that is looked for only when it is opened: a caller who brings a tokenizer needs none to be there."""

    checkpoint: MetaCheckpoint

    def __fspath__(self) -> str:
        return self.checkpoint.find_tokenizer()


def read_settings(source: str, hub_options: HubOptions) -> tuple[JsonDict, PathLike]:
    """The settings, with any `StockSettings` of their own under `stock`, and where the tokenizer is."""
    for model_type, layout in LAYOUTS.items():
        if settings := layout.read_stock(source, hub_options):
            own_file = find_file(source, OWN_FILE, hub_options)
            settings |= {"model_type": model_type} | (read_record(own_file, FORMAT_VERSION) if own_file else {})
            return {name: value for name, value in settings.items() if value is not None}, source
    if checkpoint := find_meta_checkpoint(source, hub_options):
        return meta_settings(checkpoint), _TokenizerPath(checkpoint)
    require_finished(source)
    require_supported(source, hub_options)
    if base := (read_json(source, ADAPTER_CONFIG_FILE, hub_options) or {}).get("base_model_name_or_path"):
        require_supported(base, hub_options)
    raise UsageError(
        f"{source} holds no processor (processor_config.json) of a supported model. Give a model's whole folder, or "
        "build one from a language model and a vision tower with compose_model (--vision-model on the command line)."
    )
