"""`hf-plm prepare`: a dataset that `train` takes as it is."""

import logging
from pathlib import Path

from hf_plm.commands.configs import PrepareConfig
from hf_plm.config.base import required
from hf_plm.data.options import ReadOptions
from hf_plm.data.pairs import count_pairs, pair_errors
from hf_plm.data.prepare import load_examples
from hf_plm.data.prepared_folder import save_prepared
from hf_plm.data.sources import parse_sources
from hf_plm.errors import UsageError, escape, plural
from hf_plm.processor.pairs import NO_PAIR
from hf_plm.tasks.loading import load_processor

logger = logging.getLogger(__name__)


def run(config: PrepareConfig) -> int:
    folder = Path(required(config.output_dir, "output_dir"))
    sources = parse_sources(required(config.data, "data"), config.datasets_yaml)
    if any(source.weight for source in sources):
        raise UsageError("A prepared dataset holds no weights. Prepare each source alone, and weigh them in train.")
    processor = load_processor(config)
    prepared = load_examples(sources, processor, ReadOptions.from_config(config), quiet=True)
    save_prepared(prepared, processor, folder)
    rejects = ", with the skipped rows in rejects.jsonl" if prepared.summary.skipped else ""
    print(escape(f"{prepared.summary}. Saved in {folder}{rejects}."))
    if pairs := count_pairs(prepared.examples):
        faults = [error for error in pair_errors(prepared.examples).values() if error.cause != NO_PAIR]
        print(f"{plural(pairs - len(faults), 'preference pair')}, of which both answers are saved.")
        if faults:
            logger.warning("%s can serve sft alone, such as %s", plural(len(faults), "other pair"), faults[0])
    return 0
