"""A command's settings, from a YAML file and the flags that override it."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from importlib.resources import files
from importlib.resources.abc import Traversable
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import yaml

from hf_plm.cli.commands import Command
from hf_plm.cli.help import command_help
from hf_plm.config import EvaluateConfig, evaluation_settings
from hf_plm.config.base import Config, Setting, flag, flags_of, takes_many, value_type
from hf_plm.errors import UsageError, quoted, suggestion
from hf_plm.run_folder import CONFIG_FILE, run_to_evaluate
from hf_plm.storage import JsonDict, parse_yaml

# What transformers, TRL and torchrun call these settings, where the likeliest spelling would mislead.
_OTHER_NAMES = {
    "learning_rate": ("lr",),
    "training_steps": ("steps", "num_steps"),
    "epochs": ("num_train_epochs", "num_epochs"),
    "micro_batch_size": ("batch_size", "per_device_train_batch_size"),
    "precision": ("bf16", "fp16", "mixed_precision", "dtype"),
    "activation_checkpointing": ("gradient_checkpointing",),
    "model": ("model_name_or_path",),
    "data": ("dataset", "dataset_name", "data_path"),
    "output_dir": ("output", "out"),
    "save_every": ("save_steps",),
    "eval_every": ("eval_steps",),
    "log_every": ("logging_steps",),
    "keep_checkpoints": ("save_total_limit",),
    "resume": ("resume_from_checkpoint",),
    "lora_rank": ("lora", "lora_r"),
    "max_length": ("max_seq_length", "cutoff_len"),
    "replication_factor": ("nproc", "nproc_per_node", "gpus"),
}
_BOOLEANS = ("true", "false", "yes", "no", "on", "off")  # YAML's
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def parse_settings(program: str, command: Command, arguments: Sequence[str]) -> Config:
    known = {item.name: item for item in fields(command.settings)}
    namespace, leftovers = _Parser(program, command).parse_known_args(_mark_switches(arguments, command))
    given = vars(namespace)
    for word in leftovers:
        if word.startswith("--"):
            unknown = word.partition("=")[0]
            hint = suggestion(flag(_our_name(unknown[2:].replace("-", "_"), known)), map(flag, known))
            raise UsageError(f"{program} has no option {unknown}.{hint} --help lists them.")
    for name in command.positionals:
        if leftovers and name not in given:
            if takes_many(known[name]):
                given[name], leftovers = leftovers, []
            else:
                given[name] = leftovers.pop(0)
    if leftovers:
        raise UsageError(
            f"{program} does not expect {quoted(leftovers[0])}. Put its flag before it, and quote text with spaces."
        )
    if given.get("resume") and "output_dir" in given and given.keys().isdisjoint(("config", "data")):
        saved = Path(given["output_dir"], CONFIG_FILE).expanduser()
        if saved.is_file():
            given["config"] = str(saved)
    source = given.pop("config", None)
    stored = _read_config(source, [*known.values(), *fields(command.shares_config_with)]) if source else {}
    if command.settings is EvaluateConfig:
        return _evaluate_config(source, stored, given, known)
    return command.settings(**_typed(stored | given, known))


def _evaluate_config(source: str | None, stored: JsonDict, given: JsonDict, known: dict[str, Setting]) -> Config:
    """The settings of a run, from its config or its folder, lie under those that are given."""
    if stored.keys() <= known.keys():
        given = _typed(stored | given, known)
        training = run_to_evaluate(given)
    else:
        given, training = _typed(given, known), stored
        if source and Path(source).name == CONFIG_FILE:  # The run may have moved since it wrote that.
            training["output_dir"] = str(Path(source).parent)
    return EvaluateConfig(**_typed(evaluation_settings(training, given), known) if training else given)


def _typed(values: JsonDict, known: dict[str, Setting]) -> JsonDict:
    return {name: _convert(known[name], value) for name, value in values.items() if name in known}


def shipped_configs() -> dict[str, Traversable]:
    return {path.name.removesuffix(".yaml"): path for path in (files("hf_plm.cli") / "configs").iterdir()}


def _our_name(name: str, known: Mapping[str, Setting]) -> str:
    """Our name for a setting that has another elsewhere; otherwise the name itself."""
    for ours, item in known.items():
        if name in (item.metadata["alias"], *_OTHER_NAMES.get(ours, ())):
            return ours
    return name


def _mark_switches(arguments: Sequence[str], command: Command) -> list[str]:
    """A switch may be followed by true or false, but in `--json rows.jsonl` the next word is not its value."""
    switches = {flag(item.name) for item in fields(command.settings) if value_type(item) is bool}
    marked = list(arguments)
    for index, (word, following) in enumerate(pairwise(arguments)):
        if command.positionals and word in switches and following.lower() not in _BOOLEANS:
            marked[index] = f"{word}=true"
    return marked


class _Parser(argparse.ArgumentParser):
    def __init__(self, program: str, command: Command) -> None:
        super().__init__(program, argument_default=argparse.SUPPRESS, allow_abbrev=False)
        self._command = command
        self.add_argument("--config")
        for item in fields(command.settings):
            if value_type(item) is bool:
                self.add_argument(*flags_of(item), nargs="?", const=True)
                self.add_argument(flag(f"no_{item.name}"), dest=item.name, action="store_false")
            elif takes_many(item):
                self.add_argument(*flags_of(item), nargs="+", action="extend")
            else:
                self.add_argument(*flags_of(item))

    def print_help(self, file: object = None) -> None:
        print(command_help(self.prog, self._command))

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. {self.prog} --help lists the options.")


def _read_config(source: str, settings: list[Setting]) -> dict[str, object]:
    """The values in a YAML file, a shipped config or inline YAML, by their settings' names."""
    shipped = shipped_configs()
    if source.startswith("{"):
        text = source.encode()
    elif Path(source).is_file():
        text = Path(source).read_bytes()
    elif source in shipped:
        text = shipped[source].read_bytes()
    else:
        raise UsageError(
            f"The config {source} is neither a file nor one of the shipped ones: {', '.join(sorted(shipped))}."
        )
    known = {item.name: item for item in settings}
    aliases = {item.metadata["alias"]: item.name for item in settings}
    values: dict[str, object] = {}
    for key, value in parse_yaml(text, source).items():
        key = key.replace("-", "_")
        name = aliases.get(key, key)
        if name not in known:
            hint = suggestion(_our_name(name, known), known)
            raise UsageError(f"{source} has the unknown key {quoted(name)}.{hint} --help lists them.")
        if name in values:
            raise UsageError(f"{source} gives {name} twice, the second time as {quoted(key)}. Keep one.")
        values[name] = value
    return values


