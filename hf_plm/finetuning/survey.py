"""What a run's training rows have in common: a system text, a question, and the way in which their media are cut."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from hf_plm.core.annotation import JSON_LABEL, TEXT_LABEL
from hf_plm.data.conversations import RecordParser
from hf_plm.data.labels import Labels
from hf_plm.data.prepared import PromptReader, stored_rows
from hf_plm.data.stream import Cursor, InfiniteSources
from hf_plm.errors import DataError, UsageError
from hf_plm.media.geometry import Grid
from hf_plm.processor import PLMProcessor
from hf_plm.processor.example import MEDIA_COLUMN, Example, Row
from hf_plm.tokenizer.layout import loss_spans

# How far each source of a stream is read, in rows: a sample, or further while its rows share a prompt.
_SAMPLE, _FURTHEST = 256, 20_000
_ROWS_PER_SAMPLED = 32  # An answer is decoded for one in so many of a stream, and for about so many stored rows.
_SLOW_ROW = 20  # A row with a video, or one that may need a download, counts as so many.
_PLACES_AND_SPACES = re.compile(r"<image>|<video>|\s")

ImageCut = tuple[tuple[int, int], Grid | None]
"""An image's size, and its tiles beside the thumbnail."""


@dataclass
class Survey:
    tiles_several: bool = False  # as in `ImageLayout`
    rows: int = 0
    is_whole: bool = True  # False for a stream that was not read to its end
    system: str | None = None  # that all the rows open with, be it their own or the default
    # By the kinds of a row's media: how many rows have those, and the texts around them in one row's first question.
    kinds: Counter[tuple[str, ...]] = field(default_factory=Counter)
    questions: dict[tuple[str, ...], tuple[str, ...]] = field(default_factory=dict)  # empty unless all share one
    has_different_media: bool = False
    tiled_images: Counter[ImageCut] = field(default_factory=Counter)  # all that the settings for tiles apply to
    videos: Counter[tuple[int, bool]] = field(default_factory=Counter)  # by frames, and whether none was left out
    labels: Labels = field(default_factory=Labels)
    longest_answer: int = 0  # in tokens
    plain_labels: set[str] = field(default_factory=set)  # of a sample of the rows that have no `LabelKind`
    _first_media: str = ""
    _first_data: bytes | None = None

    def add_example(self, processor: PLMProcessor, reader: PromptReader, example: Example) -> None:
        if self.rows % _ROWS_PER_SAMPLED == 0 or self.rows < _ROWS_PER_SAMPLED:
            self.sample(processor, example)
        stored = example.to_row()[MEDIA_COLUMN]
        self.add(reader, example.input_ids, stored["media"])
        self.labels.add(example.annotation)
        self.add_answers(np.asarray(example.labels))
        self._first_data = stored["data"] if self._first_data is None else self._first_data
        self.has_different_media |= stored["data"] != self._first_data

    def add_answers(self, labels: np.ndarray) -> None:
        """Those of one row or of several, end to end."""
        self.longest_answer = max([self.longest_answer, *(end - start for start, end in loss_spans(labels))])

    def sample(self, processor: PLMProcessor, example: Example) -> None:
        if not example.annotation.kind and example.visuals:
            answer = next(iter(processor.encoder().as_prompt(example).answers), "")
            self.plain_labels.add(JSON_LABEL if answer.lstrip().startswith(("{", "[{")) else TEXT_LABEL)

    def add(self, reader: PromptReader, ids: Sequence[int] | np.ndarray, media_json: str) -> None:
        media, is_first = json.loads(media_json), not self.rows
        kinds = tuple([item["kind"] for item in media])
        self.rows += 1
        self.kinds[kinds] += 1
        if is_first or self.system is not None or self.questions:
            system, question = reader.read(ids, with_question=is_first or bool(self.questions))
            self.system = system if is_first or system == self.system else None
            if is_first or (self.questions and "".join(question) == "".join(next(iter(self.questions.values())))):
                self.questions.setdefault(kinds, question)
            else:
                self.questions = {}
        self._first_media = self._first_media or media_json
        self.has_different_media |= media_json != self._first_media
        for item in media:
            if frames := item["frames"]:
                self.videos[len(frames), len(frames) > 1 and frames[-1] - frames[0] < len(frames)] += 1
            elif len(media) == 1 or self.tiles_several:
                self.tiled_images[tuple(item["signature"]), item["grid"] and tuple(item["grid"])] += 1

    @property
    def shared_question(self) -> str | None:
        """That of all rows. Unless it is asked of different media, it may be one row's private text."""
        texts = next(iter(self.questions.values()), ()) if self.has_different_media else ()
        return "".join(texts).strip() or None

    @property
    def is_of_captions(self) -> bool:
        """Whether no row asks anything of its media."""
        return bool(self.questions) and self.has_different_media and self.shared_question is None

    def asks(self, prompt: str | None) -> bool:
        """Whether that is the `shared_question`, but for the places of its media."""
        shared = self.shared_question
        return bool(prompt and shared) and _PLACES_AND_SPACES.sub("", prompt or "") == "".join((shared or "").split())

    @property
    def rows_of_several(self) -> int:
        """Those in which an image stands beside other media, and so is one tile."""
        if self.tiles_several:
            return 0
        return sum(rows for kinds, rows in self.kinds.items() if len(kinds) > 1 and "image" in kinds)


