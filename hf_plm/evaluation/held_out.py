"""The rows that `evaluate` is given: some data or a run's share of it, and those with their images swapped."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, concatenate_datasets

from hf_plm.config.shared import CONVERSATION
from hf_plm.config.train import EvaluateConfig
from hf_plm.core.conversation import RowKind
from hf_plm.core.origin import Origin
from hf_plm.data.dataset import load_examples
from hf_plm.data.identities import IDENTITIES, identify
from hf_plm.data.leaks import are_trained_on, with_questions
from hf_plm.data.split import content_keys, fixed_sample, held_out_rows, linked_groups, split_groups
from hf_plm.errors import UsageError
from hf_plm.formats import Conventions
from hf_plm.generation.engine import Answer
from hf_plm.log import get_logger
from hf_plm.media.visuals import Visual
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import Example, Row
from hf_plm.run_folder import STATE_FILE, latest_checkpoint
from hf_plm.runs.ledger import earlier_rows_of, stored_rows_of
from hf_plm.runs.settings import stored_settings
from hf_plm.runs.state import StateKey, TrainingState
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.spec import DataSource, parse_sources
from hf_plm.sources.splits import TRAIN, normal_split

logger = get_logger(__name__)


class EvalRows(NamedTuple):
    examples: Dataset
    images: np.ndarray  # for each example, a number that those of one image share
    is_trained: np.ndarray  # whether the run trained on a row with its media and question
    groups: list[object] | None = None  # each one's value in the column `group_by`

    def take(self, rows: np.ndarray) -> "EvalRows":
        examples = self.examples if len(rows) == len(self.examples) else self.examples.select(rows, keep_in_memory=True)
        groups = self.groups and [self.groups[row] for row in rows]
        return EvalRows(examples, self.images[rows], self.is_trained[rows], groups)

    def parts(self) -> list["EvalRows"]:
        """Those that are held out, and then those that were trained on."""
        return [self.take(np.flatnonzero(mask)) for mask in (~self.is_trained, self.is_trained) if mask.any()]


def load_eval_rows(
    config: EvaluateConfig,
    sources: list[DataSource],
    processor: PLMProcessor,
    options: ReadOptions,
    rejects: Path,
    kind: RowKind,
) -> EvalRows:
    """They are identified as rows of that `kind`, as their run did."""
    datasets = [load_examples([source], processor, options, rejects).examples for source in sources]
    identities = pa.concat_tables([with_questions(identify(one, IDENTITIES[kind]), one, processor) for one in datasets])
    was_streamed = np.zeros(len(identities), bool)
    if "data" in config.given and config.media_root and "media_root" not in config.given:
        _require_one_place_for_media(Path(config.media_root).absolute(), sources, identities)
    if _names_rows(config) and config.run and not config.score_trained_rows:
        run = Path(config.run)
        if any(streamed := [_was_streamed(run, source, source.split or options.split) for source in sources]):
            was_streamed = np.repeat(streamed, list(map(len, datasets))) & ~_passed_over(run, identities)
    return choose_eval_rows(config, concatenate_datasets(datasets), identities, CONVERSATION, was_streamed)


def choose_eval_rows(
    config: EvaluateConfig, rows: Dataset, identities: pa.Table, task: str, was_streamed: np.ndarray | bool = False
) -> EvalRows:
    indices, is_trained = np.arange(len(rows)), np.zeros(len(rows), bool) | was_streamed
    if config.eval_share:
        indices = np.flatnonzero(_held_out(config, identities, task))
    elif config.run and not _names_rows(config):
        _require_the_runs_rows(config, identities)
    for training in trained_rows_of(Path(config.run), task) if config.run and not config.score_trained_rows else ():
        is_trained |= are_trained_on(identities, training, task == CONVERSATION)
    if not _names_rows(config) and not is_trained[indices].all():  # The run left them out of its own scores.
        indices = indices[~is_trained[indices]]
    indices = indices[fixed_sample(len(indices), config.max_eval_rows)]
    return EvalRows(rows, linked_groups(content_keys(identities)), is_trained).take(indices)


def _names_rows(config: EvaluateConfig) -> bool:
    """Whether they may be others than those that the run held out."""
    return "data" in config.given or ("split" in config.given and not config.eval_share)


def trained_rows_of(run: Path, task: str = CONVERSATION) -> list[pa.Table]:
    """The identities of the stored rows that a run of this task trained on, and those of the runs that led to it."""
    training = stored_rows_of(run, "training")
    if training is None or (settings := stored_settings(run)).get("task", CONVERSATION) != task:
        return []
    if not training:
        return earlier_rows_of(run)
    if share := settings.get("eval_share"):
        groups = split_groups(training, _conventions_of(run), task == CONVERSATION)
        held_out = held_out_rows(groups, share, settings.get("seed", 0))
        training = training.filter(~held_out)
    return [*earlier_rows_of(run), training.drop_columns("part")]


def _was_streamed(run: Path, source: DataSource, split: str | None) -> bool:
    """A stream keeps no record of its rows, so its sources are known by their paths, or a file's name and size."""
    settings, state = stored_settings(run), _state_of(run)
    if not (settings.get("streaming") and source.path and state):
        return False
    if normal_split(split or TRAIN) != normal_split(settings.get("split") or TRAIN):
        return False
    path = Path(source.path).expanduser().resolve()
    if path.is_file():
        return [path.name, path.stat().st_size] in state.fingerprints[StateKey.DATA]
    try:
        own = parse_sources(settings["data"], settings.get("datasets_yaml")) if settings.get("data") else []
    except UsageError:  # They are gone, or the run was started in another folder.
        return False
    return any(Path(one.path).expanduser().resolve() == path for one in own if one.path)


