"""Files of a model that is either a folder or a Hub repository."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from hf_plm.errors import UsageError, suggestion
from hf_plm.storage import JsonDict, expand_user, read_json_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")

HubOptions: TypeAlias = Mapping[str, Any]
"""Keyword arguments for the Hub client, among `HUB_OPTIONS`."""

NO_OPTIONS: HubOptions = MappingProxyType({})

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "original/tokenizer.model")


def find_file(source: str, name: str, hub_options: HubOptions = NO_OPTIONS) -> Path | None:
    """The file, downloaded if need be; None if the model exists and has no such file."""
    from huggingface_hub import errors, hf_hub_download

    folder = Path(source)
    if folder.is_dir():
        path = folder / (hub_options.get("subfolder") or "") / name
        return path if path.is_file() else None
    if folder.is_file():
        raise UsageError(f"{source} is a file. Give the model's folder.")
    try:
        return Path(hf_hub_download(source, name, **hub_options))
    except errors.GatedRepoError:
        raise UsageError(
            f"{source} is gated. Accept its licence at https://huggingface.co/{source}, then run `hf auth login`."
        ) from None
    except errors.LocalEntryNotFoundError:
        if _is_cached(source, hub_options):
            return None
        advice = (
            "is not a folder, and the Hub cannot be reached or refuses it. Check the name; if the model is gated, "
            "accept its licence and run `hf auth login`; if there is no connection, copy it here and give its folder."
        )
    except errors.EntryNotFoundError:
        return None
    except (errors.HFValidationError, errors.HfHubHTTPError):
        advice = (
            "is neither a folder nor a Hub model that you can open. Check the name; for a gated or private model, "
            "run `hf auth login`."
        )
    if "/" in source and folder.parent.is_dir():
        hint = suggestion(source, (str(path) for path in folder.parent.iterdir() if path.is_dir()))
        raise UsageError(f"There is no folder {source}.{hint or ' Check the path.'}")
    raise UsageError(f"{source} {advice}")


def _is_cached(source: str, hub_options: HubOptions) -> bool:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(source, "config.json", hub_options.get("cache_dir"), hub_options.get("revision"))
    return isinstance(path, str)


def read_json(source: str, name: str, hub_options: HubOptions = NO_OPTIONS) -> JsonDict | None:
    path = find_file(source, name, hub_options)
    return None if path is None else read_json_file(path)


def model_type_of(source: str) -> str | None:
    return (read_json(source, "config.json") or {}).get("model_type")


class MetaCheckpoint(NamedTuple):
    """Meta's layout: `params.json` and `consolidated.pth` side by side, and a tokenizer there or elsewhere."""

    source: str
    folder: str  # within the source; empty, or with a closing slash
    params: JsonDict
    hub_options: HubOptions

    def find(self, name: str) -> Path | None:
        return find_file(self.source, self.folder + name, self.hub_options)

    def find_tokenizer(self) -> str:
        """A tokenizer's file, or the source if it holds one. Meta's trainer saves none, and only records its path."""
        if path := self.find("tokenizer.model"):
            return str(path)
        if any(find_file(self.source, name, self.hub_options) for name in _TOKENIZER_FILES):
            return self.source
        recorded = (self.params.get("data") or {}).get("tokenizer_path")
        if isinstance(recorded, str) and (path := self._find_recorded(recorded)):
            return str(path)
        problem = f"names {recorded!r}, which was not found" if recorded else "is not set"
        if Path(self.source).is_dir():
            folder = Path(self.source, self.hub_options.get("subfolder") or "", self.folder)
            remedy = f"Copy the tokenizer it was trained with to {folder / 'tokenizer.model'}, or correct that key."
        else:
            remedy = "Download it to a folder, and put the tokenizer.model it was trained with beside params.json."
        raise UsageError(
            f"{self.source} has no tokenizer.model, and data.tokenizer_path in its params.json {problem}. {remedy}"
        )

    def _find_recorded(self, name: str) -> Path | None:
        is_local = Path(self.source).is_dir()
        # A repository on the Hub may not name files of this machine.
        if is_local or not (Path(name).is_absolute() or ".." in Path(name).parts):
            for folder in dict.fromkeys((self.folder, "")):
                if path := find_file(self.source, Path(folder, name).as_posix(), self.hub_options):
                    return path
        path = Path(expand_user(name))
        return path if is_local and path.is_file() else None


def find_meta_checkpoint(source: str, hub_options: HubOptions = NO_OPTIONS) -> MetaCheckpoint | None:
    for folder in ("", "original/", "consolidated/"):
        if params := read_json(source, f"{folder}params.json", hub_options):
            if not isinstance(params.get("model"), dict) or not params["model"].get("vision_model"):
                raise UsageError(
                    f"The params.json in {source} has no model.vision_model section, so it is not a PLM's."
                )
            return MetaCheckpoint(source, folder, params, hub_options)
    return None
