"""Labels that are no text: a class, objects, a caption's box, or moments. Each becomes a question and an answer."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from hf_plm.core.annotation import CAPTION_FIELD, NO_ANNOTATION, Annotation, LabelKind, class_name
from hf_plm.errors import DataError, bad_value, quoted
from hf_plm.rows.answers import ALL_ANSWERS
from hf_plm.rows.choices import ANSWER_TEXT
from hf_plm.rows.fields import Fields, as_list, as_number, as_text, mapping_flag, mapping_hint, parse_cell_if_valid
from hf_plm.rows.json_labels import MEDIA_KEYS
from hf_plm.rows.media import MEDIA_COLUMNS, kind_of
from hf_plm.rows.objects import lists_objects, objects_as_answer, take_image_id
from hf_plm.rows.paths import video_named
from hf_plm.rows.row_formats import CAPTIONS, CHATS, PAIR_COLUMNS, TEXT_COLUMNS

CLASS_PROMPT = "Which class is this?"
OBJECTS_PROMPT = "List each object with its box."
# PLM was trained on these words. The `Encoder` fills in the frames, once it has chosen them.
BOX_PROMPT = (
    "Provide a bounding box of the region this sentence describes: '{caption}'.\nUse the format [x1, y1, x2, y2]."
)
_WHEN = (
    "provide the start and end frame of when '{caption}' happens. Use the format [start, end] where start and end are "
    "frame numbers between 0 and {last_frame} in this {num_frames} frame video."
)
MOMENT_PROMPT = f"Please {_WHEN}"
MARKED_MOMENT_PROMPT = f"Given the region marked by the red rectangle in the video, please {_WHEN}"

CLASS_COLUMNS = ("label", "labels", "class", "class_name", "category")
INTERVAL_COLUMNS = ("intervals", "relevant_windows")
SENTENCE_COLUMNS = ("sentence", "sentences", "sent", "expression", "phrase")
LABEL_COLUMNS = frozenset((*CLASS_COLUMNS, *INTERVAL_COLUMNS, *SENTENCE_COLUMNS, "objects"))

_DESCRIBING = (*SENTENCE_COLUMNS, "query", "caption", "text")
_ANSWERING = (*ALL_ANSWERS, *PAIR_COLUMNS, *CHATS, "completion", "suffix")
_FRAME_COLUMNS = ("start_frame", "end_frame", "total_frames")  # PLM-VideoBench's
ID_COLUMNS = ("vid", "qid", "uid")  # Their benchmarks' scorers need them back.
_BOOKKEEPING = (*ID_COLUMNS, "duration", "relevant_clip_ids", "saliency_scores")


class Label(NamedTuple):
    annotation: Annotation = NO_ANNOTATION
    prompt: str | None = None  # for a row that asks nothing, unless a setting gives another
    left_out: Sequence[str] = ()  # why, for each box that is not taught


def holds_label(keys: Set[str]) -> bool:
    has_media = "vid" in keys or not keys.isdisjoint(MEDIA_KEYS)
    return keys >= {"timestamps", "sentences"} or (has_media and not keys.isdisjoint(LABEL_COLUMNS))


def take_label(row: Fields, prompt: str | None, for_prompts: bool, media_root: str) -> Label:
    """Give the row the answer that its label stands for and, if it describes what to find, the question too."""
    if "vid" in row and not row.find(*_ANSWERING, *MEDIA_KEYS) and row.find(*INTERVAL_COLUMNS, "qid", "sentence"):
        row.put("video", video_named(as_text(row.take("vid"), "vid"), media_root), "vid")
    if row.find(*_ANSWERING) or not row.find(*MEDIA_KEYS):
        return Label()
    if row.find(*INTERVAL_COLUMNS) or len(row.find_all((*_FRAME_COLUMNS, "caption"))) > len(_FRAME_COLUMNS):
        return Label(_moments(row, prompt))
    if "bbox" in row and row.find(*SENTENCE_COLUMNS) and not has_video(row):
        row.put("answer", "<|bbox0|>", "bbox")
        return Label(_asked_for(row, LabelKind.BOX, prompt))
    is_template = (
        CAPTION_FIELD in (prompt or "") or ("qid" in row and "vid" in row) or (prompt is None and "sentence" in row)
    )
    if for_prompts and is_template and row.find(*_DESCRIBING) and not row.find("question"):
        return Label(_asked_for(row, LabelKind.MOMENTS if has_video(row) else LabelKind.BOX, prompt))
    if row.find(*CAPTIONS):
        return Label()
    if "objects" in row and lists_objects(row.peek("objects")):
        annotation, left_out = objects_as_answer(row)
        return Label(annotation, OBJECTS_PROMPT, left_out)
    if (name := row.find(*CLASS_COLUMNS)) and not row.find(*TEXT_COLUMNS):
        return Label(Annotation(LabelKind.CLASS, labels=[_class_as_answer(row, name)]), CLASS_PROMPT)
    if "file_name" in row and "image_id" in row and not row.find(*TEXT_COLUMNS):  # COCO's images that have no labels
        for name in ("width", "height"):
            row.take(name)
        return Label(Annotation(image_id=take_image_id(row)))
    return Label()


def has_video(row: Fields) -> bool:
    return bool(row.find(*MEDIA_COLUMNS["video"])) or kind_of(row.peek("file_name")) == "video"


def _class_as_answer(row: Fields, name: str) -> str:
    theirs, given = row.spelling(name), row.peek(name)
    if isinstance(parse_cell_if_valid(given), list | tuple | Mapping):
        raise DataError(
            f"{theirs} is {quoted(given)}, which is not one class",
            f"To teach it as it stands, use {mapping_flag({ANSWER_TEXT: theirs})}.",
            cause="ambiguous answer",
        )
    if not (label := class_name(as_text(given, theirs))):
        raise DataError(f"{theirs} is empty", "Give the row its class, or remove it.", cause="missing text")
    row.put(ANSWER_TEXT, label, theirs)
    row.take(name)
    return label


def _moments(row: Fields, prompt: str | None) -> Annotation:
    if row.find(*INTERVAL_COLUMNS):
        annotation = Annotation(intervals=sorted(take_intervals(row)))
    else:
        start, end, total = (as_number(row.take(name), name) for name in _FRAME_COLUMNS)
        if not 0 <= start <= end <= total or not total:
            raise bad_value("start_frame, end_frame and total_frames", [start, end, total], "numbers in that order")
        annotation = Annotation(intervals=[[start, end]], total_frames=total)
    if not annotation.intervals:
        raise DataError("the list of intervals is empty", "Give the row one, or remove it.", cause="missing text")
    row.put("answer", ", ".join(f"<|time{index}|>" for index in range(len(annotation.intervals))), "intervals")
    if row.find("question", "prompt", "instruction") or not row.find(*_DESCRIBING):
        return annotation._replace(kind=LabelKind.MOMENTS)
    return annotation._replace(kind=LabelKind.MOMENTS, template=_asked_for(row, LabelKind.MOMENTS, prompt).template)


def take_intervals(row: Fields) -> list[list[float]]:
    name = row.find(*INTERVAL_COLUMNS) or INTERVAL_COLUMNS[0]
    items = as_list(row.take(name) or [], name)
    if items and not any(isinstance(item, list | tuple) for item in items):
        items = [items]  # one flat interval
    intervals = []
    for item in items:
        ends = [as_number(one, f"a time in {name}") for one in item] if isinstance(item, list | tuple) else []
        if len(ends) != 2 or not 0 <= ends[0] <= ends[1]:
            raise bad_value(f"an interval of {name}", item, "[start, end], in seconds and in that order")
        intervals.append(ends)
    return intervals


def _asked_for(row: Fields, kind: LabelKind, prompt: str | None) -> Annotation:
    name = row.find(*_DESCRIBING) or ""
    given = parse_cell_if_valid(row.peek(name)) if name == "sentences" else row.peek(name)
    sentences = given if isinstance(given, list | tuple) else [given]
    if len(sentences) != 1:
        raise DataError(
            f"{name} holds {len(sentences)} sentences, and each needs a row of its own",
            "Pass the rows through prepare_dataset, which parts them.",
            cause="bad value",
        )
    if not (caption := as_text(sentence_in(sentences[0]), name).strip()):
        raise DataError(f"{name} is empty", "Describe what is to be found, or remove the row.", cause="missing text")
    question, annotation = asking_for(caption, kind, prompt, is_marked="bbox_map" in row)
    for key in _BOOKKEEPING:
        row.take(key)
    spelling = row.spelling(name)
    row.remove(name)
    row.put("question", question, spelling)
    return annotation


def asking_for(caption: str, kind: str, prompt: str | None, is_marked: bool = False) -> tuple[str, Annotation]:
    """The question for a box or a moment. A prompt serves only if it has a place for the caption."""
    if prompt is None or CAPTION_FIELD not in prompt:
        prompt = BOX_PROMPT if kind == LabelKind.BOX else MARKED_MOMENT_PROMPT if is_marked else MOMENT_PROMPT
    return prompt.replace(CAPTION_FIELD, caption), Annotation(kind, prompt)


def sentence_in(item: object) -> object:
    """RefCOCO has an object for each."""
    return item.get("sent", item.get("raw")) if isinstance(item, Mapping) else item


def missing_caption(prompt: str, for_prompts: bool) -> DataError:
    lacking = "no caption" if for_prompts else "no sentence with a bbox or intervals"
    return DataError(
        f"the prompt {quoted(prompt)} takes a caption, but the row has {lacking}",
        f"Add that, or set another prompt. {mapping_hint('sentence')}",
        cause="missing text",
    )
