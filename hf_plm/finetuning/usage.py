"""The model card's account of how to call a run's model with stock transformers, and how to read its answers."""

import json

from hf_plm.core.annotation import CAPTION_FIELD, LabelKind
from hf_plm.core.conversation import Message
from hf_plm.errors import escape
from hf_plm.finetuning.stock_processor import matching_cuts
from hf_plm.finetuning.survey import Survey
from hf_plm.processor import PLMProcessor
from hf_plm.processor.times import with_frame_counts
from hf_plm.rows.choices import OPTIONS_FIELD
from hf_plm.tokenizer.layout import MEDIA_TAG

_SNIPPET = """```python
{imports}

name = {name}
model, processor = AutoModelForImageTextToText.from_pretrained(name), {processor}.from_pretrained(name)
{media}content = [{content}]
messages = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"{options}
).to(model.device, model.dtype)
output = model.generate(**inputs, max_new_tokens={max_new_tokens}, do_sample=False)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""
_CLASSES_NOTE = (
    "That writes its answer freely. `hf-plm generate` chooses the likeliest of the classes in `plm_processor.json`."
)
_CORNERS = "its left, top, right and bottom, in thousandths of the image's width and height"
_UNITS = {
    LabelKind.OBJECTS: f"Asked for objects, it writes a line for each, with its label and its box: {_CORNERS}.",
    LabelKind.BOX: f"Asked for a box, it writes {_CORNERS}.",
    LabelKind.MOMENTS: "Asked for a moment, it writes the first and the last frame, counted from 0 among those that it "
    "is shown. In seconds, the moment starts halfway between its first frame and the one before, and ends halfway to "
    "the next; or at the video's own start or end.",
}
_ANY_QUESTION, _ANY_CAPTION, _ANY_SIZE = "What is this?", "what to find", (640, 480)


def usage_notes(processor: PLMProcessor, survey: Survey, name: str) -> str:
    """`processor` is the one that is saved, and `name` is the model's, as a Python string."""
    differences, task = _differences(processor, survey), processor.task_defaults
    snippet, kinds = _snippet(processor, survey, name), {task.kind, *task.also_for, *survey.labels.kinds}
    takes_caption = CAPTION_FIELD in (task.prompt or "") and _ANY_CAPTION in snippet
    sections = [
        snippet,
        f"Put your own words in place of `{_ANY_CAPTION}`." if takes_caption else "",
        *(text for kind, text in _UNITS.items() if kind in kinds),
        _system_note(processor, survey),
        _CLASSES_NOTE if task.classes else "",
        "`hf_plm.PLMProcessor` takes the same calls, and always gives the ids and pixels of training. transformers' "
        "`AutoProcessor` is saved with the settings that suit most of the training rows, and "
        + ("differs here:" if differences else "cuts images as training did."),
        "\n".join(f"- {text}" for text in differences),
    ]
    return "\n\n".join(filter(None, sections))


def _snippet(processor: PLMProcessor, survey: Survey, name: str) -> str:
    """A call like most training rows, with made-up media."""
    stock, tokenizer, layout = processor.stock_settings, processor.tokenizer, processor.image_layout
    frames = survey.videos.most_common(1)[0][0][0] if survey.videos else processor.max_frames
    kinds, texts = _question(processor, survey, frames)
    is_tiled = "image" in kinds and (len(kinds) == 1 or layout.tiles_several)
    cuts = [cut for cut, _ in survey.tiled_images.most_common(1)] if is_tiled else []
    tiling = "vanilla" if not is_tiled or (cuts and cuts[0][1] is None) else "thumb+tile" if cuts else None
    needs_ours = (
        processor.conversation_format == "warmup"
        or matching_cuts(stock._replace(vision_input_type=tiling or ""), processor, cuts) != cuts
        or any(tokenizer.encoder.encode(text, special_tokens=True) != tokenizer.encoder.encode(text) for text in texts)
    )
    options: dict[str, object] = {}
    if "image" in kinds and tiling and tiling != stock.vision_input_type:
        options |= layout.tiling_options(tiling)
    if "video" in kinds:
        options |= layout.frames_options(stock, frames)
    arguments = [f"processor_kwargs={_as_python(options)}"] if options else []
    arguments += layout.video_arguments() if "video" in kinds else []

    imports, media, parts = [], [], []
    if "video" in kinds:
        imports.append("import numpy as np")
        own = (
            "all your video's frames here, and its true figures below"
            if "video_metadata" in options
            else "your own frames here"
        )
        media.append(f'video = np.zeros(({frames}, 480, 640, 3), "uint8")  # Put {own}.\n')
    if "image" in kinds:
        imports.append("from PIL import Image")
        # Where the size decides between one tile and several, it is that of training's images.
        size = cuts[0][0] if cuts and processor.tiling == "fit" else _ANY_SIZE
        media.append(f'image = Image.new("RGB", {size})  # Open your own here.\n')
    imports.append(f"from transformers import AutoModelForImageTextToText{'' if needs_ours else ', AutoProcessor'}")
    imports += ["from hf_plm import PLMProcessor"] if needs_ours else []
    for text, kind in zip(texts, (*kinds, ""), strict=True):
        parts += [f'{{"type": "text", "text": {_literal(text)}}}'] if text else []
        parts += [f'{{"type": "{kind}", "{kind}": {kind}}}'] if kind else []
    return _SNIPPET.format(
        imports="\n".join(imports),
        name=name,
        processor="PLMProcessor" if needs_ours else "AutoProcessor",
        media="".join(media),
        max_new_tokens=processor.task_defaults.max_new_tokens,
        content=", ".join(parts),
        options="" if needs_ours else "".join(f",\n    {one}" for one in arguments),
    )