def _passed_over(run: Path, identities: pa.Table) -> np.ndarray:
    """A mask of the rows that a stream left out, because it held them out."""
    settings, held_out = stored_settings(run), stored_rows_of(run, "held-out")
    if not held_out or settings.get("score_trained_rows") or _conventions_of(run).scores_trained_rows:
        return np.zeros(len(identities), bool)
    for earlier in earlier_rows_of(run):
        held_out = held_out.filter(~are_trained_on(held_out, earlier))
    return are_trained_on(identities, held_out.take(fixed_sample(len(held_out), settings.get("max_eval_rows"))))


def _state_of(run: Path | None) -> TrainingState | None:
    folder = run and (run if (run / STATE_FILE).exists() else latest_checkpoint(run))
    return TrainingState.read(folder) if folder else None


def _conventions_of(run: Path | None) -> Conventions:
    return state.conventions if (state := _state_of(run)) else Conventions()


def _require_the_runs_rows(config: EvaluateConfig, identities: pa.Table) -> None:
    """A run stores the path as it was given, and from another working folder that may name another file."""
    stored = stored_rows_of(Path(config.run or ""), "held-out")
    if stored and not any(set(key(stored)) & set(key(identities)) for key in (_contents, _places)):
        raise UsageError(
            f"{config.as_dict()['data']} has none of the rows that the run in {config.run} held out. Go to the folder "
            "in which the run was started, or give data."
        )


def _require_one_place_for_media(root: Path, sources: list[DataSource], identities: pa.Table) -> None:
    """The run's `media_root` was for its own data, and other data may have files of the same names beside it."""
    folders = {path if path.is_dir() else path.parent for path in (Path(one.path) for one in sources if one.path)}
    for file in map(Path, pc.list_flatten(identities["files"]).unique().to_pylist()):
        for other in (folder / file.relative_to(root) for folder in folders if file.is_relative_to(root)):
            if other.is_file() and not filecmp.cmp(file, other, shallow=False):
                raise UsageError(
                    f"{file} is under the run's media_root, and another {other} lies beside the data. Give media_root, "
                    "to say which is meant."
                )


def _held_out(config: EvaluateConfig, identities: pa.Table, task: str) -> np.ndarray:
    run = Path(config.run) if config.run else None
    stored = stored_rows_of(run, "training") if run else None
    conventions = _conventions_of(run)
    if stored is None:
        return held_out_rows(
            split_groups(identities, conventions, task == CONVERSATION), config.eval_share, config.seed
        )

    # Split again, data that has changed since would put rows that were trained on among the held-out ones.
    groups = split_groups(stored, conventions, task == CONVERSATION)
    was_held_out = held_out_rows(groups, config.eval_share, config.seed)
    contents, contents_before = _contents(identities), _contents(stored)
    # Under another processor a row has other tokens, so it is known by its place, provided that no row has moved.
    if _places(identities) == _places(stored):
        known = set(contents_before)
        if all(now == before or now not in known for now, before in zip(contents, contents_before, strict=True)):
            return was_held_out
    wanted = set(compress(contents_before, was_held_out))
    missing = wanted - set(contents)
    if missing == wanted:
        raise UsageError(f"The data has none of the rows that the run in {run} held out. Give the data that it read.")
    if missing:
        example = stored["origin"][next(row for row, one in enumerate(contents_before) if one in missing)]
        logger.warning(
            "%d of the %d rows that the run held out are gone or changed, such as %s.",
            len(missing),
            len(wanted),
            example,
        )
    return np.array([one in wanted for one in contents])


def _contents(identities: pa.Table) -> list[tuple[int, ...]]:
    columns = (identities[name].to_pylist() for name in ("content", "digests"))
    return [(content, *digests) for content, digests in zip(*columns, strict=True)]


def _places(identities: pa.Table) -> list[tuple[object, ...]]:
    columns = (identities[name].to_pylist() for name in ("origin", "digests"))
    return [(Origin(origin).short, *digests[:1]) for origin, digests in zip(*columns, strict=True)]


class SwappedMedia(Sequence[Row]):
    """Each image or video is replaced by another, the same for all its rows. Rows without one stay as they are."""

    def __init__(self, examples: Sequence[Row], images: np.ndarray, has_media: np.ndarray) -> None:
        """`images` has the same number for the rows that share one."""
        rows = np.flatnonzero(has_media)
        distinct, first = np.unique(images[rows], return_index=True)
        if len(distinct) < 2:
            raise UsageError("swap_media needs rows with at least two different images or videos. Leave it out.")
        order = np.random.default_rng(0).permutation(len(distinct))  # Neighbours in a file are often alike.
        self._donors = dict(zip(distinct[order].tolist(), rows[first[np.roll(order, 1)]].tolist(), strict=True))
        self._examples, self._images = examples, images

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Row:  # type: ignore[override]
        example = Example.from_row(self._examples[index])
        if not example.visuals:
            return example.to_row()
        others = Example.from_row(self._examples[self._donors[self._images[index]]]).visuals
        visuals = [_in_place_of(own, others[number % len(others)]) for number, own in enumerate(example.visuals)]
        return replace(example, visuals=visuals).to_row()

    def with_own_media(self, answers: list[Answer]) -> list[Answer]:
        """To be scored. A function that looks at a row's image must judge by the true one."""
        own = (Example.from_row(self._examples[one.index]).visuals[: len(one.prompt.visuals)] for one in answers)
        return [
            one._replace(prompt=replace(one.prompt, visuals=visuals)) for one, visuals in zip(answers, own, strict=True)
        ]


def _in_place_of(own: Visual, other: Visual) -> Visual:
    """An image takes the other's grid, so that nothing changes but the pixels."""
    return other if other.frames else other._replace(grid=own.grid)
