"""Recognising the same data again, for a resumed run."""

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset


def columns_digest(rows: Dataset | None, *names: str) -> str:
    """A digest of the columns' values, which stays the same when the files that they name move to another folder."""
    digest = xxhash.xxh3_64()

    def add(values: pa.ChunkedArray) -> None:
        if pa.types.is_struct(values.type):
            for field, child in zip(values.type, values.flatten(), strict=True):
                if field.name not in ("origin", "prefix"):  # They depend on the folder.
                    add(child)
        elif pa.types.is_list(values.type):
            add(pc.list_flatten(values))
        elif pa.types.is_integer(values.type):
            digest.update(values.to_numpy().tobytes())
        else:
            if pa.types.is_string(values.type):
                values = pc.replace_substring_regex(values, r'[^"]*/', "").cast(pa.binary())
            digest.update(b"".join(values.drop_null().to_pylist()))

    for batch in rows.select_columns(list(names)).with_format("arrow").iter(256) if rows else ():
        for values in batch.columns:
            add(values)
    return digest.hexdigest()
