"""`hf-plm prepare`: a dataset that `train` takes as it is."""

from pathlib import Path

from hf_plm.config.base import required
from hf_plm.config.commands import PrepareConfig
from hf_plm.data.dataset import count_pairs, pair_errors, read_examples
from hf_plm.data.held_out_split import PER_SOURCE, default_eval_split, in_split
from hf_plm.data.prepared import save_prepared
from hf_plm.errors import UsageError, plural
from hf_plm.log import get_logger, say
from hf_plm.models.configured import load_processor
from hf_plm.objectives.registry import objective_named
from hf_plm.processor.example import NO_PAIR
from hf_plm.runs.settings import with_models_box_format
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.spec import parse_sources

logger = get_logger(__name__)


def run(config: PrepareConfig) -> int:
    config = with_models_box_format(config)
    folder = Path(required(config.output_dir, "output_dir"))
    sources = parse_sources(required(config.data, "data"), config.datasets_yaml)
    if any(source.weight for source in sources):
        raise UsageError("A prepared dataset holds no weights. Prepare each source alone, and weigh them in train.")
    processor = load_processor(config)
    options = ReadOptions.from_config(config, objective_named(config.objective).rows)
    options = options.asking_as(processor.task_defaults)
    prepared = read_examples(in_split(sources, options), processor, options)
    save_prepared(prepared, processor, folder)
    rejects = ", with the skipped rows in rejects.jsonl" if prepared.summary.skipped else ""
    say(f"{prepared.summary}. Saved in {folder}{rejects}.")
    if split := default_eval_split(config):
        lacking = "the held-out splits. Prepare those" if split == PER_SOURCE else f"the split {split}. Prepare that"
        say(f"It lacks {lacking} with --split {split}, and give it to train as eval_data.")
    if pairs := count_pairs(prepared.examples):
        faults = [error for error in pair_errors(prepared.examples).values() if error.cause != NO_PAIR]
        say(f"{plural(pairs - len(faults), 'preference pair')}, of which both answers are saved.")
        if faults:
            logger.warning("%s can serve sft alone, such as %s", plural(len(faults), "other pair"), faults[0])
    return 0
