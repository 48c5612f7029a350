"""`check`, `inspect` and `prepare`: the commands that need no model weights."""

import json
import logging
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from hf_plm.config import CheckConfig, DataConfig, InspectConfig, PrepareConfig
from hf_plm.conversation import conversations_in
from hf_plm.data.columns import column
from hf_plm.data.mixtures import Ingredient
from hf_plm.data.prepare import prepare_rows
from hf_plm.data.read import Rows, read_rows
from hf_plm.data.rejects import nothing_usable
from hf_plm.data.stored import save_prepared
from hf_plm.errors import DataError, UsageError
from hf_plm.folders import require_unused
from hf_plm.processor import PLMProcessor
from hf_plm.recipes.opening import open_examples, open_processor, open_tokenizer, read_options
from hf_plm.reports.check import by_cause, check
from hf_plm.reports.console import print_check, print_rows
from hf_plm.reports.histogram import histogram
from hf_plm.reports.page import render_page
from hf_plm.reports.rows import view_row

logger = logging.getLogger(__name__)

_STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ERRORS_SHOWN = 5


def run_check(config: CheckConfig) -> int:
    processor = _processor(config)
    try:
        report: dict[str, Any] = check(_rows(config), processor, config.num_proc)
    except DataError as error:  # There is nothing to read.
        report = {"data": _source(config), "errors": by_cause([error])}
    if config.json:
        print(json.dumps(report, indent=2))
    else:
        print_check(report)
    return int(bool(report["errors"]))


def run_inspect(config: InspectConfig) -> int:
    processor, rows = _processor(config), _rows(config)
    if not len(rows.dataset):
        raise nothing_usable(rows.name, rows.errors())
    numbers = pc.extract_regex(column(rows.dataset, "origin"), r", row (?P<row>\d+)").flatten()[0].cast("int64")
    first = pc.index(pc.greater_equal(numbers, config.start), True).as_py()
    if first < 0:
        raise UsageError(f"start is {config.start}, but {rows.name} has no readable row from there on. Lower it.")
    shown = rows.dataset[first : first + config.rows]
    views = [view_row(conversation, processor) for conversation in conversations_in(shown)]
    if not config.html:
        print_rows(views)
        if error := next(rows.errors(), None):
            logger.warning("Some rows cannot be read; hf-plm check lists them. The first is %s", error)
        return 0
    examples, summary, errors = prepare_rows(rows, processor, config.num_proc, skip=True)
    page = render_page(
        views,
        title=rows.name,
        summary=str(summary),
        settings={name: value for name, value in processor.settings.items() if not name.startswith("image_")},
        bins=histogram(column(examples, "length").to_numpy()),
        errors=list(islice(errors(), _ERRORS_SHOWN)),
    )
    Path(config.html).parent.mkdir(parents=True, exist_ok=True)
    Path(config.html).write_text(page, encoding="utf-8")
    print(f"Wrote {config.html}")
    return 0


def run_prepare(config: PrepareConfig) -> int:
    config.require("data", "output_dir")
    folder = Path(config.output_dir or "").expanduser()
    require_unused(folder)
    processor = open_processor(config)
    examples, summary, errors = open_examples(config, Ingredient(_source(config)), processor, None, quiet=True)
    save_prepared(examples, summary, errors(), processor, folder)
    print(f"{summary}. Saved in {folder}" + (", with the skipped rows in rejects.jsonl." if summary.skipped else "."))
    return 0


def _source(config: DataConfig) -> Any:
    return config.data[0] if isinstance(config.data, list) and len(config.data) == 1 else config.data


def _rows(config: DataConfig) -> Rows:
    return read_rows(_source(config), replace(read_options(config), past_broken_files=True), skip=True)


def _processor(config: DataConfig) -> PLMProcessor:
    """The model's processor; with no model, PLM's settings."""
    config.require("data")
    if config.model:
        return open_processor(config)
    if not config.tokenizer:
        logger.warning(
            "With no --model or --tokenizer, text is counted by the tokenizer of %s: lengths are a little off.",
            _STAND_IN,
        )
    return PLMProcessor(
        open_tokenizer(config.tokenizer or _STAND_IN),
        **{"conversation_format": "plm_sft", **config.processor_settings()},
    )
