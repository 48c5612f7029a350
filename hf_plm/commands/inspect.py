"""`hf-plm inspect`: rows as the model will see them, without model weights."""

from itertools import islice

from hf_plm.config.base import required
from hf_plm.config.commands import InspectConfig
from hf_plm.core.conversation import conversations_in
from hf_plm.data.conversations import read_rows, warn_of_unused_keys
from hf_plm.data.dataset import encode_rows
from hf_plm.data.held_out_split import in_split
from hf_plm.data.rejects import nothing_usable
from hf_plm.errors import UsageError
from hf_plm.log import get_logger, say
from hf_plm.models.configured import processor_for_reports
from hf_plm.objectives.registry import objective_named
from hf_plm.outputs import OutputFile
from hf_plm.reports.console import print_rows
from hf_plm.reports.page import render_page
from hf_plm.reports.rows import view_row
from hf_plm.reports.summary import histogram
from hf_plm.runs.settings import with_models_box_format
from hf_plm.sources.arrow import column
from hf_plm.sources.options import ReadOptions
from hf_plm.sources.spec import parse_sources

logger = get_logger(__name__)

_ERRORS_SHOWN = 5
_PAGE = "a page that inspect wrote"


def run(config: InspectConfig) -> int:
    config = with_models_box_format(config)
    sources = parse_sources(required(config.data, "data"), config.datasets_yaml)
    output = OutputFile("html", config.html, config) if config.html else None
    if output:
        output.require_free_for(_PAGE)
    processor = processor_for_reports(config)
    options = ReadOptions.from_config(config, objective_named(config.objective).rows)
    options = options.asking_as(processor.task_defaults)
    rows = read_rows(in_split(sources, options), options)
    if not len(rows.dataset):
        raise nothing_usable(rows.name, rows.errors())
    warn_of_unused_keys(rows)
    from_start = rows.numbers() >= config.start
    if not from_start.any():
        raise UsageError(f"start is {config.start}, but {rows.name} has no readable row from there on. Lower it.")
    first = int(from_start.argmax())
    shown = rows.dataset[first : first + config.rows]
    views = [view for conversation in conversations_in(shown) for view in view_row(conversation, processor, options)]
    if not output:
        print_rows(views)
        if error := next(rows.errors(), None):
            logger.warning("Some rows cannot be read; hf-plm check lists them. The first is %s", error)
        return 0
    examples, summary, errors = encode_rows(rows, processor, options)
    page = render_page(
        views,
        title=rows.name,
        summary=str(summary),
        settings={name: value for name, value in processor.settings.items() if not name.startswith("image_")},
        bins=histogram(column(examples, "length").to_numpy()),
        errors=list(islice(errors(), _ERRORS_SHOWN)),
    )
    output.write(page.encode(), _PAGE)
    say(f"Wrote {config.html}")
    return 0
