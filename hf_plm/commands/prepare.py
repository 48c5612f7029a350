"""`hf-plm prepare`: a dataset that `train` takes as it is."""

from pathlib import Path

from hf_plm.config import PrepareConfig
from hf_plm.data.prepared_folder import save_prepared
from hf_plm.errors import UsageError
from hf_plm.tasks.loading import data_sources, open_examples, open_processor


def run(config: PrepareConfig) -> int:
    folder = Path(config.required("output_dir"))
    mix = data_sources(config)
    if any(one.weight for one in mix):
        raise UsageError("A prepared dataset holds no weights. Prepare each source alone, and weigh them in train.")
    processor = open_processor(config)
    prepared = open_examples(config, mix, processor, None, quiet=True)
    save_prepared(prepared, processor, folder)
    rejects = ", with the skipped rows in rejects.jsonl" if prepared.summary.skipped else ""
    print(f"{prepared.summary}. Saved in {folder}{rejects}.")
    return 0
