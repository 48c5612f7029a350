"""A prepared dataset in a folder: `save_to_disk`'s files, and a record of what they were made with."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from datasets import load_from_disk

from hf_plm.data.rejects import Prepared, Summary, rejects_in, write_rejects
from hf_plm.errors import UsageError, differences
from hf_plm.folders import new_folder
from hf_plm.processor import PLMProcessor
from hf_plm.reading.cache import cache_folder, cache_key
from hf_plm.reading.locations import PREPARED_RECORD
from hf_plm.records import read_record, write_record

FORMAT_VERSION = 1


def save_prepared(prepared: Prepared, processor: PLMProcessor, folder: Path) -> None:
    record = {
        "location": str(folder.resolve()),
        "settings": processor.encoding_settings,
        "summary": vars(prepared.summary),
    }
    with new_folder(folder) as partial:
        prepared.examples.save_to_disk(str(partial))
        write_rejects(partial / "rejects.jsonl", "prepare", prepared.errors())
        write_record(partial / PREPARED_RECORD, FORMAT_VERSION, record)


def load_prepared(folder: Path, processor: PLMProcessor) -> Prepared:
    record = read_record(folder / PREPARED_RECORD, FORMAT_VERSION)
    if changed := differences(record["settings"], processor.encoding_settings):
        raise UsageError(
            f"{folder} was prepared with other settings: {changed}. Use those, or run hf-plm prepare again."
        )
    examples = load_from_disk(str(folder))
    if (location := str(folder.resolve())) != record["location"]:
        # Redone each time, as the media may move again; and written to the cache, as the folder may be read-only.
        examples = examples.map(
            _follow_move,
            input_columns="pixel_values",
            fn_kwargs={"old": record["location"], "new": location},
            features=examples.features,
            cache_file_name=str(cache_folder() / f"moved-{cache_key(examples._fingerprint, location)}.arrow"),
            load_from_cache_file=False,
            desc="Finding the moved media",
        )
    counts = record["summary"]
    summary = Summary(counts["kept"], Counter(counts["shortened"]), Counter(counts["skipped"]))
    return Prepared(examples, summary, lambda: rejects_in(folder / "rejects.jsonl"))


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
