"""Files of a model that is either a folder or a Hub repository."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

from hf_plm.errors import UsageError, suggestion
from hf_plm.storage import JsonDict, expand_user, read_json_file

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")

HubOptions: TypeAlias = Mapping[str, Any]
"""Keyword arguments for the Hub client, among `HUB_OPTIONS`."""

NO_OPTIONS: HubOptions = MappingProxyType({})

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "original/tokenizer.model")
_OPTIONAL_IN_TOKENIZER = (
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)


def hub_options_in(options: Mapping[str, Any]) -> HubOptions:
    return {name: options[name] for name in HUB_OPTIONS if name in options}


def without_hub_options(options: Mapping[str, Any]) -> JsonDict:
    return {name: value for name, value in options.items() if name not in HUB_OPTIONS}


def find_file(source: str, name: str, hub_options: HubOptions = NO_OPTIONS) -> Path | None:
    """The file, downloaded if need be; None if the model exists and has no such file.

    Only the Hub, or the cache's record of its answer, can say that. If neither does, it is an error.
    """
    from huggingface_hub import errors, hf_hub_download

    folder = Path(source)
    if folder.is_dir():
        path = folder / (hub_options.get("subfolder") or "") / name
        return path if path.is_file() else None
    if folder.is_file():
        raise UsageError(f"{source} is a file. Give the model's folder.")
    try:
        # The file may have been added since. If the Hub is away, its client would keep asking for 23 seconds.
        if _cache_says_absent(source, name, hub_options) and not _hub_answers(source, hub_options):
            return None
        return Path(hf_hub_download(source, name, **hub_options))
    except errors.GatedRepoError:
        raise UsageError(
            f"{source} is gated. Accept its licence at https://huggingface.co/{source}, then run `hf auth login`."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        _require_no_outage(source, name, error.__cause__)
        # A mirror's 404 may not say whether the file or the model is missing, so the client records nothing.
        is_404 = isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404
        if is_404 and _confirm_absent(source, name, hub_options):
            return None
        if isinstance(config := _cached(source, "config.json", hub_options), str):
            raise UsageError(
                f"{source} is only partly cached: the Hub neither gives {name} nor says that there is "
                f"none. Open it once with a connection or, if you know that it is whole, give {Path(config).parent}."
            ) from None
        advice = (
            "is not a folder, and the Hub cannot be reached or refuses it. Check the name; if the model is gated, "
            "accept its licence and run `hf auth login`; if there is no connection, copy it here and give its folder."
        )
    except errors.EntryNotFoundError:
        return None
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        _require_no_outage(source, name, error)
        advice = (
            "is neither a folder nor a Hub model that you can open. Check the name; for a gated or private model, "
            "run `hf auth login`."
        )
    if "/" in source and folder.parent.is_dir():
        hint = suggestion(source, (str(path) for path in folder.parent.iterdir() if path.is_dir()))
        raise UsageError(f"There is no folder {source}.{hint or ' Check the path.'}")
    raise UsageError(f"{source} {advice}")


def _is_outage(error: BaseException | None) -> TypeGuard["HfHubHTTPError"]:
    from huggingface_hub.errors import HfHubHTTPError

    return isinstance(error, HfHubHTTPError) and (error.response.status_code == 429 or error.response.is_server_error)


def _require_no_outage(source: str, name: str, error: BaseException | None) -> None:
    if _is_outage(error):
        raise UsageError(
            f"The Hub answered {error.response.status_code} for {name} of {source}, which is not cached. "
            "Try again later, or give a folder that holds the model."
        ) from None


def _hub_answers(source: str, hub_options: HubOptions) -> bool:
    """It is asked once, with no second attempt."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.utils import httpx

    if hub_options.get("local_files_only"):
        return False
    try:
        url = hf_hub_url(source, "config.json", revision=hub_options.get("revision"))
        get_hf_file_metadata(url, token=hub_options.get("token"))
    except errors.HfHubHTTPError as error:
        return not _is_outage(error)
    except (httpx.TransportError, errors.OfflineModeIsEnabled):
        return False
    return True


def _confirm_absent(source: str, name: str, hub_options: HubOptions) -> bool:
    """After a 404, whether the model exists. Its list of files is cached, to say the same without a connection."""
    from huggingface_hub import errors, snapshot_download

    if not _cache_says_absent(source, name, hub_options):
        options = {key: hub_options[key] for key in ("cache_dir", "revision", "token") if key in hub_options}
        with suppress(errors.HfHubHTTPError, errors.LocalEntryNotFoundError):
            snapshot_download(source, allow_patterns="config.json", **options)
    return _cache_says_absent(source, name, hub_options) or isinstance(_cached(source, "config.json", hub_options), str)


def _cache_says_absent(source: str, name: str, hub_options: HubOptions) -> bool:
    from huggingface_hub import _CACHED_NO_EXIST, errors, get_cached_repo_tree

    if (cached := _cached(source, name, hub_options)) is not None:
        return cached is _CACHED_NO_EXIST
    try:  # `hf download` leaves a list of the repository's files.
        files = get_cached_repo_tree(
            source, revision=hub_options.get("revision"), cache_dir=hub_options.get("cache_dir")
        )
    except errors.CachedRepoTreeNotFoundError:
        return False
    return _in_repository(name, hub_options) not in {file.path for file in files}


def _cached(source: str, name: str, hub_options: HubOptions) -> object:
    from huggingface_hub import try_to_load_from_cache

    path = _in_repository(name, hub_options)
    return try_to_load_from_cache(source, path, hub_options.get("cache_dir"), hub_options.get("revision"))


def _in_repository(name: str, hub_options: HubOptions) -> str:
    return str(PurePosixPath(hub_options.get("subfolder") or "", name))


def fetch_tokenizer_files(source: str, hub_options: HubOptions = NO_OPTIONS) -> HubOptions:
    """transformers takes a failure to fetch one of these for its absence. Returns the options to call it with."""
    if not Path(source).exists():
        for name in _OPTIONAL_IN_TOKENIZER:
            find_file(source, name, hub_options)
    return cache_only_in_outage(source, hub_options)


def cache_only_in_outage(source: str, hub_options: HubOptions) -> HubOptions:
    """The options for transformers, once the files are cached: it too would keep asking a Hub that is away."""
    if Path(source).exists() or _hub_answers(source, hub_options):
        return hub_options
    return {**hub_options, "local_files_only": True}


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
