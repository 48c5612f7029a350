"""`training_state.json`: the record of a run, and whether the checkpoint or model beside it is whole."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open

from hf_plm.config.train import TrainConfig
from hf_plm.errors import UsageError, describe_changes
from hf_plm.formats import RELEASE, Conventions, complete_state, damage_without_checksums
from hf_plm.run_folder import ADAPTER_WEIGHTS_FILE, SHARDED_VERSION, STATE_FILE, WEIGHT_FILES
from hf_plm.storage import JsonDict, file_checksum, read_record, write_record

_STORED_NAMES = {  # of the fields of `TrainingState`, in `training_state.json`
    "settings": "settings",
    "fingerprints": "inputs",
    "step": "step",
    "best_step": "best_step",
    "best_loss": "best_loss",
    "best_score": "best_score",
    "evaluations_since_best": "evaluations_since_best",
    "has_ended": "has_ended",
    "delivered_step": "delivered_step",
    "loader_states": "positions",
    "began_in_release": "began_in_release",
    "checksums": "checksums",
}
_LENGTH = ("epochs", "training_steps")
_RATES = ("learning_rate", "vision_learning_rate")
_OWN_CHECKSUM = "own_checksum"


class StateKey(StrEnum):
    """Keys in `training_state.json`. They also read as phrases in messages, but they are stored: never reword one."""

    MODEL = "the model"
    DATA = "the data"
    EVAL_DATA = "the held-out data"
    MIXTURE = "the mixture"
    CLASSES = "the classes"
    FIRST_IMAGES = "the first pictures"
    PROCESSOR_PREFIX = "the processor's "
    HIDDEN_COLUMNS = "what ignore_columns hides"
    TRANSFORM = "having a transform"
    WORLD_SIZE = "the number of ranks"
    NUM_WORKERS = "num_workers"
    MICROBATCHES_PER_STEP = "ranks × gradient_accumulation"


@dataclass
class TrainingState:
    """With the weights and the optimizer, all that a run needs to go on: randomness follows from seed and step."""

    settings: JsonDict  # those that decide the result
    fingerprints: JsonDict  # of the data, the processor and the starting weights, by `StateKey`
    step: int = 0  # steps done
    best_step: int | None = None
    best_loss: float | None = None
    best_score: float | None = None  # in its place, if another figure decides what is best
    evaluations_since_best: int = 0
    has_ended: bool = False  # It takes no more steps, though it may be short of its length.
    delivered_step: int | None = None  # of a finished run whose model is its best, and not its last
    loader_states: list[list[JsonDict | None] | None] = field(default_factory=list)  # one for each rank
    began_in_release: int = RELEASE
    checksums: dict[str, str] = field(default_factory=dict)  # of a checkpoint's other files, by name

    def write(self, folder: Path) -> None:
        version = SHARDED_VERSION if any(name.endswith(".distcp") for name in self.checksums) else 1
        values = {stored: getattr(self, name) for name, stored in _STORED_NAMES.items()}
        write_record(folder / STATE_FILE, version, values | {_OWN_CHECKSUM: _checksum(values)})

    @staticmethod
    def read(folder: Path) -> "TrainingState":
        values = complete_state(read_record(folder / STATE_FILE, SHARDED_VERSION))
        return TrainingState(**{name: values[stored] for name, stored in _STORED_NAMES.items()})

    @property
    def conventions(self) -> Conventions:
        return Conventions(self.began_in_release)

    def has_other_length(self, settings: JsonDict) -> bool:
        return any(self.settings[name] != settings[name] for name in _LENGTH)

    def take_length(self, settings: JsonDict) -> None:
        self.settings |= {name: settings[name] for name in _LENGTH}

    def rates_left_out(self, settings: JsonDict) -> JsonDict:
        """The run's own, for those that the settings leave open. A run's config holds only rates that were given."""
        return {name: self.settings.get(name) for name in _RATES if name in settings and settings[name] is None}

    def require_same_settings(self, settings: JsonDict, folder: Path) -> None:
        # A setting that is newer than the checkpoint was at its default.
        before = TrainConfig().fixed_settings() | self.settings
        _require_same({name: value for name, value in before.items() if name in settings}, settings, folder)

    def require_same_fingerprints(self, fingerprints: JsonDict, folder: Path) -> None:
        rows, before = (StateKey.DATA, StateKey.EVAL_DATA), {StateKey.TRANSFORM: False, **self.fingerprints}
        if before.get(StateKey.MODEL) != fingerprints.get(StateKey.MODEL):
            raise UsageError(
                f"{folder} cannot be resumed, because the model that the run started from now has other weights. "
                f"Put those back, or give {folder} as the model of a new run."
            )
        _require_same({key: one for key, one in before.items() if key not in rows}, fingerprints, folder)
        of_rows = {key: one for key, one in self.fingerprints.items() if key in rows}
        _require_same(of_rows, fingerprints, folder, self.conventions.note_on_changed_rows)


def is_intact(folder: Path) -> bool:
    """Whether the record matches its own checksum, if it has one."""
    values = read_record(folder / STATE_FILE, SHARDED_VERSION)
    stored = values.pop(_OWN_CHECKSUM, None)
    return stored is None or stored == _checksum(values)


def _checksum(values: JsonDict) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values).encode())


def _require_same(before: JsonDict, now: JsonDict, folder: Path, note: str = "") -> None:
    as_stored = json.loads(json.dumps(now))  # Tuples become lists.
    if changed := describe_changes(before, as_stored):
        if isinstance(before.get(StateKey.DATA), list) and before[StateKey.DATA] != as_stored.get(StateKey.DATA):
            changed = "the data was another: the stream's files, their content or their weights have changed"
        raise UsageError(
            f"{folder} cannot be resumed, because {changed}. Put that back, or start a new run. {note}".strip()
        )


def files_of_checkpoint(folder: Path) -> set[str]:
    """The names of those that are as a run wrote them. A record with no list stands for all."""
    if _damage_in_record(folder):
        return set()
    checksums = TrainingState.read(folder).checksums
    names = {path.name for path in folder.iterdir() if path.is_file()}
    # Nobody edits tensors by hand, and reading them would slow every save.
    texts = {name for name in names & checksums.keys() if not name.endswith((".safetensors", ".pt", ".distcp"))}
    edited = {name for name in texts if file_checksum(folder / name) != checksums[name]}
    return {STATE_FILE, *(checksums or names)} - edited


def damage_in_model(run: Path) -> str | None:
    return _damage_in_record(run) or _cut_weights(run)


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
    return None if checksums else damage_without_checksums(folder) or _cut_weights(folder)


def _cut_weights(folder: Path) -> str | None:
    """A safetensors file's header gives its length."""
    patterns = [pattern for pattern in (*WEIGHT_FILES, ADAPTER_WEIGHTS_FILE) if pattern.endswith(".safetensors")]
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    for path in paths:
        try:
            safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            return f"{path.name} cannot be read ({error})"
    return None if paths else "the weights are missing"
