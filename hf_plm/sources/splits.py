"""Which rows are of the split that is wanted: by the name of their file or sheet, and by their column `split`."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hf_plm.cache import warn_about_source
from hf_plm.errors import DataError, quoted
from hf_plm.rows.fields import ignoring_hint, is_missing, normalize_key
from hf_plm.sources.text import Record

SPLIT_COLUMN, TRAIN = "split", "train"
HELD_OUT_SPLITS = ("validation", "val", "valid", "dev", "test", "testing")  # in the order in which they are chosen
OTHER_SPLIT_COLUMNS = ("data_split", "set")  # These count only where they hold a usual name of a split.

_SPLIT = re.compile(r"(?<![a-z])(train|training|test|testing|validation|valid|val|dev|eval)(?:set|data)?(?![a-z])")
_HELD_OUT = re.compile(r"test|val|dev|hold|held", re.IGNORECASE)  # also in `minival` and `testA`
_SAME_AS = {"val": "validation", "valid": "validation", "testing": "test"}
_MAX_NAMES, _ROWS_SEARCHED = 20, 1000


def split_named_in(text: str) -> str | None:
    """The last one, as in `test` for `train/test-01.jsonl`."""
    names = _SPLIT.findall(text.lower())
    return normal_split(names[-1]) if names else None


def normal_split(name: str) -> str:
    name = name.strip().lower()
    return TRAIN if name == "training" else name


def names_split(key: object, value: object) -> bool:
    name = normalize_key(key)
    return name == SPLIT_COLUMN or (name in OTHER_SPLIT_COLUMNS and bool(_SPLIT.fullmatch(str(value).strip().lower())))


def splits_in_column(records: Iterable[Record], columns: Collection[str]) -> set[str]:
    """If the first rows name none, the others are not read."""
    splits = set[str | None]()
    for number, record in enumerate(records):
        if number == _ROWS_SEARCHED and not any(splits):
            break
        if not isinstance(record.value, DataError):
            splits.add(_split_of(record, columns))
    return {name or TRAIN for name in splits}


def _split_of(record: Record, columns: Collection[str]) -> str | None:
    found = {
        name: str(value).strip()
        for key, value in (record.value.items() if isinstance(record.value, dict) else ())
        if (name := normalize_key(key)) in columns and not is_missing(value) and names_split(key, value)
    }
    return next((found[name] for name in columns if found.get(name)), None)


@dataclass
class SplitFilter:
    """For all the files of one source, as each may hold a single split. A row that names none is of `home`."""

    name: str
    asked: str | None
    home: str  # the split that the files as a whole are of
    columns: Collection[str]  # those that may name a row's split, in order
    sample: Callable[[], Iterable[Record]]  # the source's rows, from the start

    def __post_init__(self) -> None:
        if self.asked == self.home and not split_named_in(self.home):  # It chose a sheet, say, and not a split.
            self.asked, self.home = None, TRAIN

    def __call__(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            split = _split_of(record, self.columns)
            # The source is searched only once a row is in doubt, so most files give their first row at once.
            if isinstance(record.value, DataError) or self._is_wanted(split):
                yield record
            elif isinstance(self._takes_all, DataError):
                raise self._takes_all
            elif self._takes_all:
                yield record
            elif self.asked is None and not _HELD_OUT.search(split or ""):
                problem = f"split is {quoted(split)}, which is neither train nor a usual name for held-out rows"
                remedy = "Correct it or, to leave such rows out, set split to train."
                yield record._replace(value=DataError(problem, remedy, cause="unknown split"))

    def _is_wanted(self, split: str | None) -> bool:
        wanted = normal_split(self.asked or TRAIN)
        if split is None:
            return self.asked is None or wanted == normal_split(self.home)
        # Karpathy's `restval` is the part of COCO's validation images that is trained on.
        is_training = split_named_in(split) == TRAIN or normal_split(split) == "restval"
        own = normal_split(split)
        return _SAME_AS.get(wanted, wanted) == _SAME_AS.get(own, own) or (wanted == TRAIN and is_training)

    @cached_property
    def _takes_all(self) -> bool | DataError:
        """Whether the source has just one split, under another name; an error if it lacks the one that is wanted."""
        names: dict[str | None, None] = {}
        for record in self.sample():
            if isinstance(record.value, DataError):  # Its split is unknown.
                continue
            if self._is_wanted(split := _split_of(record, self.columns)):
                if self.asked is None:
                    warn_about_source(
                        f"{self.name}: the column split names several splits, of which train is read. Set split for "
                        "another."
                    )
                return False
            if len(names) < _MAX_NAMES:
                names[split] = None
        found = [name or self.home for name in names]
        if list(names) in ([], [None]):
            problem = "it has no splits" if self.home == TRAIN else f"its only split is {self.home!r}"
            remedy = "Name that split's own file."
            return DataError(f"{problem}, so none named {self.asked!r}", remedy, origin=self.name)
        if len(set(map(normal_split, found))) == 1 and (self.asked is None or self.asked == self.home != TRAIN):
            return True
        return DataError(
            f"the column split holds {quoted(found)}, and no {self.asked or TRAIN!r}",
            f"Set split to one of those. To read all the rows, ignore the column. {ignoring_hint(SPLIT_COLUMN)}",
            origin=self.name,
        )
