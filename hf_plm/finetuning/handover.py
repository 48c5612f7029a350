"""The processor that a run saves: the one that it trains with, with defaults that suit its rows."""

from typing import NamedTuple

from datasets import Dataset, concatenate_datasets

from hf_plm.core.conversation import RowKind
from hf_plm.data.prepared import PromptReader, StaleSystemText, StoredRow, stored_rows
from hf_plm.errors import UsageError, quoted
from hf_plm.finetuning.data import ConversationData
from hf_plm.finetuning.remembered import remembering, with_shared_system
from hf_plm.finetuning.survey import Survey, survey_rows, survey_stream
from hf_plm.log import get_logger, say
from hf_plm.objectives.registry import objective_named
from hf_plm.processor import PLMProcessor
from hf_plm.training.context import TaskContext

logger = get_logger(__name__)


class Handover(NamedTuple):
    processor: PLMProcessor  # a copy, to be saved
    survey: Survey
    eval_rows: Dataset | None  # as that processor encodes them, so that the run reports what its folder gives


def hand_over(context: TaskContext, processor: PLMProcessor, data: ConversationData) -> Handover:
    """Training rows keep their tokens, as none of them uses a default that changes. So do stored fingerprints."""
    config, survey, eval_rows = data.config, Survey(), data.eval_rows
    if data.rows is not None:
        survey = survey_rows(data.rows, processor)
    elif data.stream:
        survey = survey_stream(data.stream, processor)

    aligns = objective_named(config.objective).rows is not RowKind.ANSWERS

    def to_save(start: PLMProcessor) -> PLMProcessor:
        return remembering(start, survey, data.rows, config.prompt, config.system, aligns)

    saved = to_save(with_shared_system(processor, survey))
    try:
        eval_rows = _held_out_rows(data, processor, saved)
    except StaleSystemText as error:
        if context.opening.checkpoint is None:
            raise UsageError(
                f"The training rows' system text, {quoted(survey.system)}, becomes the model's default, and "
                f"held-out rows that have none must get it too. But {error}"
            ) from None
        saved = to_save(processor)  # A run that has begun can no longer change those rows.
        logger.warning(
            "The system text %s will not be the saved model's default, as the prepared held-out rows hold another. "
            "Give it with each question, or open the processor with default_system set to it.",
            quoted(survey.system),
        )
    if config.rewards and (config.max_new_tokens or 0) > saved.task_defaults.max_new_tokens:
        saved.task_defaults = saved.task_defaults._replace(max_new_tokens=config.max_new_tokens or 0)
    if config.prompt is None and (own := processor.task_defaults.prompt) and own == saved.task_defaults.prompt:
        say(f"The model keeps its question, {quoted(own)}, which rows of its task are asked if they have none.")
    if survey.labels.classes and not survey.is_whole:
        say("The stream is too long to list all its classes. To choose among them, give the saved model classes.")
    return Handover(saved, survey, eval_rows)


def _held_out_rows(data: ConversationData, old: PLMProcessor, new: PLMProcessor) -> Dataset | None:
    """They are read again, because ids cannot tell a row that took a default from one that spells it out."""
    rows, reader, stale = data.eval_rows, PromptReader(old), set[int]()
    if rows is None:
        return None
    if (system := old.encoding_settings["system_text"]) != new.encoding_settings["system_text"]:
        stale = set(reader.rows_with_system(rows, system))
    if data.config.prompt is None and not data.config.eval_share and (prompt := new.task_defaults.prompt):
        survey = survey_rows(rows, old)
        stale = stale if survey.labels.template == prompt or survey.asks(prompt) else set(range(len(rows)))
    if not stale:
        return rows

    def content(row: StoredRow) -> tuple[object, ...]:
        return row.origin, row.media, reader.after_system(row.ids)  # Two sources may have the same origins.

    again = concatenate_datasets(data.read_held_out_sources(new))
    origins, places = {row.origin for row in stored_rows(rows)}, dict[object, int]()
    for index, row in enumerate(stored_rows(again), start=len(rows)):
        if row.origin in origins:
            places[content(row)] = places[row.origin, row.media] = places[row.origin] = index
    # With a text of another length, a row may be shortened otherwise, or be skipped, as `evaluate` will skip it.
    chosen = [
        places.get(content(row), places.get((row.origin, row.media), places.get(row.origin)))
        if index in stale
        else index
        for index, row in enumerate(stored_rows(rows))
    ]
    return concatenate_datasets([rows, again]).select([one for one in chosen if one is not None], keep_in_memory=True)
