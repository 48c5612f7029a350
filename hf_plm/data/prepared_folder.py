"""A prepared dataset in a folder: `save_to_disk`'s files, and a record of what they were made with."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset, load_from_disk

from hf_plm.data.cache import cache_folder, cache_key, downloads_folder
from hf_plm.data.columns import column
from hf_plm.data.rejects import Prepared, Summary, rejects_in, write_rejects
from hf_plm.data.sources import PREPARED_RECORD
from hf_plm.errors import UsageError, differences
from hf_plm.processor import PLMProcessor
from hf_plm.records import read_record, write_record
from hf_plm.run_folder import REJECTS
from hf_plm.storage import new_folder

FORMAT_VERSION = 1


def save_prepared(prepared: Prepared, processor: PLMProcessor, folder: Path) -> None:
    record = {
        "location": str(folder.resolve()),
        "settings": processor.encoding_settings,
        "summary": vars(prepared.summary),
    }
    with new_folder(folder) as partial:
        examples = prepared.examples
        if _has_downloads(examples):
            examples = _with_paths(
                examples, lambda path: _adopted(path, partial, folder.resolve()), "Copying the downloads"
            )
        examples.save_to_disk(str(partial))
        write_rejects(partial / REJECTS, "prepare", prepared.errors())
        write_record(partial / PREPARED_RECORD, FORMAT_VERSION, record)


def load_prepared(folder: Path, processor: PLMProcessor) -> Prepared:
    record = read_record(folder / PREPARED_RECORD, FORMAT_VERSION)
    if changed := differences(record["settings"], processor.encoding_settings):
        raise UsageError(
            f"{folder} was prepared with other settings: {changed}. Use those, or run hf-plm prepare again."
        )
    examples = load_from_disk(str(folder))
    if (location := str(folder.resolve())) != record["location"]:
        examples = _with_paths(
            examples, lambda path: _moved(path, record["location"], location), "Finding the moved media"
        )
    counts = record["summary"]
    summary = Summary(counts["kept"], Counter(counts["shortened"]), Counter(counts["skipped"]))
    return Prepared(examples, summary, lambda: rejects_in(folder / REJECTS))


def _with_paths(examples: Dataset, new_path: Callable[[str], str], title: str) -> Dataset:
    def rewrite(stored: dict[str, Any]) -> dict[str, Any]:
        references = json.loads(stored["media"])
        for reference in references:
            if reference["bytes"] is None:
                reference["path"] = new_path(reference["path"])
        return {"pixel_values": {**stored, "media": json.dumps(references)}}

    # Redone each time, as the media may move again; and written to the cache, as the folder may be read-only.
    key = cache_key(examples._fingerprint, examples.cache_files)
    return examples.map(
        rewrite,
        input_columns="pixel_values",
        features=examples.features,
        cache_file_name=str(cache_folder() / f"paths-{key}.arrow"),
        load_from_cache_file=False,
        desc=title,
    )


def _has_downloads(examples: Dataset) -> bool:
    opening = json.dumps(str(downloads_folder())).removesuffix('"')
    return pc.any(pc.match_substring(column(examples, "pixel_values", "media"), opening)).as_py()


def _adopted(path: str, partial: Path, folder: Path) -> str:
    """A download is copied into the dataset, which must outlive the cache."""
    if Path(path).parent != downloads_folder():
        return path
    inner = Path("downloads", Path(path).name)
    if not (partial / inner).exists():
        (partial / inner).parent.mkdir(exist_ok=True)
        shutil.copy(path, partial / inner)
    return str(folder / inner)


def _moved(path: str, old: str, new: str) -> str:
    """Look for a file where it lay relative to the dataset, and otherwise where it was."""
    original, moved = Path(path), Path(os.path.normpath(Path(new, os.path.relpath(path, old))))
    # A file of another size is a stranger with the same name.
    is_there = not original.exists() or (moved.exists() and moved.stat().st_size == original.stat().st_size)
    return str(moved) if is_there else path
