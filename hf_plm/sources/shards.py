"""Any source as shards, each a file or dataset that yields the records of one split."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar
from uuid import uuid4

import fsspec
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict, load_from_disk

from hf_plm.cache import cache_key
from hf_plm.core.conversation import CONVERSATION_COLUMNS
from hf_plm.errors import DataError, first_few
from hf_plm.media.moved import moved_paths, places_for_media
from hf_plm.rows.row_formats import TEXT_COLUMNS
from hf_plm.rows.sentences import one_for_each_sentence
from hf_plm.sources.annotated.items import Splits, item_rows, version_of
from hf_plm.sources.annotated.layouts import folder_splits
from hf_plm.sources.annotated.yolo import described_splits, is_yaml
from hf_plm.sources.arrow import (
    dataset_fingerprint,
    dataset_rows,
    iterable_rows,
    listed_rows,
    media_paths,
    pandas_rows,
    with_class_names,
)
from hf_plm.sources.files import holds_rows, parts_of, read_file
from hf_plm.sources.folders import Listing, data_files_in, folder_content
from hf_plm.sources.hub_datasets import HubDataset
from hf_plm.sources.namesakes import telling_folders
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.shuffling import Shuffle, in_windows
from hf_plm.sources.spec import (
    DataSource,
    expand_listing,
    file_version,
    hub_name,
    is_prepared,
    is_saved_dataset,
    matching_paths,
    require_present,
    split_name,
)
from hf_plm.sources.splits import TRAIN, SplitFilter
from hf_plm.sources.text import KnownColumns, Record, file_errors
from hf_plm.sources.webdataset import sidecar_rows, tar_rows

_ENDLESS_ROWS_SEARCHED = 10_000  # for the splits of a stream that is no file
_TAR_MEMBER_NAMES = {"jpg", "jpeg", "png", "webp", "mp4", "txt", "json"}  # the columns that `datasets` makes of a tar

T = TypeVar("T")


class Read(Protocol):
    def __call__(self, known: KnownColumns, shuffle: Shuffle = None, /) -> Iterator[Record]: ...


class Shard(NamedTuple):
    """One file or dataset."""

    name: str
    media_root: Path
    version: str  # changes whenever the content may have
    read: Read
    size: int | None = None  # a file's bytes
    fetch: Callable[[str], str] | None = None  # brings a row's media file to this machine, and returns its path
    split: str = TRAIN  # that of a row which names none
    splits: Collection[str] = ()  # all of its source's that have files or folders of their own
    place: str = ""  # the full path of the file or folder that its origins name
    may_be_endless: bool = False
    read_all_splits: Read | None = None  # None if it may have no end, or cannot be read twice


def list_shards(
    sources: Sequence[DataSource], options: ReadOptions, streaming: bool = False, tells_apart: bool = True
) -> list[Shard]:
    """Media paths start at the source's own root, or else the options', or else the data file.

    With `tells_apart`, the origins of files that have one name also say which folder each is in.
    """
    shards = []
    for source in [
        one._replace(split=listed.split)
        for listed in sources
        for given in _each_path(listed)
        for one in expand_listing(given)
    ]:
        name = source.media_root or options.media_root
        root = Path(name).expanduser().resolve() if name else None
        if root and not root.is_dir():
            raise DataError("media_root is not a folder", "Check the path.", origin=str(name))
        own_options = replace(options, media_root=root, split=source.split or options.split)
        own = _shards_of(source, own_options, streaming)
        own = [shard._replace(media_root=root or shard.media_root) for shard in own]
        if TEXT_COLUMNS.isdisjoint(options.columns or ()):
            own = [shard._replace(read=partial(_read_each_sentence, shard.read)) for shard in own]
        own = _of_one_split(own, source.path, own_options, streaming)
        share, copies = math.modf(source.repeat)
        shards += own * int(copies)
        if share:
            shards += [_first_rows(shard, share) for shard in own]
    if not tells_apart:
        return shards
    others = tuple(dict.fromkeys(name for source in sources for name in source.others))
    folders = telling_folders([shard.place for shard in shards if shard.place], others)
    return [_within(shard, folders[shard.place]) if shard.place in folders else shard for shard in shards]


def _each_path(source: DataSource) -> list[DataSource]:
    data = source.data
    if isinstance(data, list | tuple) and data and all(isinstance(item, str | os.PathLike) for item in data):
        return [source._replace(data=item) for item in data]
    return [source]


def _read_each_sentence(read: Read, known: KnownColumns, shuffle: Shuffle = None) -> Iterator[Record]:
    for record in read(known, shuffle):
        if (rows := one_for_each_sentence(record.value)) is None:
            yield record
        else:
            yield from (Record(record.origin.within(f"sentence {n}"), row) for n, row in enumerate(rows, start=1))


def _of_one_split(shards: list[Shard], name: str | None, options: ReadOptions, streaming: bool) -> list[Shard]:
    if not shards:
        return []
    limit = _ENDLESS_ROWS_SEARCHED if streaming and shards[0].may_be_endless else None
    sample = partial(_read_all, shards, options.known_columns, limit)
    chosen = SplitFilter(name or shards[0].name, options.split, shards[0].split, options.split_columns, sample)
    return [
        shard._replace(
            read=partial(_read_filtered, shard.read, chosen),
            read_all_splits=None if shard.may_be_endless else shard.read,
        )
        for shard in shards
    ]


def _read_all(shards: list[Shard], known: KnownColumns, limit: int | None) -> Iterator[Record]:
    return islice((record for shard in shards for record in shard.read(known)), limit)


def _read_filtered(read: Read, chosen: SplitFilter, known: KnownColumns, shuffle: Shuffle = None) -> Iterator[Record]:
    return chosen(read(known, shuffle))


def _within(shard: Shard, folder: str) -> Shard:
    return shard._replace(version=f"{shard.version} {folder}", read=partial(_read_within, shard.read, folder))


def _read_within(read: Read, folder: str, known: KnownColumns, shuffle: Shuffle = None) -> Iterator[Record]:
    return (record._replace(origin=record.origin.within(folder)) for record in read(known, shuffle))


def _first_rows(shard: Shard, share: float) -> Shard:
    return shard._replace(version=f"{shard.version} {share}", read=partial(_read_share, shard.read, share))


def _read_share(read: Read, share: float, known: KnownColumns, shuffle: Shuffle = None) -> Iterator[Record]:
    records = islice(read(known), int(round(share * sum(1 for _ in read(known)), 6)))
    return records if shuffle is None else in_windows(records, shuffle)


def _shards_of(source: DataSource, options: ReadOptions, streaming: bool) -> list[Shard]:
    data = source.data
    if isinstance(data, Dataset | DatasetDict | IterableDataset | IterableDatasetDict):
        return _dataset_shards(data, "the dataset", None, options)
    if source.path is not None:
        return _named_shards(source.path, source.weight, options, streaming)
    if hasattr(data, "iterrows") and hasattr(data, "to_dict"):  # a pandas table
        data = pandas_rows(data)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise DataError(f"the data is a {type(data).__name__}", "Give a path, a Dataset or a list of rows.")
    if isinstance(data, Iterator) and not streaming:  # The search for its splits would use it up.
        data = list(data)
    read = partial(_read_rows, listed_rows, data, "the data")
    return [Shard("the data", Path.cwd(), uuid4().hex, read, may_be_endless=not isinstance(data, Sized))]


def _named_shards(name: str, weight: float | None, options: ReadOptions, streaming: bool) -> list[Shard]:
    path = Path(name).expanduser()
    if is_prepared(path):
        raise DataError("the folder is a prepared dataset", "Give the data that it was made from.", origin=name)
    place = os.path.abspath(path)  # noqa: PTH100
    if is_saved_dataset(path):
        shards = _dataset_shards(load_from_disk(path), name, path.resolve(), options)
        return [shard._replace(place=place) for shard in shards]
    require_present(name)
    if hub_name(name):
        dataset = HubDataset(name)
        if weight:
            dataset.require_no_subset_named(weight)
        split = _own_split(dataset, options, name)
        shards = _hub_shards(dataset, split, options, streaming)
        return [shard._replace(split=split, splits=list(dataset)) for shard in shards]
    has_rows = partial(holds_rows, encoding=options.encoding, known=options.known_columns)
    if is_yaml(path) and path.is_file():
        return [_annotated_shard(described_splits(path, options.encoding), name, path.parent, options)]
    if not path.is_dir():
        return _matching_shards(name, options, has_rows)
    listing = Listing.of(path)
    if not options.columns and (annotated := folder_splits(listing, options.encoding, has_rows)):
        return [_annotated_shard(annotated, name, path, options)]
    data_files, sidecars, split, splits = folder_content(listing, options.split, has_rows)
    if not sidecars:
        return [_file_shard(file, options, None)._replace(split=split, splits=splits) for file in data_files]
    version = cache_key([(media.name, *map(file_version, texts)) for media, *texts in sidecars])
    read = partial(_read_sidecars, sidecars, name, options.encoding)
    return [Shard(name, path.resolve(), version, read, split=split, splits=splits, place=place)]


def _annotated_shard(splits: Splits, name: str, folder: Path, options: ReadOptions) -> Shard:
    items, place = splits[split := _own_split(splits, options, name)](), os.path.abspath(Path(name).expanduser())  # noqa: PTH100
    read = partial(item_rows, items, name, folder)
    return Shard(name, folder.resolve(), version_of(items), read, split=split, splits=list(splits), place=place)


def _matching_shards(name: str, options: ReadOptions, has_rows: Callable[[Path], bool]) -> list[Shard]:
    paths = matching_paths(name)
    folders = [path for path in paths if path.is_dir() and "**" not in name]
    if unread := [str(one) for one in folders if any(map(has_rows, data_files_in(one)))]:
        raise DataError(
            f"it also matches folders that hold rows: {first_few(unread)}",
            "Write a glob that matches just files, as in 'data/**/*.jsonl', or give each folder.",
            cause="unread rows",
            origin=name,
        )
    files, split = [path for path in paths if path.is_file()], options.split or TRAIN
    if split != TRAIN and not all(split in parts_of(file, options.encoding, options.known_columns) for file in files):
        split = TRAIN
    return [_file_shard(file, options, options.split)._replace(split=split) for file in files]


def _file_shard(path: Path, options: ReadOptions, split: str | None) -> Shard:
    root, place = Path(options.media_root or path.parent.resolve()), os.path.abspath(path)  # noqa: PTH100
    read = partial(read_file, path, str(path), options.encoding, split, media_root=root)
    return Shard(str(path), root, file_version(path), read, path.stat().st_size, place=place)


def _own_split(splits: Mapping[str, object], options: ReadOptions, name: str) -> str:
    """The only one is taken whatever its name, as its rows may name others."""
    return str(next(iter(splits))) if len(splits) == 1 else split_name(splits, options.split, name)


def _dataset_shards(
    data: Dataset | IterableDataset | Mapping[str, Dataset | IterableDataset],
    name: str,
    folder: Path | None,
    options: ReadOptions,
) -> list[Shard]:
    """`folder` is where it was saved."""
    split, dataset = TRAIN, data
    if isinstance(data, Mapping):
        dataset = data[split := _own_split(data, options, name)]
    assert isinstance(dataset, Dataset | IterableDataset)
    # Two splits of one dataset must not give their rows the same origins.
    root, suffix = folder or Path.cwd(), "" if options.split in (None, TRAIN) else f" ({options.split})"
    if isinstance(dataset, IterableDataset):
        count = dataset.num_shards
        pieces = [dataset.shard(count, index) for index in range(count)] if count > 1 else [dataset]
        return [
            Shard(label, root, uuid4().hex, read, split=split, may_be_endless=True)
            for label, piece in zip(_shard_names(name, len(pieces)), pieces, strict=True)
            for read in [partial(_read_rows, iterable_rows, piece, label + suffix)]
        ]
    if {"input_ids", "labels", "pixel_values"} <= set(dataset.column_names):
        raise DataError("the dataset is tokenized already", "Give the data that it was made from.", origin=name)
    read = partial(_read_rows, dataset_rows, dataset, name + suffix)
    shard = Shard(name, root, dataset_fingerprint(dataset), read, split=split)
    shard = shard._replace(splits=list(data)) if isinstance(data, Mapping) else shard
    is_ours = set(CONVERSATION_COLUMNS) <= set(dataset.column_names)  # It holds absolute paths.
    if is_ours and (moved := moved_paths(media_paths(dataset), places_for_media(options.media_root, folder))):
        shard = shard._replace(version=cache_key(shard.version, moved), fetch=partial(_moved_path, moved))
    return [shard]


def _moved_path(moved: Mapping[str, str], path: str) -> str:
    return moved.get(path, path)


def _shard_names(name: str, count: int) -> list[str]:
    """A streamed run's checkpoints store them."""
    return [name] if count == 1 else [f"{name}, shard {index}" for index in range(count)]


