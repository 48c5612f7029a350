"""A command's settings, from a YAML file and the flags that override it."""

import argparse
from collections.abc import Collection, Sequence
from dataclasses import Field, fields
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NamedTuple

import jsonargparse

from hf_plm.errors import UsageError, quoted, suggestion
from hf_plm.run_folder import CONFIG
from hf_plm.settings import Settings, flag
from hf_plm.yaml_files import parse_yaml

# What transformers, TRL and torchrun call these settings, where the likeliest spelling would mislead.
_OTHER_NAMES = {
    "learning_rate": ("lr",),
    "training_steps": ("max_steps", "steps", "num_steps"),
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
    "replication_factor": ("nproc", "nproc_per_node", "num_processes", "gpus"),
}


class Command(NamedTuple):
    summary: str
    settings: type[Settings]
    positionals: tuple[str, ...] = ()  # settings that may be given without their flag
    shares_config_with: type[Settings] = Settings  # whose YAML files it takes too, passing over what it has no use for


def _meant(name: str, known: Collection[str]) -> str:
    """Our name for a setting that has another elsewhere; otherwise the name itself."""
    return next((ours for ours, others in _OTHER_NAMES.items() if name in others and ours in known), name)


def _takes_many(item: Field[Any]) -> bool:
    return item.type in (Any, list[str] | None)


def parse_settings(program: str, command: Command, arguments: Sequence[str]) -> Settings:
    known = {item.name: item for item in fields(command.settings)}
    parser = _flag_parser(program, command.summary, known.values(), command.positionals)
    namespace, unknown = parser.parse_known_args(arguments)
    given = vars(namespace)
    flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    if flags:
        hint = suggestion(flag(_meant(flags[0][2:].replace("-", "_"), known)), map(flag, known))
        raise UsageError(f"{program} has no option {flags[0]}.{hint} --help lists them.")
    for name in command.positionals:
        if unknown and name not in given:
            given[name], unknown = (unknown, []) if _takes_many(known[name]) else (unknown[0], unknown[1:])
    if unknown:
        raise UsageError(
            f"{program} does not expect {quoted(unknown[0])}. Put its flag before it, and quote text with spaces."
        )
    if given.get("resume") and "output_dir" in given and given.keys().isdisjoint(("config", "data")):
        saved = Path(given["output_dir"], CONFIG).expanduser()
        given |= {"config": str(saved)} if saved.is_file() else {}
    if "config" in given:
        keys = [*known, *(item.name for item in fields(command.shares_config_with))]
        given = _read_config(given["config"], keys) | given
    return command.settings(**{name: _typed(known[name], value) for name, value in given.items() if name in known})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise UsageError(f"{message[0].upper()}{message[1:]}. {self.prog} --help lists the options.")


def _flag_parser(
    program: str, summary: str, known: Collection[Field[Any]], positionals: Sequence[str]
) -> argparse.ArgumentParser:
    usage = " ".join([program, *(name.upper() for name in positionals), "[options]"])
    parser = _Parser(program, usage, summary, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A YAML file of these options, or the name of a shipped one. Flags override it.",
    )
    groups: dict[tuple[str, ...], Any] = {(): parser}
    has_tasks = any(item.name == "task" for item in known)
    for item in known:
        tasks = item.metadata["tasks"] if has_tasks else ()
        if tasks not in groups:
            groups[tasks] = parser.add_argument_group(f"with --task {' or '.join(tasks)}")
        group, choices = groups[tasks], item.metadata["choices"]
        help = item.metadata["help"] + (f" Default: {item.default}." if item.default else "")
        if item.type is bool:
            group.add_argument(flag(item.name), nargs="?", const=True, metavar="false", help=help)
            group.add_argument(flag(f"no_{item.name}"), dest=item.name, action="store_false", help=argparse.SUPPRESS)
        else:
            many: dict[str, Any] = {"nargs": "+", "action": "extend"} if _takes_many(item) else {}
            metavar = "|".join(choices) or item.name.rpartition("_")[2].upper()
            group.add_argument(flag(item.name), metavar=metavar, help=help, **many)
    return parser


def shipped_configs() -> dict[str, Traversable]:
    return {path.name.removesuffix(".yaml"): path for path in (files("hf_plm.cli") / "configs").iterdir()}


def _read_config(source: str, known: list[str]) -> dict[str, Any]:
    shipped = shipped_configs()
    if source.startswith("{"):
        text = source.encode()
    elif Path(source).is_file() or source in shipped:
        text = (Path(source) if Path(source).is_file() else shipped[source]).read_bytes()
    else:
        raise UsageError(
            f"The config {source} is neither a file nor one of the shipped ones: {', '.join(sorted(shipped))}."
        )
    values = {key.replace("-", "_"): value for key, value in parse_yaml(text, source).items()}
    if unknown := [key for key in values if key not in known]:
        hint = suggestion(_meant(unknown[0], known), known)
        raise UsageError(f"{source} has the unknown key {quoted(unknown[0])}.{hint} --help lists them.")
    return values


def _typed(item: Field[Any], value: Any) -> Any:
    """The value in the field's type, from the text of a flag or of a YAML file."""
    if value is None:
        return item.default
    if _takes_many(item):
        return [str(one) for one in (value if isinstance(value, list) else [value])]
    if item.type in (str, str | None) and not isinstance(value, list | dict):
        return str(value)
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=item.type)
    try:
        return parser.parse_object({"value": value}).value
    except jsonargparse.ArgumentError:
        expected = getattr(item.type, "__args__", [item.type])[0]
        words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
        raise UsageError(
            f"{item.name} is {quoted(value)}. It must be {words.get(expected, 'a mapping, as in {a: b}')}."
        ) from None
