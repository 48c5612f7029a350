"""The settings `prompt` and `system`, which serve the rows that have none."""

from collections.abc import Sequence

from hf_plm.core.annotation import CAPTION_FIELD, JSON_LABEL, NO_ANNOTATION, TEXT_LABEL, Annotation, LabelKind
from hf_plm.core.conversation import Conversation, Message
from hf_plm.errors import DataError, UsageError, quoted
from hf_plm.rows.answers import ALL_ANSWERS, ANSWERS
from hf_plm.rows.choices import OPTIONS_FIELD, OPTIONS_PROMPT
from hf_plm.rows.fields import Fields, UnusedKey, ignoring_hint, mapping_hint
from hf_plm.rows.json_labels import JSON_PROMPT, MEDIA_KEYS, is_json_label, label_in_text
from hf_plm.rows.labels import Label, asking_for, has_video, missing_caption, take_label
from hf_plm.rows.media import refuse_misplaced_media
from hf_plm.rows.row_formats import CAPTIONS, CHATS, PAIR_COLUMNS, QUESTIONS
from hf_plm.rows.unused import NAMES_QUESTION

_ASKING = (*CHATS, *QUESTIONS, "instruction", "prompt", "prefix")


def label_and_prompt(
    row: Fields, prompt: str | None, is_for: Sequence[str] | None, for_prompts: bool, media_root: str
) -> tuple[Label, str | None]:
    """A model's own prompt `is_for` some kinds of label. A row with another keeps its default, if it has one."""
    if is_for is not None and CAPTION_FIELD in (prompt or ""):
        sought = LabelKind.MOMENTS if has_video(row) else LabelKind.BOX
        prompt = prompt if sought in is_for else None
    label = take_label(row, prompt, for_prompts, media_root)
    if prompt is not None and is_for is not None and not _is_among(row, label, is_for):
        prompt = None
    return label, _prompt_for(row, prompt, label, for_prompts)


def _is_among(row: Fields, label: Label, kinds: Sequence[str]) -> bool:
    if kind := label.annotation.kind:  # A class's name is a text, too.
        return kind in kinds or (kind == LabelKind.CLASS and TEXT_LABEL in kinds)
    if is_caption(row):
        return TEXT_LABEL in kinds and bool(row.find(*MEDIA_KEYS))
    return JSON_LABEL in kinds or not _has_json_label(row)


def _has_json_label(row: Fields) -> bool:
    answer = row.peek(row.find(*ANSWERS) or "")
    return bool(row.find(*MEDIA_KEYS)) and (is_json_label(answer) or label_in_text(row, answer) is not None)


def _prompt_for(row: Fields, prompt: str | None, label: Label, for_prompts: bool) -> str | None:
    """What to ask of a row that asks nothing itself: the setting, or else the default for its kind of label."""
    if prompt is not None and OPTIONS_FIELD in prompt:
        row.put(OPTIONS_PROMPT, prompt, "prompt")
        row.take(OPTIONS_PROMPT)
        prompt = None
    if row.find(*_ASKING):
        return None
    if prompt is not None and CAPTION_FIELD in prompt and label.prompt is None:
        raise missing_caption(prompt, for_prompts)
    if label.prompt and (prompt is None or CAPTION_FIELD in prompt):
        return label.prompt
    return JSON_PROMPT if prompt is None and _has_json_label(row) else prompt


def question_about(is_video: bool, prompt: str | None, caption: str | None) -> tuple[str, Annotation]:
    """For an image or a video that has no row."""
    if caption is not None:
        return asking_for(caption, LabelKind.MOMENTS if is_video else LabelKind.BOX, prompt)
    if prompt is None:
        raise UsageError(
            "prompt is not set, and the model has none of its own. Give one; or caption, to find something; or, for a "
            "labelled dataset, the split to answer."
        )
    if CAPTION_FIELD in prompt:
        raise UsageError(f"The prompt {quoted(prompt)} takes a caption. Give what is to be found, as caption.")
    if OPTIONS_FIELD in prompt:
        raise UsageError(f"The prompt {quoted(prompt)} lays out a row's options. Give such rows, or another prompt.")
    return prompt, NO_ANNOTATION


def is_caption(row: Fields) -> bool:
    return bool(row.find(*CAPTIONS)) and not row.find(*ALL_ANSWERS, *PAIR_COLUMNS, "completion")


def require_prompt_to_serve(conversation: Conversation, prompt: str, unused: list[UnusedKey]) -> None:
    """The row may have a question under another name, or lack the media that the prompt is about."""
    for key in unused:
        is_question = key.name in CAPTIONS and str(key.value).rstrip().endswith("?")
        is_named_so = NAMES_QUESTION.fullmatch(key.name) and " " in str(key.value).strip()  # An id or a type has none.
        if isinstance(key.value, str) and not key.is_replaced and (is_question or is_named_so):
            raise DataError(
                f"the row would be asked {quoted(prompt)}, but {quoted(key.path)} holds {quoted(key.value)}",
                f"{mapping_hint('question', key.path)} {ignoring_hint(key.path)}",
                cause="missing text",
            )
    if not conversation.media and any(message.content == prompt for message in conversation.prompt_messages):
        raise DataError(
            f"the row would be asked {quoted(prompt)}, but has no image, video or context",
            f"Add one. {mapping_hint('image')}",
            cause="missing text",
        )


def with_system(conversation: Conversation, system: str | None) -> Conversation:
    def added(messages: tuple[Message, ...]) -> tuple[Message, ...]:
        if system is None or not messages or messages[0].role == "system":
            return messages
        refuse_misplaced_media(messages := (Message("system", system), *messages), conversation.media)
        return messages

    if rejected := conversation.rejected:
        rejected = rejected._replace(messages=added(rejected.messages))
    return conversation._replace(messages=added(conversation.messages), rejected=rejected)
