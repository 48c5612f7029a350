"""What makes a row wrong although it can be read. `Encoder` asks here, so every command gives the same verdict.

Each function raises `DataError`, and needs no more of the media than its header.
"""

import re
from collections.abc import Iterable, Sequence

from hf_plm.core.conversation import Conversation, Media, Message
from hf_plm.errors import OTHER_BOX_FORMAT, OTHER_UNITS, DataError, plural, quoted
from hf_plm.media.box_formats import SWIFT_FORMATS, Size, box_fault, fitting_formats, is_in_pixels, looks_like_fractions
from hf_plm.media.images import several_pages
from hf_plm.media.regions import BOX_TAG, FOUR_NUMBERS, TWO_NUMBERS, FrameBoxes, RowRegions
from hf_plm.media.visuals import Header, Visual
from hf_plm.tokenizer.layout import Turn

# A tag that stands for media. One that is quoted, or is called a tag, is the subject of the text.
_PLACEHOLDER = re.compile(r"""(?<![`'"“‘])<(image|video)>(?! (?:tag|element|token|placeholder)s?\b)""")
# In a row without media, so is one between words, unless the word before it points at a picture.
_BETWEEN_WORDS = re.compile(r"(\w+) <(?:image|video)>(?= \w)")
_POINTS = re.compile(
    r"in|of|at|on|from|about|to|with|for|and|or|th(e|is|at)|given|following|image|picture|photo|video|is|are|do(es)?"
    r"|describe|caption|explain|summari[sz]e|analy[sz]e|compare|classify|read|transcribe|see|watch|consider|using",
    re.IGNORECASE,
)
_OPENING_TOKEN = re.compile(r"^<\|(image|video)\|>")  # as the chat template writes media
_PIXELS, _SECONDS = re.compile(r"\bpixels?\b|\bpx\b", re.IGNORECASE), re.compile(r"\bsec(ond)?s\b", re.IGNORECASE)
# Annotations often end a little after their video does.
_SLACK_SECONDS, _SLACK_SHARE, _SLACK_FRAMES = 2, 0.1, 2
_STRAY_BOX = "stray box"


def require_media_for_tags(messages: Sequence[Message], media: Sequence[Media]) -> None:
    """Several images and their tags are matched when they are placed."""
    questions = "\n".join([text for role, text, _ in messages if role == "user"])
    if "<" not in questions:
        return
    searched = questions
    if not media:
        searched = "\n".join([_OPENING_TOKEN.sub(r"<\1>", text) for role, text, _ in messages if role == "user"])
        searched = _BETWEEN_WORDS.sub(lambda match: match[0] if _POINTS.fullmatch(match[1]) else match[1], searched)
    tags = [kind for kind in _PLACEHOLDER.findall(searched) if f"</{kind}>" not in questions]
    if len(media) == 1:
        if len(tags) > 1:
            raise DataError(
                f"{quoted(questions)} has {len(tags)} media tags, but the row has one {media[0].kind}",
                "Add the others, or keep only the first tag: later turns see the media too.",
                cause="tags do not match media",
            )
    elif kind := next((tag for tag in tags if all(item.kind != tag for item in media)), None):
        raise DataError(
            f"{quoted(questions)} has the tag <{kind}>, but the row has no {kind}",
            f"Add it or, if it is under another key, map that: --columns '{{{kind}: my_column}}'. If the tag is meant "
            f"as text, put it in backticks: `<{kind}>`.",
            cause="tag without media",
        )


def require_answers(turns: Sequence[Turn]) -> None:
    for number, turn in enumerate([turn for turn in turns if turn.role == "assistant"], start=1):
        if turn.loss and not str(turn.parts[0]).strip():
            raise DataError(
                f"answer {number} is empty ({quoted(turn.parts[0])}), so the model would learn to say nothing",
                'Write the answer, or remove the row. In a longer conversation, "loss": false keeps it as context.',
                cause="empty answer",
            )


def require_boxes_in_image(regions: RowRegions, texts: Iterable[str], image_size: Size) -> None:
    """Only the boxes that the texts name are taught, and so judged."""
    named = sorted({int(index) for text in texts for index in BOX_TAG.findall(text)})
    boxes = [regions.boxes[index] for index in named if index < len(regions.boxes)]
    width, height = size = regions.size(image_size)
    if boxes and is_in_pixels(regions.box_format) and (height, width) == image_size != size:
        raise DataError(
            f"the boxes are measured in {width:g}×{height:g}, but the image is {height:g}×{width:g} when upright",
            "Measure them in the image as a viewer shows it, with its EXIF orientation, and give that size.",
            cause=_STRAY_BOX,
        )
    for box in boxes:
        if fault := box_fault(box, regions.box_format, size, image_size):
            setting = f"bbox_type {regions.bbox_type}" if regions.bbox_type else f"box_format {regions.box_format}"
            in_size = (
                f", which is {width:g}×{height:g}" if is_in_pixels(regions.box_format) and "image" in fault else ""
            )
            fitting, is_swift = fitting_formats(boxes, size, image_size), bool(regions.bbox_type)
            raise DataError(
                f"with {setting}, the box {_listed(box)} {fault}{in_size}",
                _box_remedy(fitting, is_swift),
                cause=OTHER_BOX_FORMAT if any(map(is_in_pixels, fitting)) and not is_swift else _STRAY_BOX,
            )


