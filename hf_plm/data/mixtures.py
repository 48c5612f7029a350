"""Several datasets with weights, including those named in Meta's `datasets.yaml`."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from hf_plm.errors import UsageError, quoted

_WEIGHTED = re.compile(r"(.+):(\d*\.?\d+(?:e-?\d+)?)")


class Ingredient(NamedTuple):
    source: Any
    weight: float | None = None
    media_root: str | None = None


def ingredients(data: Any, datasets_yaml: str | None = None) -> list[Ingredient]:
    """The sources in `data`: each a path or a name from `datasets_yaml`, with an optional `:weight`."""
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
    return mix


def _read_catalogue(path: Path) -> dict[str, Ingredient]:
    def located(name: str | None) -> str | None:
        # Meta's paths start from the working folder; failing that, from the file.
        return name if not name or Path(name).exists() or not (path.parent / name).exists() else str(path.parent / name)

    try:
        entries = yaml.safe_load(path.read_bytes())
        return {
            str(name): Ingredient(located(entry["annotation"]), None, located(entry.get("root_dir")))
            for name, entry in entries.items()
        }
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} cannot be read ({error!r}). It must give each name an annotation and, optionally, a root_dir."
        ) from None


def mixed_rows(sizes: list[int], weights: list[float], seed: int, epoch: int) -> np.ndarray:
    """An epoch's rows, among the sources joined end to end: as many as they hold together, in the weights' proportions.

    Each source is dealt like a pack of cards, across epochs: no row comes again until all the others have come.
    """
    rows = []
    for source, (start, size, weight) in enumerate(zip(np.cumsum([0, *sizes[:-1]]), sizes, weights, strict=True)):
        per_epoch = sum(sizes) * weight / sum(weights)
        first, last = round(epoch * per_epoch), round((epoch + 1) * per_epoch)
        for deal in range(first // size, -(-last // size)):
            order = np.random.default_rng([seed, source, deal]).permutation(size)
            rows.append(start + order[max(first - deal * size, 0) : last - deal * size])
    return np.concatenate(rows)
