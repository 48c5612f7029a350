"""The rows that `evaluate` is given: all of some data, or the share of it that a run held out."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from hf_plm.config import EvaluateConfig
from hf_plm.data.identities import identify
from hf_plm.data.prepare import load_examples
from hf_plm.data.sources import DataSource, ReadOptions
from hf_plm.data.split import content_keys, fixed_sample, held_out_rows, linked_groups, path_keys
from hf_plm.errors import UsageError, short_origin
from hf_plm.processor import PLMProcessor
from hf_plm.run_folder import STATE_FILE, latest_checkpoint
from hf_plm.tasks.conversation.identity import answer_identity
from hf_plm.tasks.ledger import stored_training_rows
from hf_plm.training.state import TrainingState

logger = logging.getLogger(__name__)


def load_eval_rows(
    config: EvaluateConfig,
    sources: list[DataSource],
    processor: PLMProcessor,
    options: ReadOptions,
    rejects: Path,
    quiet: bool,
) -> tuple[Dataset, np.ndarray]:
    """The examples, and for each a number that the rows of one picture share."""
    datasets = [load_examples([source], processor, options, rejects, quiet).examples for source in sources]
    identities = pa.concat_tables([identify(dataset, answer_identity) for dataset in datasets])
    rows, pictures = concatenate_datasets(datasets), linked_groups(content_keys(identities))
    indices = np.arange(len(rows))
    if config.eval_share:
        indices = np.flatnonzero(_held_out(config, identities, pictures, quiet))
    indices = indices[fixed_sample(len(indices), config.max_eval_rows)]
    return rows if len(indices) == len(rows) else rows.select(indices, keep_in_memory=True), pictures[indices]


def _held_out(config: EvaluateConfig, identities: pa.Table, pictures: np.ndarray, quiet: bool) -> np.ndarray:
    run = Path(config.run) if config.run else None
    stored = stored_training_rows(run) if run else None
    began_in_release_1 = bool(run and _began_in_release_1(run))
    if stored is None:
        groups = linked_groups(path_keys(identities)) if began_in_release_1 else pictures
        return held_out_rows(groups, config.eval_share, config.seed)
    # Split again, data that has changed since would put rows that were trained on among the held-out ones.
    groups = linked_groups((path_keys if began_in_release_1 else content_keys)(stored))
    wanted = set(_keys(stored.filter(held_out_rows(groups, config.eval_share, config.seed))))
    keys = _keys(identities)
    missing = wanted - set(keys)
    if missing == wanted:
        raise UsageError(f"The data has none of the rows that the run in {run} held out. Give the data that it read.")
    if missing and not quiet:
        logger.warning(
            "%d of the %d rows that the run held out are gone or changed, such as %s.",
            len(missing),
            len(wanted),
            min(missing)[0],
        )
    return np.array([key in wanted for key in keys])


def _keys(identities: pa.Table) -> list[tuple[str, frozenset[int]]]:
    """A row is known by its place and its first picture, which stay the same under another processor."""
    columns = (identities[name].to_pylist() for name in ("origin", "digests"))
    return [(short_origin(origin), frozenset(digests[:1])) for origin, digests in zip(*columns, strict=True)]


def _began_in_release_1(run: Path) -> bool:
    folder = run if (run / STATE_FILE).exists() else latest_checkpoint(run)
    return folder is not None and TrainingState.read(folder).began_in_release == 1
