"""All that is known of what earlier releases stored. No other module knows a release's number.

Each stored record has its own `format_version`, beside the code that writes it. This module is for what those do not
tell: the keys that were missing, and the ways in which a run must go on as it began.
"""

import re
import zipfile
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path

import yaml

from hf_plm.config.base import zero_if_off
from hf_plm.config.train import TrainConfig
from hf_plm.errors import DataError, UsageError, quoted
from hf_plm.hub import NO_OPTIONS, HubOptions, find_file, read_json
from hf_plm.rows.fields import is_empty, normalize_key
from hf_plm.run_folder import ADAPTER_FOLDER, ADAPTER_RECORD_FILE, CONFIG_FILE, OPTIMIZER_FILE, STATE_FILE
from hf_plm.storage import JsonDict

RELEASE = 3
"""Runs record it, as the one in which they began."""

ROUNDING_KEY = "quantized_from"
"""Every adapter's record has this key from release 3 on."""

_MISSING_FROM_STATE: JsonDict = {
    # before release 2
    "began_in_release": 1,
    "checksums": {},
    "best_score": None,
    "evaluations_since_best": 0,
    # before release 3
    "has_ended": False,
    "delivered_step": None,
}
_MISREAD = (
    "If the data has not changed, release {} misread its rows, and the run cannot go on with those. Its weights still "
    "open: give the checkpoint as the model of a new run."
)
# Signs that release 1 read a row otherwise.
_KEY_IT_IGNORED = re.compile(
    r"context|passage|options|choices|candidates|(option|choice|opt|op)[ _-]?[ab01]|image_?\d+|system_.+|chosen"
    r"|preferred_output|kto_tag|objects|contents|suffix|captions|video_(start|end)"
)
_INNER_KEY_IT_IGNORED = re.compile(r"train|training|loss_scale|(start|end)_time|video_(start|end)")
_TAG_IT_IGNORED = re.compile(r"<image[ _]?\d+>|</img>|<ref-object>")
_KEYS_ONCE_IGNORED_WITH_A_SPACE = ("start_time", "end_time", "file_name", "image_path", "video_path", "system_prompt")
_CHATS = ("messages", "conversations", "conversation", "prompt", "content", "question", "query", "value", "text")


def complete_state(values: JsonDict) -> JsonDict:
    """A `training_state.json` with every key."""
    return _MISSING_FROM_STATE | values | {"settings": settings_as_meant(values["settings"])}


def settings_as_meant(stored: JsonDict) -> JsonDict:
    """Release 2 stored a Python config's values as they were given, with None or False for a number that was off."""
    known = {item.name: item for item in fields(TrainConfig)}
    return {
        name: zero_if_off(
            known[name], False if value == "false" and type(known[name].default) in (int, float) else value
        )
        if name in known
        else value
        for name, value in stored.items()
    }


@dataclass(frozen=True)
class Conventions:
    """What a run keeps to, because of the release in which it began."""

    release: int = RELEASE

    def row_limit(self, default: int | None, micro_batch_size: int | None) -> int | None:
        """Before release 3, only the setting limited a microbatch's rows."""
        return default if self.release >= 3 else micro_batch_size

    @property
    def default_overflow(self) -> str | None:
        """Before release 3, a row over `max_length` was cut unless a setting said otherwise."""
        return None if self.release >= 3 else "cut"

    @property
    def streams_in_file_order(self) -> bool:
        """Before release 3, a stream read each file from its start, and its fingerprint sampled no content."""
        return self.release < 3

    def model_at(self, source: str) -> str:
        """A run that began on a wrongly merged model goes on from that one."""
        return model_as_trained(source) if self.release >= 3 else source

    def had_stopped_early(self, evaluations_since_best: int, patience: int | None) -> bool:
        """Before release 3, a checkpoint did not say that its run had ended."""
        return self.release < 3 and evaluations_since_best == patience

    @property
    def scores_trained_rows(self) -> bool:
        """Before release 3, a held-out row counted even if it was trained on."""
        return self.release < 3

    def split_keys(self, identities: Iterable[JsonDict], are_conversations: bool) -> Iterator[list[Hashable]] | None:
        """What linked rows on one side of `eval_share`, if not their content.

        In release 1 it was conversations' paths. In release 2, copies of a row without media were not linked.
        """
        if self.release >= 3:
            return None

        def keys(row: JsonDict) -> list[Hashable]:
            media = list(zip(row["files"], row["digests"], strict=True))
            if self.release == 1:
                return [file or digest for file, digest in media if are_conversations]
            return [digest or file for file, digest in media] or [(row["origin"], row["content"])]

        return map(keys, identities)

    @property
    def note_on_changed_rows(self) -> str:
        return _MISREAD.format(self.release) if self.release < 3 else ""

    @contextmanager
    def explaining_bad_rows(self, checkpoint: Path | None) -> Iterator[None]:
        """Rows that are refused now may be ones that an earlier release misread."""
        try:
            yield
        except DataError as error:
            if self.release >= 3 or error.cause.startswith(("missing", "unreadable")):
                raise
            problem = f"{checkpoint} cannot be resumed: {str(error).rstrip('.')}."
            raise UsageError(f"{problem} {self.note_on_changed_rows}") from None

    def require_read_alike(self, first_rows: Iterable[tuple[str, object]], ignore_columns: Iterable[str]) -> None:
        """A stream stores no digest of its rows, so it is judged by its first ones, each with its origin."""
        ignored = set(map(normalize_key, ignore_columns))
        for origin, row in first_rows if self.release < 3 else ():
            for sign in chain(_signs(row, is_row=True) if self.release == 1 else (), _signs_before_3(row)):
                if sign not in ignored:
                    raise DataError(f"the row has {quoted(sign)}, which is now read otherwise", origin=origin)


