"""`hf-plm prepare`: a dataset that `train` takes as it is."""

from pathlib import Path

from hf_plm.commands.configs import PrepareConfig
from hf_plm.config.base import required
from hf_plm.data.prepare import load_examples
from hf_plm.data.prepared_folder import save_prepared
from hf_plm.data.sources import ReadOptions, parse_sources
from hf_plm.errors import UsageError, escape
from hf_plm.tasks.loading import load_processor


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
    return 0
