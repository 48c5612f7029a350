"""`read_conversations`: any source to a cached `Dataset` of conversations."""

import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import datasets
import pyarrow as pa
from datasets import Dataset
from filelock import FileLock

from hf_plm.conversation import Conversation
from hf_plm.data.cache import cache_folder, cache_key
from hf_plm.data.mixes import Ingredient
from hf_plm.data.notes import note, recording_notes
from hf_plm.data.outcomes import Outcome, ReadOptions, outcomes, parts_in
from hf_plm.data.rejects import Summary, nothing_usable, reject_line, rejects_in, skips, write_rejects
from hf_plm.data.schema import ROW_FEATURES, record_batch
from hf_plm.data.shards import Source
from hf_plm.data.sources import require_no_split
from hf_plm.errors import DataError
from hf_plm.run_folder import REJECTS
from hf_plm.storage import new_folder

logger = logging.getLogger(__name__)

_ROWS, _FACTS = "rows.arrow", "facts.json"
_ROWS_PER_WRITE, _BYTES_PER_WRITE = 4096, 2**24


class Rows(NamedTuple):
    """The usable rows of a source, and an account of the others."""

    dataset: Dataset
    name: str
    shapes: Counter[str]
    notes: tuple[str, ...] = ()
    rejects_file: Path | None = None

    def errors(self) -> Iterator[DataError]:
        return rejects_in(self.rejects_file) if self.rejects_file else iter(())


def read_conversations(
    source: Source,
    media_root: str | os.PathLike[str] | None = None,
    on_error: str = "raise",
    *,
    columns: Mapping[str, str] | None = None,
    split: str | None = None,
    allow_urls: bool = False,
    rejects: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Read a file, folder, glob, Hub dataset, `Dataset` or list of rows, in any known shape.

    Media paths are relative to `media_root`, or else to the data file. `columns` maps our column names to yours. The
    first bad row raises `DataError`; with `on_error="skip"`, bad rows go to the `rejects` file, which by default lies
    in the cache and is named in a warning.
    """
    rows = read_rows([Ingredient(source)], ReadOptions(media_root, columns, split, allow_urls), skips(on_error))
    if not len(rows.dataset):
        raise nothing_usable(rows.name, rows.errors())
    summary = Summary(len(rows.dataset), skipped=Counter(error.cause for error in rows.errors()))
    if rejects:
        write_rejects(Path(rejects), "read", rows.errors())
    if summary.skipped:
        logger.warning("%s: %s. The skipped rows are in %s", rows.name, summary, rejects or rows.rejects_file)
    return rows.dataset


def read_rows(mix: Sequence[Ingredient], options: ReadOptions, skip: bool) -> Rows:
    """The rows of all the sources, end to end."""
    source = mix[0].source
    if len(mix) == 1 and isinstance(source, Dataset) and set(Conversation._fields) <= set(source.column_names):
        require_no_split(options.split, "the dataset")
        return Rows(source, "the dataset", Counter())
    with recording_notes() as notes:
        parts = parts_in(mix, options)
    folder = cache_folder() / cache_key([(part.name, part.root, part.version) for part in parts], options)
    with FileLock(f"{folder}.lock"):
        # A download that failed last time may work now.
        if folder.exists() and any(error.cause == "failed download" for error in rejects_in(folder / REJECTS)):
            shutil.rmtree(folder)
        if not (was_cached := folder.exists()):
            _write(outcomes(parts, options), folder, skip)
    name = ", ".join(
        os.fspath(one.source) if isinstance(one.source, str | os.PathLike) else parts[0].name for one in mix
    )
    facts = json.loads((folder / _FACTS).read_text())
    for text in facts["notes"] if was_cached else ():
        note(text)
    dataset = Dataset.from_file(str(folder / _ROWS))
    rows = Rows(dataset, name, Counter(facts["shapes"]), (*notes, *facts["notes"]), folder / REJECTS)
    if not skip and (error := next(rows.errors(), None)):
        raise error
    return rows


def _write(results: Iterable[Outcome], folder: Path, skip: bool) -> None:
    shapes: Counter[str] = Counter()
    with (
        new_folder(folder) as partial,
        recording_notes() as notes,
        pa.ipc.new_stream(str(partial / _ROWS), ROW_FEATURES.arrow_schema) as writer,
        (partial / REJECTS).open("w", encoding="utf-8") as rejects,
    ):
        waiting: list[Conversation] = []
        size = 0
        for result in datasets.utils.tqdm(results, desc="Reading", unit=" rows", delay=1):
            if isinstance(result, DataError):
                if not skip:
                    raise result
                rejects.write(reject_line(result, "read"))
                continue
            shape, conversation = result
            shapes[shape] += 1
            waiting.append(conversation)
            size += sum([len(message.content) for message in conversation.messages])
            size += sum([len(media.data or b"") for media in conversation.media])
            if len(waiting) == _ROWS_PER_WRITE or size > _BYTES_PER_WRITE:
                writer.write_batch(record_batch(waiting))
                waiting, size = [], 0
        writer.write_batch(record_batch(waiting))
        (partial / _FACTS).write_text(json.dumps({"shapes": shapes, "notes": notes}))
