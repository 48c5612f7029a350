"""A dataclass whose fields are also flags and YAML keys: each carries its help and its bounds."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

from hf_plm.errors import UsageError, require_at_least, require_choice
from hf_plm.storage import expanded


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting(
    default: Any,
    help: str,
    *,
    tasks: tuple[str, ...] = (),
    at_least: float | None = None,
    choices: tuple[str, ...] = (),
    decides_result: bool = True,
    is_path: bool = False,
) -> Any:
    """A field, for all `tasks` unless some are named. One that `decides_result` may not change in a resumed run."""
    metadata = {
        "help": help,
        "tasks": tasks,
        "at_least": at_least,
        "choices": choices,
        "decides_result": decides_result,
        "is_path": is_path,
    }
    return field(default=default, metadata=metadata)


@dataclass(kw_only=True)
class Settings:
    """Fields made by `setting`, checked as it describes them."""

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if isinstance(value, os.PathLike) or (value and item.metadata["is_path"]):
                setattr(self, item.name, expanded(value))
            if value is not None and item.metadata["at_least"] is not None:
                require_at_least(item.metadata["at_least"], **{item.name: value})
            if value is not None and item.metadata["choices"]:
                for one in value if isinstance(value, list | tuple) else [value]:
                    require_choice(item.name, one, item.metadata["choices"])

    def as_dict(self) -> dict[str, Any]:
        """Plain values, for YAML. Data that is held in memory is left out."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        for name in values.keys() & {"data", "eval_data"}:
            if isinstance(values[name], list | tuple) and all(
                isinstance(one, str | os.PathLike) for one in values[name]
            ):
                values[name] = list(map(os.fspath, values[name]))
            elif not isinstance(values[name], str):
                values[name] = None
        return values

    def required(self, name: str) -> Any:
        """The value of a setting that has no default."""
        if (value := getattr(self, name)) is None:
            raise UsageError(f"{name} is not set. Give {flag(name)}, or put it in the config.")
        return value
