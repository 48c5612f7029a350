"""Messages to turns, with each image and video in its place; and those to ids and loss spans, in one format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from hf_plm.core.conversation import IGNORE_INDEX, Message
from hf_plm.errors import DataError
from hf_plm.tokenizer.conversation_formats import MEDIA_TAGS, ConversationFormat
from hf_plm.tokenizer.llama3 import Llama3Tokenizer

MEDIA_TAG = re.compile("<(image|video)>")

TOO_LONG = "too long"
ENDS_ON_QUESTION = "ends on a question"

ChatEnding = Literal["prompt", "whole", "open"]


class Turn(NamedTuple):
    role: str
    parts: list[str | int]  # text at even places, and between them the index of an image or video
    loss: bool


def _questions_in(turns: list[Turn]) -> list[list[str | int]]:
    if questions := [turn.parts for turn in turns if turn.role == "user"]:
        return questions
    raise DataError("the conversation has no user turn", "Add a question before the answer.", cause="no question")


def _merge_same_role(messages: Sequence[Message]) -> list[Turn]:
    turns: list[Turn] = []
    asked = False
    for index, (role, content, loss) in enumerate(messages):
        asked = asked or role == "user"
        loss = loss and asked and role == "assistant"
        if not turns or turns[-1].role != role:
            turns.append(Turn(role, [content], loss))
        elif turns[-1].loss == loss:
            turns[-1].parts[0] = f"{turns[-1].parts[0]}\n{content}"
        else:
            raise DataError(
                f"messages {index} and {index + 1} form one answer, but only one of them is in the loss",
                "Give both the same loss setting, or put a user turn between them.",
                cause="conflicting loss settings",
            )
    return turns


def _place_alone(questions: list[list[str | int]], in_place: bool) -> None:
    parts = next((parts for parts in questions if MEDIA_TAG.search(str(parts[0]))), questions[0])
    text = str(parts[0])
    if in_place and (tag := MEDIA_TAG.search(text)):
        parts[:] = [text[: tag.start()], 0, text[tag.end() :].removeprefix("\n")]
        return
    for name in MEDIA_TAGS:
        text = text.replace(name, "")
    parts[:] = ["", 0, text]


def _place_at_tags(questions: list[list[str | int]], kinds: Sequence[str]) -> None:
    splits = [MEDIA_TAG.split(str(parts[0])) for parts in questions]
    tags = [tag for split in splits for tag in split[1::2] if tag in kinds]
    if not tags:
        questions[0][:0] = [part for index in range(len(kinds)) for part in ("", index)]
        return
    waiting = {kind: [index for index, other in enumerate(kinds) if other == kind] for kind in kinds}
    for kind, indices in waiting.items():
        if tags.count(kind) != len(indices):
            raise DataError(
                f"the row has {len(indices)} {kind}(s), but its user turns hold {tags.count(kind)} <{kind}> tag(s)",
                f"Write one tag for each {kind}, or none at all.",
                cause="tags do not match media",
            )
    for parts, split in zip(questions, splits, strict=True):
        parts[:] = split[:1]
        for tag, text in zip(split[1::2], split[2::2], strict=True):
            if tag in waiting:
                parts += [waiting[tag].pop(0), text]
            else:
                parts[-1] = f"{parts[-1]}<{tag}>{text}"


@dataclass(slots=True)
class Folded:
    """A conversation's ids, where a single image token stands for each whole image or video."""

    ids: list[int]
    loss_spans: list[tuple[int, int]] = field(default_factory=list)
    media: list[int] = field(default_factory=list)  # which image or video each image token stands for
    length: int = 0  # once unfolded
    shortened: str = ""  # why turns were left out

    def labels(self) -> list[int]:
        labels = [IGNORE_INDEX] * len(self.ids)
        for start, end in self.loss_spans:
            labels[start:end] = self.ids[start:end]
        return labels


