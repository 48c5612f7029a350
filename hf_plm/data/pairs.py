"""Which of a dataset's examples are usable preference pairs."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

import numpy as np
from datasets import Dataset

from hf_plm.data.columns import column
from hf_plm.data.rejects import Prepared, Summary
from hf_plm.errors import DataError
from hf_plm.processor.example import MEDIA_COLUMN, PAIR_COLUMN
from hf_plm.processor.pairs import no_pair_error


def count_pairs(examples: Dataset) -> int:
    """Those that are not usable too."""
    return len(examples) - column(examples, PAIR_COLUMN).null_count if PAIR_COLUMN in examples.column_names else 0


def pair_errors(examples: Dataset) -> dict[int, DataError]:
    """By the row's index. A row with no rejected side has one too."""
    origins = column(examples, f"{MEDIA_COLUMN}.origin")
    if PAIR_COLUMN not in examples.column_names:
        return {index: no_pair_error().at(origin) for index, origin in enumerate(origins.to_pylist())}
    stored = column(examples, f"{PAIR_COLUMN}.error")
    is_bad = column(examples, f"{PAIR_COLUMN}.pair_length").is_null().to_numpy() | stored.is_valid().to_numpy()
    errors = {}
    for index in np.flatnonzero(is_bad).tolist():
        text = stored[index].as_py()
        errors[index] = (DataError.from_json(text) if text else no_pair_error()).at(origins[index].as_py())
    return errors


def usable_pairs(prepared: Prepared, skip: bool) -> Prepared:
    errors = pair_errors(prepared.examples)
    if not errors:
        return prepared
    if not skip:
        raise next(iter(errors.values()))
    kept = np.setdiff1d(np.arange(len(prepared.examples)), list(errors))
    examples = prepared.examples.select(kept, keep_in_memory=True)
    shortened = Counter(column(examples, "shortened").to_pylist())
    skipped = prepared.summary.skipped + Counter(error.cause for error in errors.values())

    def all_errors() -> Iterator[DataError]:
        return chain(prepared.errors(), errors.values())

    return Prepared(examples, Summary(shortened.pop("", 0), shortened, skipped), all_errors)