def _box_remedy(fitting: list[str], is_swift: bool) -> str:
    otherwise = "correct the box or, if it was measured at another size, give that as the row's width and height."
    if is_swift:
        types = [name for name, box_format in SWIFT_FORMATS.items() if box_format in fitting]
        hint = f"It would fit with objects.bbox_type {' or '.join(types)}. Otherwise, " if types else "So "
        return f"Boxes in objects are corners, whatever box_format is. {hint}{otherwise}"
    if not fitting:
        return f"It fits in no box_format, so {otherwise}"
    meanings = {"xywh": "a corner and a size", "xyxy": "two corners", "cxcywh": "a centre and a size"}
    listed = ", ".join(f"{name} ({meanings[name.partition('_')[0]]})" for name in fitting)
    return f"Set box_format (--box-format) to what the file holds; this row would fit {listed}. Otherwise, {otherwise}"


def require_whole_media(media: Media, header: Header) -> None:
    if header.has_more_pages:
        raise several_pages(media.name)
    if media.kind == "video":
        _require_whole_clip(media, header)
        _require_visible_boxes(media, header)


def _require_whole_clip(media: Media, header: Header) -> None:
    seconds, end = header.num_frames / header.fps, media.end_time
    if header.missing_seconds and (end is None or end > seconds):
        stated = seconds + header.missing_seconds
        raise DataError(
            f"the {media.name} ends after {seconds:.1f} s, but its header says {stated:.1f} s",
            f"The file was cut short, so replace it. If the row is only about what is left, set its end_time to "
            f"{int(seconds * 10) / 10}.",
            cause="short video",
        )
    if end is not None and is_past_the_end(end, seconds):
        raise DataError(
            f"the clip ends at {end:g} s, but the {media.name} lasts {seconds:.2f} s",
            "Give start_time and end_time in seconds. For a clip that runs to the end, leave end_time out.",
            cause="clip outside the video",
        )


def is_past_the_end(time: float, duration: float) -> bool:
    return time > duration + max(_SLACK_SECONDS, _SLACK_SHARE * duration)


def _require_visible_boxes(media: Media, header: Header) -> None:
    if not media.bbox_map or not (corners := FrameBoxes.from_json(media.bbox_map).corners):
        return
    if min(corners) >= header.num_frames or max(corners) >= header.num_frames + _SLACK_FRAMES:
        raise DataError(
            f"bbox_map names frame {max(corners)}, but the {media.name} has {header.num_frames}",
            "Its keys count the whole video's frames from 0. Correct them.",
            cause=_STRAY_BOX,
        )
    width, height = header.size

    def is_visible(box: Sequence[float]) -> bool:
        return box[0] < width and box[1] < height and min(box[2:]) > 0 and not looks_like_fractions(box, header.size)

    if not any(map(is_visible, corners.values())):  # One or two may be of an object that has left the frame.
        raise DataError(
            f"no box of bbox_map, such as {_listed(next(iter(corners.values())))}, would show in the "
            f"{width}×{height} frames of the {media.name}",
            "Write them as corners in pixels, [left, top, right, bottom]. box_format is not for bbox_map.",
            cause=_STRAY_BOX,
        )


def require_models_units(row: Conversation, answers: Iterable[str], visual: Visual, header: Header) -> None:
    """Numbers that are typed in an answer are taken as they are, unless only pixels or seconds can explain them.

    A prompt that names the unit asks for it, so teaching it takes nothing from the model's own.
    """
    (width, height), seconds = header.size, header.num_frames / (header.fps or 1)
    for text in answers:
        if "[" not in text or RowRegions.from_json(row.regions).as_written:
            continue
        prompt = "\n".join([message.content for message in row.messages if message.role != "assistant"])
        for match in () if _PIXELS.search(prompt) else FOUR_NUMBERS.finditer(text):
            left, top, right, bottom = map(float, match.groups())
            if max(right, bottom) > 1000 and left < right <= width + 2 and top < bottom <= height + 2:
                raise DataError(
                    f"the answer's box {match[0]} is in pixels, but the model's boxes are in thousandths of the image",
                    f'Write <|bbox0|> in its place, and add "bbox": [{match[0]}] with box_format xyxy. '
                    + _to_keep("pixels"),
                    cause=OTHER_UNITS,
                )
        for match in TWO_NUMBERS.finditer(text) if visual.frames and not _SECONDS.search(prompt) else ():
            start, end = map(float, match.groups())
            if start.is_integer() and end.is_integer():  # Past the video's end, they may be a point or a count.
                is_seconds = len(visual.frames) < end <= seconds + _SLACK_SECONDS
            else:
                is_seconds = end > 1 and start < seconds
            if is_seconds and start < end:
                raise DataError(
                    f"the answer's interval {match[0]} cannot count the {plural(len(visual.frames), 'frame')} that the "
                    "model is shown, as its intervals do",
                    f'If it is in seconds, write <|time0|> in its place, and add "intervals": [{match[0]}]. If it '
                    f"counts more frames, set max_frames to their number. {_to_keep('seconds')}",
                    cause=OTHER_UNITS,
                )


def _to_keep(unit: str) -> str:
    return (
        f"To teach the numbers as they stand, say {unit} in the question or the system text, or map the answer's "
        "column: --columns '{answer_text: my_column}'."
    )


def _listed(box: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:g}' for value in box)}]"