def _question(processor: PLMProcessor, survey: Survey, frames: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The kinds of media to show, and the texts around them."""
    task, with_media = processor.task_defaults, [kinds for kinds, _ in survey.kinds.most_common() if kinds]
    # What only a stream's first rows share may be their content, as a label's question cannot be.
    prompt = task.prompt if survey.is_whole or task.kind else None
    if prompt and OPTIONS_FIELD not in prompt and not survey.asks(prompt):
        return _own_question(processor, prompt, with_media, frames)
    kinds = with_media[0] if with_media else () if survey.rows else ("image",)
    # Asked of different media, a question is an instruction. Any other is a row's content, and may be private.
    shared = survey.questions.get(kinds) if survey.is_whole and survey.has_different_media else None
    texts = shared or (*[""] * len(kinds), _ANY_QUESTION)
    return kinds[: len(texts) - 1], texts  # Later turns may hold the rest.


def _own_question(
    processor: PLMProcessor, prompt: str, with_media: list[tuple[str, ...]], frames: int
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The one that the model remembers, which this run's rows may not have asked, and so may not have the media for."""
    kind = processor.task_defaults.kind
    is_video = kind == LabelKind.MOMENTS or (kind not in _UNITS and {*with_media} == {("video",)})
    prompt = with_frame_counts(prompt, frames) if is_video else prompt
    kinds = tuple(MEDIA_TAG.findall(prompt)) or ("video" if is_video else "image",)
    question = Message("user", prompt.replace(CAPTION_FIELD, _ANY_CAPTION).replace("<video>", "<image>"))
    # As images, because the template adds the words around a video.
    (turn,) = processor.encoder().layout.arrange([question], ["image"] * len(kinds))
    return kinds, tuple(map(str, turn.parts[::2]))


def _system_note(processor: PLMProcessor, survey: Survey) -> str:
    default = processor.encoding_settings["system_text"]
    if survey.system not in (None, default):
        return "Training rows had a system text that is not this model's default. Put it first in `messages`."
    if survey.system is None or processor.tokenizer.default_system is None:
        return ""
    shown = f", `{_literal(survey.system)}`," if survey.rows > 1 else ""
    return f"The system text of training{shown} is this model's default, so a call needs none."


def _differences(processor: PLMProcessor, survey: Survey) -> list[str]:
    stock, layout, differences = processor.stock_settings, processor.image_layout, []

    def passing(tiling: str) -> str:
        return f"pass `processor_kwargs={_as_python(layout.tiling_options(tiling))}`"

    is_vanilla = stock.vision_input_type == "vanilla"
    if processor.conversation_format == "warmup":
        differences.append("**Any prompt:** training had the image alone, with no chat template around it.")
    if processor.tiling == "fit":
        matched = sum(survey.tiled_images[cut] for cut in matching_cuts(stock, processor, survey.tiled_images))
        saved = "gives each image one tile" if is_vanilla else f"cuts up to {stock.max_num_tiles} tiles"
        call = (
            "" if is_vanilla else f" For an image of up to {processor.tile_size} pixels a side, {passing('vanilla')}."
        )
        differences.append(
            f"**One image:** training cut the fewest tiles that hold it. transformers {saved}, which is the same for "
            f"{matched:,} of {survey.tiled_images.total():,} such training rows.{call} For other sizes, use "
            "`PLMProcessor`."
        )
    elif processor.tiling != stock.vision_input_type:
        differences.append(f"**One image:** transformers gives it one tile. To tile it, {passing(processor.tiling)}.")
    elif not is_vanilla and stock.max_num_tiles != processor.max_tiles:
        differences.append(
            f"**One image:** transformers cuts up to {stock.max_num_tiles} tiles, as most training rows were shrunk "
            f"to. `PLMProcessor` cuts up to {processor.max_tiles} if they fit."
        )
    if not (is_vanilla or layout.tiles_several):
        differences.append(
            f"**Several images in one conversation:** training gave each one tile, so {passing('vanilla')}."
        )
    differences += layout.video_notes(stock)
    if processor.overflow == "shrink":
        differences.append(f"**Over {processor.max_length:,} tokens:** training used fewer tiles or frames.")
    return differences


def _as_python(options: dict[str, object]) -> str:
    return str(options).replace("'", '"')


def _literal(text: str) -> str:
    """A Python string on one line, without the backtick that could end a code block."""
    return escape(json.dumps(text, ensure_ascii=False)).replace("`", "\\x60")
