"""A prepared dataset in a folder: `save_to_disk`'s files, and a record of what they were made with."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash
from datasets import Dataset, load_from_disk

from hf_plm.data.read import cache_folder
from hf_plm.data.reading.sources import PREPARED_RECORD
from hf_plm.data.rejects import Summary, rejects_in, write_rejects
from hf_plm.errors import DataError, UsageError, differences
from hf_plm.folders import new_folder
from hf_plm.hub import read_json
from hf_plm.processor import PLMProcessor

FORMAT_VERSION = 1


def is_prepared(folder: Path) -> bool:
    return (folder / PREPARED_RECORD).is_file()


def save_prepared(
    examples: Dataset, summary: Summary, errors: Iterable[DataError], processor: PLMProcessor, folder: Path
) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "location": str(folder.resolve()),
        "settings": processor.encoding_settings,
        "summary": vars(summary),
    }
    with new_folder(folder) as partial:
        examples.save_to_disk(str(partial))
        write_rejects(partial / "rejects.jsonl", "prepare", errors)
        (partial / PREPARED_RECORD).write_text(json.dumps(record, indent=2) + "\n")


def load_prepared(folder: Path, processor: PLMProcessor) -> tuple[Dataset, Summary, Callable[[], Iterator[DataError]]]:
    record = read_json(str(folder), PREPARED_RECORD) or {}
    if record["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has format version {record['format_version']}, from a newer hf_plm. Upgrade hf_plm."
        )
    if changed := differences(record["settings"], processor.encoding_settings):
        raise UsageError(
            f"{folder} was prepared with other settings: {changed}. Use those, or run hf-plm prepare again."
        )
    examples = load_from_disk(str(folder))
    if (location := str(folder.resolve())) != record["location"]:
        # Redone each time, as the media may move again; and written to the cache, as the folder may be read-only.
        cache_folder().mkdir(parents=True, exist_ok=True)
        scratch = xxhash.xxh3_64_hexdigest(f"{examples._fingerprint} {location}".encode())
        examples = examples.map(
            _follow_move,
            input_columns="pixel_values",
            fn_kwargs={"old": record["location"], "new": location},
            features=examples.features,
            cache_file_name=str(cache_folder() / f"moved-{scratch}.arrow"),
            load_from_cache_file=False,
            desc="Finding the moved media",
        )
    counts = record["summary"]
    summary = Summary(counts["kept"], Counter(counts["shortened"]), Counter(counts["skipped"]))
    return examples, summary, lambda: rejects_in(folder / "rejects.jsonl")


def _follow_move(stored: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """Look for each file where it lay relative to the dataset, and otherwise where it was."""
    references = json.loads(stored["media"])
    for reference in references:
        if reference["bytes"] is None:
            moved = os.path.normpath(Path(new, os.path.relpath(reference["path"], old)))
            original = Path(reference["path"])
            # A file of another size is a stranger with the same name.
            if not original.exists() or (
                Path(moved).exists() and Path(moved).stat().st_size == original.stat().st_size
            ):
                reference["path"] = moved
    return {"pixel_values": {**stored, "media": json.dumps(references)}}
