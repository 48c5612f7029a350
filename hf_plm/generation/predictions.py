"""A file of predictions: one JSON line for each answer."""

import json
from collections.abc import Iterable
from pathlib import Path

from hf_plm.errors import UsageError
from hf_plm.generation.answers import Answer
from hf_plm.media.regions import first_box, first_interval
from hf_plm.processor import PLMProcessor
from hf_plm.processor.visuals import Visual, read_header
from hf_plm.rows.row_columns import RowColumns
from hf_plm.storage import JsonDict, read_json_lines

RESUME_KEY = "key"  # of a record of `generate`: a digest of its row, the model and the settings
_SCALE = 1000  # of PLM's boxes


def prediction_record(answer: Answer, processor: PLMProcessor) -> JsonDict:
    prompt, completion, tokenizer = answer.prompt, answer.completion, processor.tokenizer
    record = {
        "origin": prompt.origin,
        "prompt": tokenizer.decode([token for token in prompt.input_ids if token != tokenizer.image_token_id]),
        "prediction": completion.text,
        "answers": list(prompt.answers),
        "question": answer.question,
        "media": [_media_name(visual) for visual in prompt.visuals],
        "columns": RowColumns.from_json(prompt.row_columns).other_values,
        "stop_reason": completion.stop_reason,
    }
    if prompt.visuals:
        texts = [completion.text, *prompt.answers[:1]]
        for name, text in zip(("prediction", "answer"), texts, strict=False):
            record |= {f"{name}_{unit}": values for unit, values in _in_own_units(text, prompt.visuals[0]).items()}
    return record


def _media_name(visual: Visual) -> str | list[str] | None:
    return visual.media.paths if visual.media.lists_frames else visual.media.path or None


def _in_own_units(text: str, visual: Visual) -> dict[str, list[float]]:
    """The text's first box in the file's pixels, and its first interval, which counts the frames shown, in seconds."""
    found = {}
    if (box := first_box(text)) and max(box) <= _SCALE:
        size = read_header(visual.media).size if visual.frames else visual.signature
        found["pixels"] = [round(value * side / _SCALE, 1) for value, side in zip(box, size * 2, strict=True)]
    if visual.frames and (interval := first_interval(text)):
        fps, last = read_header(visual.media).fps, len(visual.frames) - 1
        found["seconds"] = [round(visual.frames[min(round(index), last)] / fps, 3) for index in interval]
    return found


def as_lines(records: Iterable[JsonDict]) -> bytes:
    """A lone surrogate, which UTF-8 cannot hold, becomes its JSON escape."""
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return text.encode(errors="backslashreplace")


def require_replaceable(path: Path, keeps_resumable: bool = False) -> None:
    """Only earlier predictions are overwritten."""
    if path.is_file():
        with path.open("rb") as stream:
            line = stream.readline()
        if keeps_resumable and RESUME_KEY in next(read_json_lines(path), {}):
            raise UsageError(f"predictions is {path}, which holds the answers of hf-plm generate. Choose another file.")
        is_cut = not line.rstrip().endswith(b"}")
        if b'{"origin": '.startswith(line[:11]) and (is_cut or b'"prediction": ' in line):
            return
    if path.exists():
        raise UsageError(f"predictions is {path}, which exists and holds something else. Choose another file.")
