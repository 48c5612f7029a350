"""The sources that a `data` setting lists, with their weights and their names in Meta's `datasets.yaml`."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from hf_plm.data.sources import missing, require_present
from hf_plm.errors import UsageError, quoted
from hf_plm.yaml_files import parse_yaml

_WEIGHTED = re.compile(r"(.+):(\d*\.?\d+(?:e-?\d+)?)")


class Ingredient(NamedTuple):
    source: Any
    weight: float | None = None
    media_root: str | None = None


def ingredients(data: Any, datasets_yaml: str | None = None) -> list[Ingredient]:
    """The sources in `data`: a path or a name from `datasets_yaml`, with an optional `:weight`. All exist."""
    entries = data if isinstance(data, list | tuple) else [data]
    if not entries or not all(isinstance(entry, str | os.PathLike) for entry in entries):
        return [Ingredient(data)]
    known = _read_catalogue(Path(datasets_yaml)) if datasets_yaml else {}
    mix = []
    for entry in map(os.fspath, entries):
        # Meta writes a mix as one string, with commas.
        pieces = [piece.strip() for piece in entry.split(",")]
        is_mix = not Path(entry).exists() and all(piece in known or _WEIGHTED.fullmatch(piece) for piece in pieces)
        for piece in pieces if is_mix else [entry]:
            weighted = _WEIGHTED.fullmatch(piece) if is_mix else None
            name, weight = (weighted[1], float(weighted[2])) if weighted else (piece, None)
            if known and name not in known and re.fullmatch(r"[\w-]+", name) and not Path(name).exists():
                raise UsageError(f"{datasets_yaml} has no dataset {name!r}. It has: {', '.join(known)}.")
            mix.append(known.get(name, Ingredient(name))._replace(weight=weight))
    weights = [one.weight for one in mix]
    if any(weight is not None for weight in weights) and not all(weights):
        raise UsageError(f"The data is {quoted(data)}. Give every source a weight above 0, or give none a weight.")
    for ingredient in mix:
        require_present(ingredient.source)
    return mix


def _read_catalogue(path: Path) -> dict[str, Ingredient]:
    def located(name: str | None) -> str | None:
        # Meta's paths start from the working folder; failing that, from the file.
        return name if not name or Path(name).exists() or not (path.parent / name).exists() else str(path.parent / name)

    if not path.is_file():
        raise missing(str(path))
    catalogue = {}
    for name, entry in parse_yaml(path.read_bytes(), str(path)).items():
        match entry:
            case {"annotation": str(annotation)} if isinstance(entry.get("root_dir"), str | None):
                catalogue[name] = Ingredient(located(annotation), None, located(entry.get("root_dir")))
            case _:
                raise UsageError(
                    f"In {path}, {name} is {quoted(entry)}. Give it an annotation and, optionally, a root_dir."
                )
    return catalogue
