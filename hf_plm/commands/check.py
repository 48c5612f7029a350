"""`hf-plm check`: everything that is wrong with some data, without model weights."""

import json
from typing import Any

from hf_plm.config import CheckConfig
from hf_plm.errors import DataError
from hf_plm.reports.check import by_cause, check
from hf_plm.reports.console import print_check
from hf_plm.tasks.loading import data_sources, processor_for_reports, rows_for_reports


def run(config: CheckConfig) -> int:
    try:
        mix = data_sources(config)
        processor = processor_for_reports(config)
        report: dict[str, Any] = check(rows_for_reports(config, mix), processor, config.num_proc)
    except DataError as error:  # There is nothing to read.
        report = {"data": ", ".join(config.data), "errors": by_cause([error])}
    if config.json:
        print(json.dumps(report, indent=2))
    else:
        print_check(report)
    return int(bool(report["errors"]))
