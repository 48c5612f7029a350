"""Recognising the same data again, for a resumed run."""

from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset


def columns_digest(rows: Dataset | None, *names: str) -> str:
    """A digest of the values in these columns, or in fields named as `column.field`.

    Checkpoints store it, so it may not change. It stays the same when the files that the values name move to another
    folder, and whatever width the integers are stored in.
    """
    digests: defaultdict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
    columns = sorted({name.partition(".")[0] for name in names})
    for batch in rows.select_columns(columns).with_format("arrow").iter(256) if rows else ():
        flat = batch.flatten()
        for leaf in flat.column_names:
            if leaf in names or leaf.partition(".")[0] in names:
                digests[leaf].update(_as_bytes(flat[leaf]))
    return xxhash.xxh3_64_hexdigest(b"".join(digests[leaf].digest() for leaf in sorted(digests)))


def _as_bytes(values: pa.ChunkedArray) -> bytes:
    if pa.types.is_list(values.type):
        return _as_bytes(pc.list_flatten(values))
    if pa.types.is_integer(values.type):
        return values.cast(pa.int64()).to_numpy().tobytes()
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        folders = r'[^"]*/'  # of a bare path, or of one in JSON
        values = pc.replace_substring_regex(values, folders, "").cast(pa.large_binary())
    return b"".join(values.drop_null().to_pylist())
