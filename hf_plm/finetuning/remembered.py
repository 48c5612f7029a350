"""What a saved processor remembers of the training rows, so that new media are asked about and cut as those were."""

from dataclasses import replace

from datasets import Dataset

from hf_plm.core.annotation import NO_TASK, LabelKind, TaskDefaults
from hf_plm.data.prepared import PromptReader
from hf_plm.evaluation.scorers import room_for
from hf_plm.finetuning.stock_processor import closest_stock_settings
from hf_plm.finetuning.survey import Survey
from hf_plm.processor import PLMProcessor


def with_shared_system(processor: PLMProcessor, survey: Survey) -> PLMProcessor:
    """The system text that all the rows open with becomes the default."""
    if survey.system in (None, processor.encoding_settings["system_text"]):
        return processor
    return processor.with_settings({"tokenizer": processor.tokenizer.with_default_system(survey.system)})


def remembering(
    processor: PLMProcessor,
    survey: Survey,
    rows: Dataset | None,
    prompt: str | None,
    system: str | None,
    aligns: bool = False,
) -> PLMProcessor:
    """A copy that asks and cuts as the rows did. `prompt` and `system` are the settings that they were read with."""
    earlier = processor.task_defaults
    system = earlier.system if system is None else system
    is_needed = system is not None and system != processor.encoding_settings["system_text"]
    if is_needed and rows is not None:  # Prepared rows took no setting.
        is_needed = bool(PromptReader(processor).rows_with_system(rows, system))
    room = min(room_for(survey.longest_answer), processor.max_length)
    saved = processor.with_stock_settings(closest_stock_settings(processor, survey)).vouching()
    saved.task_defaults = _task(earlier, survey, prompt, aligns)._replace(
        system=system if is_needed else None, max_new_tokens=max(earlier.max_new_tokens, room)
    )
    return saved


def _task(earlier: TaskDefaults, survey: Survey, given: str | None, aligns: bool) -> TaskDefaults:
    """A model keeps its task through pairs, prompts and mixtures. Only rows of one other task replace it."""
    labels = survey.labels
    if survey.is_of_captions and given is None and not (aligns or labels.kind):
        return NO_TASK
    # A setting says more than the rows' ids, such as where the image stands. But prepared rows did not take it.
    used = (one for one in (given, earlier.prompt) if survey.asks(one))
    prompt = labels.template or next(used, None) or survey.shared_question or given
    if aligns and (earlier.kind, labels.kind) == (LabelKind.OPEN, LabelKind.OPTIONS):  # It goes on reasoning.
        labels = replace(labels, kinds={earlier.kind})
    is_mixture = len(labels.kinds) > 1 and prompt == earlier.prompt
    if not labels.kind and (prompt is None or is_mixture or (aligns and earlier.kind)):
        task = earlier._replace(prompt=earlier.prompt if given is None else given)
        labels = replace(labels, classes={*labels.classes, *earlier.classes})
    elif prompt is None and labels.kind == earlier.kind:
        task = earlier
    else:
        asked = {*labels.kinds, *survey.plain_labels, *(earlier.also_for if prompt == earlier.prompt else ())}
        task = TaskDefaults(
            prompt, kind=labels.kind, also_for=tuple(sorted(asked - {labels.kind, ""})) if prompt else ()
        )
    lacks_classes = survey.labels.classes and not survey.is_whole  # To choose among only some would be wrong.
    return task._replace(classes=() if lacks_classes else tuple(labels.classes_beside(earlier.classes)))