def _convert(item: Setting, value: object) -> object:
    """The value in the setting's type, from the text of a flag or of a YAML file."""
    if value is None:
        return item.default
    kind = value_type(item)
    if takes_many(item):
        texts = [str(one) for one in (value if isinstance(value, list) else [value])]
        return [_converted(item, float, text) for text in texts] if kind == list[float] else texts
    if kind is str and not isinstance(value, list | dict):
        return str(value)
    if value in ("null", "~") and item.default is None:
        return None
    return _converted(item, kind, value)


def _converted(item: Setting, kind: object, value: object) -> object:
    try:
        return _parse_value(kind, value)
    except (ValueError, yaml.YAMLError):
        expected = next((name for one, name in _TYPE_NAMES.items() if one is kind), "a mapping, as in {a: b}")
        raise UsageError(f"{item.name} is {quoted(value)}. It must be {expected}.") from None


def _parse_value(kind: object, value: object) -> object:
    """Raises `ValueError` if the value is not of this kind."""
    text = str(value)
    if kind is int:
        return int(text, 0 if text.startswith("0x") else 10)
    if kind is float:
        return float(text.replace(".inf", "inf"))  # That is how YAML writes it.
    if kind is bool and isinstance(parsed := yaml.safe_load(text), bool):
        return parsed
    if kind == dict[str, str]:
        mapping = parse_yaml(text.encode(), text) if isinstance(value, str) else value
        if isinstance(mapping, dict) and all(isinstance(one, str) for one in mapping.values()):
            return mapping
    raise ValueError(text)
