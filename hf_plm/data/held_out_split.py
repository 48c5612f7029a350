"""The split that a dataset of labels holds out, so that nobody has to name it."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice

from hf_plm.cache import record_warnings
from hf_plm.config.commands import CheckConfig, PrepareConfig
from hf_plm.config.train import EvaluateConfig, TrainConfig
from hf_plm.core.annotation import NO_TASK
from hf_plm.core.conversation import RowKind
from hf_plm.data.conversations import RecordParser
from hf_plm.errors import DataError
from hf_plm.log import get_logger
from hf_plm.processor.folder import task_defaults_in
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.shards import list_shards
from hf_plm.sources.spec import parse_sources
from hf_plm.sources.splits import HELD_OUT_SPLITS, TRAIN

logger = get_logger(__name__)

_ROWS_LOOKED_AT = 8


def held_out_split(
    config: CheckConfig | PrepareConfig | EvaluateConfig | TrainConfig, setting: str = "data"
) -> str | None:
    """None if `split` is set, and for rows with questions of their own, whose other splits are often for other ends."""
    if (data := getattr(config, setting)) is None or (config.split and setting == "data"):
        return None
    sources = parse_sources(data, config.datasets_yaml)
    if not (sources[0].path or isinstance(sources[0].data, dict)):
        return None
    options = replace(ReadOptions.from_config(config, RowKind.ANSWERS), split=None)

    def has_labels(split: str | None) -> bool:
        own = replace(options, split=split).asking_as(task_defaults_in(config.model) if config.model else NO_TASK)
        of_sources = (RecordParser(own).parse_shards(list_shards([one], own, streaming=True)) for one in sources)
        rows = (row for source in of_sources for row in islice(source, _ROWS_LOOKED_AT))
        return any(not isinstance(row, DataError) and row.is_label for row in rows)

    with record_warnings(quiet=True), suppress(DataError):  # Both come again when the rows are read.
        of_each = [
            {name for shard in list_shards([one], options, streaming=True) for name in shard.splits} for one in sources
        ]
        candidates = [name for name in HELD_OUT_SPLITS if all({name, TRAIN} <= splits for splits in of_each)]
        for split in candidates:
            try:
                if has_labels(split):
                    return split
            except DataError:
                if has_labels(TRAIN):
                    return split
        if candidates and has_labels(TRAIN):
            logger.warning("No labels were found for the split %s, so none is held out.", candidates[0])
        elif any(TRAIN in splits and splits & {*HELD_OUT_SPLITS} for splits in of_each) and has_labels(None):
            logger.warning("The sources have no held-out split of one name, so their train splits alone are read.")
    return None
