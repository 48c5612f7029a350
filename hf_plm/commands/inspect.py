"""`hf-plm inspect`: rows as the model will see them, without model weights."""

import logging
from itertools import islice
from pathlib import Path

import pyarrow.compute as pc

from hf_plm.config import InspectConfig
from hf_plm.conversation import conversations_in
from hf_plm.data.columns import column
from hf_plm.data.prepare import prepare_rows
from hf_plm.data.rejects import nothing_usable
from hf_plm.errors import UsageError
from hf_plm.reports.console import print_rows
from hf_plm.reports.histogram import histogram
from hf_plm.reports.page import render_page
from hf_plm.reports.rows import view_row
from hf_plm.tasks.loading import data_sources, processor_for_reports, rows_for_reports

logger = logging.getLogger(__name__)

_ERRORS_SHOWN = 5


def run(config: InspectConfig) -> int:
    mix = data_sources(config)
    processor, rows = processor_for_reports(config), rows_for_reports(config, mix)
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
