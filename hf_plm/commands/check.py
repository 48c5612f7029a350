"""`hf-plm check`: everything that is wrong with some data, without model weights."""

import json
from dataclasses import replace

from hf_plm.config.base import required
from hf_plm.config.commands import CheckConfig
from hf_plm.data.conversations import read_rows
from hf_plm.data.held_out_split import default_eval_split, held_out_sources, in_split
from hf_plm.errors import DataError
from hf_plm.models.configured import processor_for_reports
from hf_plm.objectives.registry import objective_named
from hf_plm.reports.console import print_check
from hf_plm.reports.summary import by_cause, check
from hf_plm.runs.settings import with_models_box_format
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.spec import parse_sources
from hf_plm.storage import JsonDict


def run(config: CheckConfig) -> int:
    config = with_models_box_format(config)
    report = _report(config, is_held_out=False)
    reports = [report]
    if config.eval_data is None and not config.eval_split and "rows" in report:
        config = config.with_defaults(eval_split=default_eval_split(config))
    if config.eval_data is not None or config.eval_split:
        held_out = _report(config, is_held_out=True)
        report["held_out"] = held_out
        reports.append(held_out | {"data": f"\n{held_out['data']}, held out"})
    if config.json:
        print(json.dumps(report, indent=2))
    else:
        for one in reports:
            print_check(one)
    return 1 if any(one["errors"] for one in reports) else 0


def _report(config: CheckConfig, is_held_out: bool) -> JsonDict:
    setting = "eval_data" if is_held_out and config.eval_data is not None else "data"
    try:
        sources = parse_sources(required(getattr(config, setting), setting), config.datasets_yaml)
        processor = processor_for_reports(config)
        options = ReadOptions.from_config(config, objective_named(config.objective).rows)
        options = options.asking_as(processor.task_defaults)
        if is_held_out:
            options = replace(options, split=None, teaches=False)
        own = held_out_sources(sources, config.eval_split, options) if is_held_out else in_split(sources, options)
        return check(read_rows(own, options), processor, options)
    except DataError as error:  # There is nothing to read.
        return {"data": ", ".join(config.as_dict()[setting]), "errors": by_cause([error])}