def _signs(value: object, is_row: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        yield from _TAG_IT_IGNORED.findall(value)
    elif isinstance(value, list):
        for item in value:
            yield from _signs(item)
    elif isinstance(value, Mapping):
        pattern = _KEY_IT_IGNORED if is_row else _INNER_KEY_IT_IGNORED
        for key, item in value.items():
            name = normalize_key(key)
            if (is_row and (key == "B" or (name == "label" and item is False))) or (
                pattern.fullmatch(name) and not is_empty(item) and item is not True
            ):
                yield name
            elif name in _CHATS:
                yield from _signs(item)


def _signs_before_3(row: object) -> Iterator[str]:
    values = {normalize_key(key): (key, one) for key, one in row.items()} if isinstance(row, Mapping) else {}
    for name, (key, value) in values.items():
        if name == "answers" and isinstance(value, list) and "answer" not in values:  # The first one was taught.
            texts = [str(one.get("answer") if isinstance(one, Mapping) else one) for one in value]
            if texts and texts[0] != values.get("multiple_choice_answer", ("", max(texts, key=texts.count)))[1]:
                yield name
        elif (
            (name in ("answer", "answers") and isinstance(value, str) and value.startswith(("['", '["')))
            or (
                name in ("chosen", "rejected")
                and isinstance(value, list)
                and len(value) > 1
                and "conversations" in values
            )
            or (" " in str(key) and name in _KEYS_ONCE_IGNORED_WITH_A_SPACE)
        ):
            yield name


def damage_without_checksums(checkpoint: Path) -> str | None:
    """Release 1 stored none, but torch's archive has its own."""
    try:
        with zipfile.ZipFile(checkpoint / OPTIMIZER_FILE) as archive:
            return f"{OPTIMIZER_FILE} does not match its checksum" if archive.testzip() else None
    except (OSError, zipfile.BadZipFile) as error:
        return f"{OPTIMIZER_FILE} cannot be read ({error})"


def unrecorded_rounding(adapter: str, hub_options: HubOptions = NO_OPTIONS) -> str | None:
    """The precision of the run, if release 2 trained this adapter in 4 bits. Only the run says so."""
    record = read_json(adapter, ADAPTER_RECORD_FILE, hub_options)
    settings = _settings_of_run(adapter, hub_options) if record and ROUNDING_KEY not in record else {}
    return settings.get("precision", "fp32") if settings.get("load_in_4bit") else None


def _settings_of_run(adapter: str, hub_options: HubOptions) -> JsonDict:
    if state := read_json(adapter, STATE_FILE, hub_options):  # It is a checkpoint.
        return state["settings"]
    subfolder = hub_options.get("subfolder") or ""
    if Path(adapter).is_dir():
        folder = Path(adapter, subfolder).resolve()
        config = find_file(str(folder.parent), CONFIG_FILE) if folder.name == ADAPTER_FOLDER else None
    else:
        config = find_file(adapter, CONFIG_FILE, {**hub_options, "subfolder": None}) if subfolder else None
    return yaml.safe_load(config.read_bytes()) if config else {}


def model_as_trained(source: str) -> str:
    """Release 2 merged QLoRA into the wrong weights, so the model of such a run is its adapter."""
    adapter = Path(source, ADAPTER_FOLDER)
    return str(adapter) if adapter.is_dir() and unrecorded_rounding(str(adapter)) else source


def names_its_question(prediction: JsonDict) -> bool:
    """Those of release 1 do not, and so cannot show that rows have moved in their file."""
    return {"question", "media"} <= prediction.keys()