def unfold(
    ids: Sequence[int], labels: Sequence[int], image_token_id: int, image_tokens: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Folded ids and labels, with the n-th image token repeated `image_tokens[n]` times."""
    id_array, label_array = np.asarray(ids, np.int64), np.asarray(labels, np.int64)
    repeats = np.ones_like(id_array)
    repeats[id_array == image_token_id] = image_tokens
    return id_array.repeat(repeats), label_array.repeat(repeats)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many leading ids the two have in common."""
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def loss_spans(labels: Sequence[int] | np.ndarray) -> list[tuple[int, int]]:
    """Where each run of labels starts and ends."""
    edges = np.flatnonzero(np.diff(np.not_equal(labels, IGNORE_INDEX), prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


class _Cut(NamedTuple):
    """A place after an answer at which a conversation could be cut."""

    length: int  # unfolded, with the EOS that would follow
    num_ids: int
    num_spans: int
    num_media: int


class Layout:
    """A format bound to a vocabulary. What all conversations share is encoded once."""

    def __init__(self, tokenizer: Llama3Tokenizer, chat: ConversationFormat) -> None:
        def control(token: str) -> list[int]:
            return [tokenizer.convert_tokens_to_ids(token)] if token else []

        self.format = chat
        self._encode = tokenizer.encoder.encode
        self._encode_with_offsets = tokenizer.encoder.encode_with_offsets
        self._decode = tokenizer.decode
        self.image_token_id = tokenizer.image_token_id
        self._bos, self._eos = control(chat.bos), control(chat.eos)
        self._turn_end, self._turn_gap = control(chat.turn_end), self._encode(chat.turn_gap)
        # A header is ids up to its last control token, then text, which may merge with the message.
        self._headers: dict[str, tuple[list[int], str]] = {}
        for role in ("system", "user", "assistant"):
            if chat.header_end:
                header = control(chat.header_start) + self._encode(role) + control(chat.header_end)
                self._headers[role] = header, chat.header_gap
            else:
                self._headers[role] = control(chat.header_start), chat.name_of(role) + chat.header_gap
        # The header's text as it is cut when a word follows; some vocabularies cut it otherwise at the end of a text.
        lead = self._headers["assistant"][1]
        ids, offsets = self._encode_with_offsets(f"{lead}{chat.text_gap}A")
        self._answer_lead = ids[:-1] if offsets[-1][0] == len(lead) else self._encode(lead)
        default = Folded(list(self._bos))
        if chat.default_system is not None:
            self._append(default, Turn("system", [chat.default_system], False))
        self._default_start = default.ids

    def arrange(self, messages: Sequence[Message], kinds: Sequence[str], as_several: bool = False) -> list[Turn]:
        """Turns for messages that come with media of these kinds. Several stand where their tags do."""
        questions = _questions_in(turns := _merge_same_role(messages))
        if len(kinds) == 1 and not as_several:
            _place_alone(questions, self.format.media_in_place)
        elif kinds:
            _place_at_tags(questions, kinds)
        before, after = self.format.around_video
        for parts in questions if "video" in kinds else ():
            for place in range(1, len(parts), 2):
                if kinds[int(parts[place])] == "video":
                    parts[place - 1], parts[place + 1] = f"{parts[place - 1]}{before}", f"{after}{parts[place + 1]}"
        return turns

    def turn_starts(self, ids: Sequence[int] | np.ndarray) -> list[int]:
        """They are found by ids, and never by text: a control token's name in a message is ordinary tokens."""
        if self.format.captions_only:
            return []
        if header := self._headers["assistant"][0]:
            return np.flatnonzero(np.equal(ids, header[0])).tolist()
        ends = np.flatnonzero(np.equal(ids, self._turn_end[0])) + 1 + len(self._turn_gap)
        return [len(self._bos), *ends[ends < len(ids)].tolist()]

    def read_turn(self, ids: Sequence[int] | np.ndarray) -> tuple[str, tuple[str, ...]]:
        """A whole turn's role, and its texts, with one image or video between each two."""
        chat, (before, after) = self.format, self.format.around_video
        parts = np.split(np.asarray(ids), np.flatnonzero(np.equal(ids, self.image_token_id)))
        texts = [self._decode(part[bool(number) :].tolist()) for number, part in enumerate(parts)]
        role, _, text = texts[0].removeprefix(chat.header_start).partition(chat.header_end + chat.header_gap)
        texts[0] = text.removeprefix(chat.text_gap)
        texts[-1] = texts[-1].removesuffix(chat.turn_end + chat.turn_gap)
        for place in range(len(texts) - 1) if before else ():
            if texts[place].endswith(before):
                texts[place], texts[place + 1] = texts[place].removesuffix(before), texts[place + 1].removeprefix(after)
        return role.lower(), tuple(texts)

    def split_at_answer(self, ids: Sequence[int], span: tuple[int, int]) -> tuple[list[int], list[int]]:
        """The prompt for the answer that has loss at `span`, and that answer as a model would generate it after it."""
        start, end = span
        if self.format.captions_only:
            return list(ids[:start] or ids[:1]), list(ids[start:end])
        if self._eos and ids[end - 1] == self._eos[0]:
            end -= 1
        start = self.turn_starts(ids[:end])[-1] + len(self._headers["assistant"][0])
        answer = list(ids[start:end])
        if answer[: len(self._answer_lead)] == self._answer_lead:
            del answer[: len(self._answer_lead)]
        else:  # The header's end merged with the answer.
            answer[:-1] = self._encode(self._decode(answer[:-1]).removeprefix(self._headers["assistant"][1]))
        return [*ids[:start], *self._answer_lead], answer

    def last_question(self, prompt: Sequence[int]) -> str:
        """The text of the turn before a prompt's last header."""
        starts = self.turn_starts(prompt)
        return "".join(self.read_turn(prompt[starts[-2] : starts[-1]])[1]) if starts[1:] else ""

    def has_started_answer(self, prompt: Sequence[int]) -> bool:
        header = len(self._headers["assistant"][0] + self._answer_lead)
        return any(len(prompt) > start + header for start in self.turn_starts(prompt)[-1:])

    def text_of(self, answer: Sequence[int]) -> str:
        """An answer's text, without the tokens that end it."""
        text = self._decode(answer, skip_special_tokens=True)
        return text.removesuffix(self.format.turn_gap) if self.format.captions_only else text

    def prompt(self, turns: Sequence[Turn], media_tokens: Sequence[int]) -> Folded:
        """The turns, then the start of an answer. A last turn of the assistant's is that start, and is left open."""
        start = str(turns[-1].parts[0]) if turns[-1].role == "assistant" else None
        if start and not self.format.captions_only:
            folded = self.chat(turns, "open")
        else:
            folded = self.chat(turns if start is None else turns[:-1], "prompt")
            # A caption's line break may merge with its last word, so it could not be taken off afterwards.
            folded.ids += self._encode(start or "")
        folded.length = _unfolded_length(folded, media_tokens)
        folded.loss_spans.clear()
        return folded

    def chat(self, turns: Sequence[Turn], ending: ChatEnding) -> Folded:
        """All the turns, ended with the start of an answer, as in training, or with the last turn left open."""
        folded = self._start(turns)
        for turn in turns:
            self._append(folded, turn)
        if ending == "open":
            del folded.ids[len(folded.ids) - len(self._turn_end + self._turn_gap) :]
        elif ending == "prompt" and not self.format.captions_only:
            folded.ids += self._headers["assistant"][0] + self._answer_lead
        elif ending == "whole" and turns[-1].role == "assistant":
            self._append_eos(folded)
        return folded

    def conversation(
        self, turns: Sequence[Turn], media_tokens: Sequence[int], max_length: int | None, may_cut: bool = True
    ) -> Folded:
        """As many whole exchanges as fit, ended as if nothing followed. Raises if none of them carries loss."""
        folded = self._start(turns)
        ends: list[_Cut] = []
        for turn in turns:
            self._append(folded, turn)
            if turn.role == "assistant" and folded.loss_spans:
                length = _unfolded_length(folded, media_tokens) + len(self._eos)
                ends.append(_Cut(length, len(folded.ids), len(folded.loss_spans), len(folded.media)))
        if not ends:
            raise DataError(
                "the conversation has no answer to learn from",
                "Add an assistant turn, with its loss on, after a user turn.",
                cause="no answer",
            )
        if max_length is not None and ends[-1].length > max_length:
            if ends[0].length > max_length or not may_cut:
                needed = ends[0 if may_cut else -1]
                image_tokens = sum(media_tokens[index] for index in folded.media[: needed.num_media])
                subject = "the first answer" if may_cut else "the row"
                raise _too_long(subject, needed.length, image_tokens, max_length, ends[0].length <= max_length)
            ends = [end for end in ends if end.length <= max_length]
            folded.shortened = TOO_LONG
        elif turns[-1].role != "assistant":
            folded.shortened = ENDS_ON_QUESTION
        folded.length, num_ids, num_spans, num_media = ends[-1]
        del folded.ids[num_ids:], folded.loss_spans[num_spans:], folded.media[num_media:]
        self._append_eos(folded)
        return folded

    def _append_eos(self, folded: Folded) -> None:
        if folded.loss_spans and folded.loss_spans[-1][1] == len(folded.ids):
            folded.loss_spans[-1] = folded.loss_spans[-1][0], len(folded.ids) + len(self._eos)
        folded.ids += self._eos

    def _start(self, turns: Sequence[Turn]) -> Folded:
        return Folded(list(self._bos if turns[0].role == "system" else self._default_start))

    def _append(self, folded: Folded, turn: Turn) -> None:
        if self.format.captions_only:
            self._append_caption(folded, turn)
            return
        ids = folded.ids
        start = len(ids)
        header, lead = self._headers[turn.role]
        opens_with_image = len(turn.parts) > 1 and not turn.parts[0]
        text = f"{lead}{'' if opens_with_image else self.format.text_gap}{turn.parts[0]}"
        ids += header + self._encode(text)
        for part in turn.parts[1:]:
            if isinstance(part, int):
                ids.append(self.image_token_id)
                folded.media.append(part)
            else:
                ids += self._encode(part)
        ids += self._turn_end
        if turn.loss:
            if not self.format.header_has_loss:
                start += len(header)
                if ids[start : start + len(self._answer_lead)] == self._answer_lead:
                    start += len(self._answer_lead)
                else:  # The header's end merged with the answer; a token that holds any of the answer has loss.
                    start += sum(end <= len(lead) for _, end in self._encode_with_offsets(text)[1])
            folded.loss_spans.append((start, len(ids)))
        ids += self._turn_gap

    def _append_caption(self, folded: Folded, turn: Turn) -> None:
        media = [part for part in turn.parts if isinstance(part, int)]
        folded.ids += [self.image_token_id] * len(media)
        folded.media += media
        if turn.role == "assistant":
            start = len(folded.ids)
            folded.ids += self._encode(f"{turn.parts[0]}{self.format.turn_gap}")
            if turn.loss:
                folded.loss_spans.append((start, len(folded.ids)))


def _unfolded_length(folded: Folded, media_tokens: Sequence[int]) -> int:
    return len(folded.ids) + sum([media_tokens[index] - 1 for index in folded.media])


def _too_long(subject: str, length: int, image_tokens: int, max_length: int, can_be_cut: bool) -> DataError:
    fewer = ', lower max_tiles or max_frames, or set overflow to "shrink"' if image_tokens else ", or shorten the row"
    cut = ' To train only on the exchanges that fit, set overflow to "cut".' if can_be_cut else ""
    return DataError(
        f"{subject} ends at token {length} ({image_tokens} are image tokens), past max_length {max_length}",
        f"Raise max_length to {length}{fewer}.{cut}",
        cause=TOO_LONG,
    )
