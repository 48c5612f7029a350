"""The JSON file by which a stored folder says which version of its format it has."""

import json
from pathlib import Path
from typing import Any

from hf_plm.errors import UsageError


def parse_json_file(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Save or download it again.") from None


def write_record(path: Path, version: int, values: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": version, **values}, indent=2) + "\n")


def read_record(path: Path, newest_version: int) -> dict[str, Any]:
    values = parse_json_file(path)
    version = values.pop("format_version", None)
    if not isinstance(version, int):
        raise UsageError(f"{path} has no format_version, so hf_plm did not write it. Restore the original file.")
    if version > newest_version:
        raise UsageError(f"{path} has format version {version}, from a newer hf_plm. Upgrade hf_plm.")
    return values