def survey_rows(rows: Sequence[Row | Example], processor: PLMProcessor) -> Survey:
    survey, reader = Survey(processor.image_layout.tiles_several), PromptReader(processor)
    if not isinstance(rows, Dataset):
        for example in map(Example.from_row, rows):
            survey.add_example(processor, reader, example)
        return survey
    survey.labels = Labels.of(rows)
    for row in stored_rows(rows):
        if len(row.ids) > 1:  # Any other stands in for a row that a resumed run has lost.
            survey.add(reader, row.ids, row.media)
    for index in range(0, len(rows), max(len(rows) // _ROWS_PER_SAMPLED, 1)):
        survey.sample(processor, Example.from_row(rows[index]))
    for batch in rows.select_columns("labels").with_format("arrow").iter(_SAMPLE):
        survey.add_answers(pc.list_flatten(batch["labels"]).to_numpy())
    if survey.questions and not survey.has_different_media:  # Embedded images may agree in name, size and length.
        embedded = (row[MEDIA_COLUMN]["data"] for row in rows.select_columns(MEDIA_COLUMN))
        first = next(embedded)
        survey.has_different_media = any(data != first for data in embedded)
    return survey


def survey_stream(stream: InfiniteSources, processor: PLMProcessor) -> Survey:
    survey, reader = Survey(processor.image_layout.tiles_several), PromptReader(processor)
    default_system = processor.encoding_settings["system_text"]
    may_download = stream.may_download or stream.options.allow_urls
    try:
        for source in range(len(stream.weights)):
            work = 0
            for example in _one_pass(stream, source, processor):
                if work >= (_FURTHEST if survey.questions or survey.system not in (None, default_system) else _SAMPLE):
                    survey.is_whole = False
                    break
                visuals = () if isinstance(example, DataError) else example.visuals
                work += _SLOW_ROW if may_download or any(visual.frames for visual in visuals) else 1
                if isinstance(example, Example):
                    survey.add_example(processor, reader, example)
    except UsageError:  # A broken file is for training to report, if it gets that far.
        survey.is_whole = False
    return survey


def _one_pass(stream: InfiniteSources, source: int, processor: PLMProcessor) -> Iterator[Example | DataError]:
    cursor, encoder = Cursor(), processor.encoder()
    records = takewhile(lambda _: not cursor.epoch, stream.records(source, cursor, 0, 1))
    for row in RecordParser(stream.options).parse_records(records, stream.may_download):
        yield row if isinstance(row, DataError) else encoder.try_encode(row.conversation, stream.options.for_prompts)