def _hub_shards(dataset: HubDataset, split: str, options: ReadOptions, streaming: bool) -> list[Shard]:
    """Files are read as they are from disk, unless `datasets` must interpret them or can stream them."""
    urls = dataset.row_files(split)
    is_tar = dataset.kind == "webdataset"
    maps_members = is_tar and not _TAR_MEMBER_NAMES.isdisjoint((options.columns or {}).values())
    if not urls or maps_members or (streaming and dataset.kind == "parquet"):
        rows = dataset.stream(split) if streaming else dataset[split]
        return [shard._replace(place=dataset.name) for shard in _dataset_shards(rows, dataset.name, None, options)]
    snapshot = Path.cwd() if is_tar else dataset.snapshot_of(urls[0])
    return [
        Shard(
            name=name,
            media_root=(snapshot / dataset.locate(url)[1]).parent,
            version=url,  # It holds the revision.
            read=partial(_read_hub_file, dataset, url, options.encoding, streaming and is_tar),
            fetch=None if is_tar else partial(dataset.fetch_media, url, snapshot),
            place=f"{dataset.name}/{dataset.locate(url)[1]}",
            may_be_endless=True,  # or as good as, to download
        )
        for name, url in zip(_shard_names(dataset.name, len(urls)), urls, strict=True)
    ]


def _read_hub_file(
    dataset: HubDataset, url: str, encoding: str | None, streams_tar: bool, known: KnownColumns, shuffle: Shuffle = None
) -> Iterator[Record]:
    name = f"{dataset.name}/{dataset.locate(url)[1]}"
    if streams_tar:
        with file_errors(name), fsspec.open(url, compression="infer") as stream:
            yield from tar_rows(stream, name, encoding)
    else:
        for record in read_file(dataset.download(url), name, encoding, None, known, shuffle):
            yield record._replace(value=with_class_names(record.value, dataset.classes))


def _read_rows(
    reader: Callable[[T, str, Shuffle], Iterator[Record]], rows: T, name: str, _: KnownColumns, shuffle: Shuffle = None
) -> Iterator[Record]:
    return reader(rows, name, shuffle)


def _read_sidecars(
    groups: list[list[Path]], name: str, encoding: str | None, _: KnownColumns, shuffle: Shuffle = None
) -> Iterator[Record]:
    order = range(len(groups)) if shuffle is None else shuffle.permutation(len(groups)).tolist()
    with file_errors(name):
        yield from sidecar_rows(groups, order, name, encoding)
