"""The settings that a run keeps, and how they fill in what a later call leaves out."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path, PurePath
from typing import Any, TypeVar

import yaml

from hf_plm.config.base import Config
from hf_plm.config.commands import CheckConfig, GenerateConfig, InspectConfig, PrepareConfig
from hf_plm.config.parsing import read_settings, typed
from hf_plm.config.shared import CLASSIFICATION, CONVERSATION
from hf_plm.config.train import EvaluateConfig, TrainConfig
from hf_plm.config.values import Location, holds
from hf_plm.errors import UsageError
from hf_plm.formats import settings_as_meant
from hf_plm.log import say
from hf_plm.run_folder import CONFIG_FILE, run_holding
from hf_plm.sources.spec import hub_name
from hf_plm.storage import JsonDict, parse_yaml

_Reading = TypeVar("_Reading", CheckConfig, GenerateConfig, InspectConfig, PrepareConfig, TrainConfig)

_FUNCTIONS = ("metrics", "rewards")
# They were chosen for training.
_NOT_FOR_EVALUATION = ("replication_factor", "micro_batch_size", "max_group_size", "load_in_4bit", "compile")
_OF_THE_HELD_OUT_ROWS = ("split", "eval_share", "max_eval_rows", "score_trained_rows", "allow_urls")


def as_yaml(settings: JsonDict) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def stored_settings(run: Path) -> JsonDict:
    """Empty if the folder has none."""
    if not (path := run / CONFIG_FILE).is_file():
        return {}
    return _typed(read_settings(path.read_bytes(), str(path), fields(TrainConfig)), path)


def _some_settings(run: Path, names: set[str]) -> JsonDict:
    """The others are not even checked."""
    stored = parse_yaml((path := run / CONFIG_FILE).read_bytes(), str(path))
    return _typed({name: stored[name] for name in stored.keys() & names}, path)


def _typed(stored: JsonDict, path: Path) -> JsonDict:
    try:
        return typed(settings_as_meant(stored), TrainConfig)
    except UsageError as error:
        raise UsageError(f"In {path}, {error}") from None


def is_as_written(run: Path) -> bool:
    """Whether a config has the form that a run gives it, and so is neither written nor commented by hand."""
    text = (run / CONFIG_FILE).read_bytes()
    return b"\nresume: false\noverwrite: false\n" in text and text == as_yaml(yaml.safe_load(text)).encode()


def with_own_settings(config: TrainConfig) -> TrainConfig:
    """To resume a run: what was given, and for the rest what the run began with, whatever today's defaults are."""
    config = config.rechecked()
    if config.resume and config.output_dir:
        given = {name: getattr(config, name) for name in config.given}
        stored = stored_settings(Path(config.output_dir))
        if given.get("learning_rate") is None:  # Then the run has chosen its rates.
            given = {name: one for name, one in given.items() if one is not None or not name.endswith("learning_rate")}
        own = {name: value for name, value in stored.items() if name not in (*given, "overwrite")}
        if "epochs" in given:  # The run's steps would override them.
            own.pop("training_steps", None)
        microbatches = stored.get("replication_factor", 1) * stored.get("gradient_accumulation", 1)
        for name, other in (pair := ("replication_factor", "gradient_accumulation"), pair[::-1]):
            if name in own and other in given:  # Their product decides the batches.
                own[name] = max(microbatches // given[other], 1)
        _require_loadable({name: own.get(name) for name in _FUNCTIONS})
        config = config.with_defaults(**own)
    config.check_together()
    return config


def with_models_box_format(config: _Reading) -> _Reading:
    """A run's model goes on with boxes as that run's files had them, as `evaluate` does."""
    if "box_format" in config.given or not (run := config.model and run_holding(Path(config.model))):
        return config
    own = _some_settings(run, {"box_format"})
    if own.get("box_format", config.box_format) != config.box_format:
        say(f"Boxes are read as {own['box_format']}, as in {run}.")
    return config.with_defaults(**own)


def inherited_settings(config: Config) -> str:
    """A list of those that were taken from a run, if they are not the defaults."""
    given, values = config.given, config.as_dict()
    changed = [item.name for item in fields(config) if item.name not in given and values[item.name] != item.default]
    return ", ".join(f"{name}={values[name]}" for name in changed if name not in (*config.idle_settings(), "run"))


def with_run_settings(config: EvaluateConfig | TrainConfig) -> tuple[EvaluateConfig, list[str]]:
    """To evaluate a run, or on its rows: what was given, and for the rest the run's.

    Also returns the functions that the run was scored by. A folder may be anyone's, so those are left out.
    """
    if isinstance(config, TrainConfig):
        return evaluation_of(vars(_with_runs_choices(with_own_settings(config))), {}), []
    config = config.rechecked()
    given = {name: value for name in config.given if (value := getattr(config, name)) is not None}
    name = given.get("run") or given.get("model")
    if not (run := name and run_holding(Path(name))):
        if "run" in given:
            raise UsageError(f"run is {name}, which holds no run. Give a run's output_dir.")
        return config, []
    # Keys that no run writes are passed over: they would let a folder choose where evaluate writes.
    wanted = {item.name for item in fields(EvaluateConfig)} | {"task", "eval_data", "eval_split", "rewards"}
    training = _some_settings(run, wanted)
    training["output_dir"] = str(run)
    functions = [one for one in _scores_of(training) if _is_function(one)]
    training |= {name: [one for one in training.get(name) or () if not _is_function(one)] for name in _FUNCTIONS}
    return evaluation_of(training, given), functions if given.get("generate", True) and "metrics" not in given else []


def _with_runs_choices(config: TrainConfig) -> TrainConfig:
    """What `train` took from its model and its data."""
    if not (config.output_dir and ((run := Path(config.output_dir)) / CONFIG_FILE).is_file()):
        return config
    return config.with_defaults(
        **_some_settings(run, {"box_format"} if config.evaluates else {"box_format", "eval_split"})
    )


def evaluation_of(training: Mapping[str, Any], given: Mapping[str, Any]) -> EvaluateConfig:
    """From a run's settings: its finished model and its held-out data, unless `given` has others."""
    if (task := training.get("task", CONVERSATION)) not in (CONVERSATION, CLASSIFICATION):
        raise UsageError(f"evaluate is for models that see, and the run's task is {task}. Its log has its scores.")
    own: JsonDict = {item.name: training.get(item.name) for item in fields(EvaluateConfig)}
    own["metrics"] = _scores_of(training)
    if training.get("rewards") and "data" not in given:  # Its rewards saw what the model writes.
        own["likelihood"] = False
    left_out = [*given, *_NOT_FOR_EVALUATION]
    if training.get("output_dir"):
        own["run"] = own["model"] = training["output_dir"]
    if given.get("model", own["model"]) != training.get("model"):  # These made the run's first model.
        left_out += ["vision_model", "tokenizer"]
    if "data" in given:
        left_out += _OF_THE_HELD_OUT_ROWS
        # The run may have been made on another machine.
        left_out += [name for name in ("media_root", "datasets_yaml") if not Path(own[name] or "").exists()]
    elif training.get("eval_data") is None and given.get("split") not in (None, training.get("split") or "train"):
        left_out += ["eval_share", "max_eval_rows"]  # Another split of the run's data is scored whole.
    elif training.get("eval_data") is not None or training.get("eval_split"):
        held_out = training.get("eval_data")
        own |= {"data": training.get("data") if held_out is None else held_out, "split": training.get("eval_split")}
    elif task == CLASSIFICATION and not training.get("eval_share"):  # It finds its held-out split by itself.
        left_out.append("split")
    elif not training.get("eval_share"):
        raise UsageError("The run holds out no data: it has no eval_data, eval_split or eval_share. Give data.")
    if not given.get("generate", True):
        left_out.append("metrics")
    if not given.get("packing", True):
        left_out.append("share_prefix")
    own = {name: value for name, value in own.items() if value is not None and name not in left_out}
    _require_loadable({"metrics": own.get("metrics")})
    return EvaluateConfig(**given).with_defaults(**own)


def without_local_paths(settings: JsonDict) -> JsonDict:
    """A run's settings for others to read, with only the last part of each path."""

    def shortened(value: object) -> object:
        if isinstance(value, list):
            return list(map(shortened, value))
        if not isinstance(value, str) or (hub_name(value) and not Path(value).exists()):
            return value
        return ",".join(PurePath(os.path.normpath(part)).name for part in value.split(","))

    paths = {item.name for item in fields(TrainConfig) if holds(item.type, Location)} | {
        "data",
        "eval_data",
        *_FUNCTIONS,
    }
    if columns := settings.get("columns"):  # A template may be a path.
        short = {ours: PurePath(theirs).name for ours, theirs in columns.items() if PurePath(theirs).is_absolute()}
        settings = settings | {"columns": columns | short}
    return {name: shortened(value) if name in paths else value for name, value in settings.items()}


def _scores_of(training: Mapping[str, Any]) -> list[Any]:
    return training.get("metrics") or training.get("rewards") or []


def _is_function(score: str) -> bool:
    return ":" in score


def _require_loadable(settings: JsonDict) -> None:
    for name, functions in settings.items():
        for one in functions or ():
            if isinstance(one, str) and (one.startswith("__main__:") or "<" in one):
                raise UsageError(f"The run's score {one} was a function in memory. Give {name}, as in scores.py:name.")
