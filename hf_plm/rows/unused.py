"""Judging the keys that a row's readers left: one without which the row is not what its author meant is an error."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from hf_plm.core.conversation import Conversation, Media, MediaKind
from hf_plm.errors import DataError, quoted
from hf_plm.rows.choices import OPTION_COLUMN, OPTION_LISTS, as_options
from hf_plm.rows.fields import (
    Fields,
    Number,
    UnusedKey,
    as_flag,
    ignoring_hint,
    is_empty,
    mapping_flag,
    mapping_hint,
    parse_cell_if_valid,
)
from hf_plm.rows.media import FILE_COLUMNS, MEDIA_COLUMNS, as_media, kind_of
from hf_plm.rows.paths import folder_with
from hf_plm.rows.row_formats import CAPTION, CONTEXTS, LIKELY_ANSWERS, context_text

_NAMES_MEDIA = re.compile(
    r"(?!(?:has|is|with|n|num|total|max|min)_)(?:.*[_ -])?(?P<kind>image|img|picture|pic|photo|video|vid)s?"
    r"[_ -]?(?:path|file|name|file_?name|url|uri|link|(?P<id>id|key|index|idx))?s?"
)
_BOOKKEEPING = re.compile(r"(.*[_ -])?(u{0,2}id|key|index|category|class|split|dataset)s?|__\w+__")
_DECORATION = re.compile(r"avatar|icon|logo")
_PREVIEW = re.compile(r"thumb|preview|poster|avatar")
NAMES_QUESTION = re.compile(r"q|problem|.*(question|query|prompt|instruction).*")
_LOSS_OFF = re.compile(r"loss(_weight|_scale)?|.*loss_mask|(compute|has|use)_loss|train_on_.*")
_LOSS_OFF_IN_MESSAGE = re.compile(r"weight|train(ing|able)?|learn|mask")
_LOSS_OFF_WHEN_TRUE = re.compile(r"mask(ed)?|ignore|no_loss|skip_loss")
_OWN_MEDIA_COLUMNS = {*MEDIA_COLUMNS["image"], *MEDIA_COLUMNS["video"], *FILE_COLUMNS}
NO_VALUE = ("n/a", "na", "nan", "none", "null", "-", "-1")
_ITEMS_EXAMINED, _LEVELS_EXAMINED, _LONGEST_CELL_EXAMINED = 8, 4, 2**14


@dataclass
class UnusedKeyCheck:
    conversation: Conversation
    row_format: str
    media_root: str

    def refuse(self, unused: list[UnusedKey], is_ignored: Callable[[UnusedKey], bool]) -> None:
        """Raises `DataError` for a key that may change the row's meaning."""
        keys = [key for key in unused if not key.is_replaced]
        for key in keys:
            _refuse_loss_flag(key)
            if self.row_format != CAPTION:
                self._refuse_prompt_text(key)
        refuse_media = self._refuse_other_media if self.conversation.media else self._refuse_only_media
        for key in keys if self.conversation.media else unused:  # A mapped column that is empty replaces nothing.
            for leaf in _leaves(key, _LEVELS_EXAMINED):
                if not is_ignored(leaf):
                    refuse_media(leaf)

    def _refuse_prompt_text(self, key: UnusedKey) -> None:
        name, value = key.name, key.value
        if isinstance(value, Number | int | float):
            return
        if name in CONTEXTS:
            texts = [context_text(value) or repr(value)]
        elif name == "history" and isinstance(value, list) and all(isinstance(pair, list) for pair in value):
            texts = [str(text) for pair in value for text in pair]
        elif name in OPTION_LISTS and (options := as_options(value)):
            texts = options.texts
        elif name in OPTION_LISTS or OPTION_COLUMN.fullmatch(name):
            is_setting = name == "option" and isinstance(value, str)
            if is_setting or (isinstance(value, Mapping) and not all(type(one) is str for one in value.values())):
                return  # as Ollama's `options` are
            texts = [value if isinstance(value, str) else repr(value)]
        else:
            return
        whole = "\n".join(message.content for message in self.conversation.messages)
        if not all(text.strip() in whole for text in texts):
            remedy = "Write it into the question, or give the row as question, answer, context and a list of options."
            raise _error(key, "which is not in the prompt", remedy, "unused options or context")

    def _present_media(self, key: UnusedKey) -> Media | None:
        """What the key holds, if that is an image or video that is here: embedded, or a file."""
        if not (kind := kind_of(key.value)):
            return None
        try:
            media = as_media(key.value, kind, self.media_root)
        except DataError:
            return None
        return media if _is_here(media) else None

    def _refuse_other_media(self, key: UnusedKey) -> None:
        used, other = self.conversation.media, self._present_media(key)
        if other is None or _PREVIEW.search(key.name) or any(_may_be_same(key, other, media) for media in used):
            return
        remedy = mapping_hint(other.kind, key.path)
        if any(map(_is_here, used)):
            remedy = f"To use both, put them in one list, or join their columns: --columns '{{{other.kind}s: a+b}}'."
        raise _error(key, f"a further {other.kind} that the model would not see", remedy, "unused media")

    def _refuse_only_media(self, key: UnusedKey) -> None:
        """For a row without media, which would be answered blind if the key names what it is about."""
        named, kind = _names_media(key.name), kind_of(key.value)
        text = str(key.value).strip() if isinstance(key.value, str | int | float) else ""
        is_id = bool(named and not kind and (named["id"] or named["kind"] == "vid"))
        if not (named or kind) or text.lower() in NO_VALUE or (text == "0" and not is_id):
            return
        if not named and not self._present_media(key):
            is_prose = re.search(r"\s|\.ts$", text)  # It may end with a file's name, and `.ts` is also TypeScript.
            asks_about_media = any(
                role == "user" and re.search("<image>|<video>", content)
                for role, content, _ in self.conversation.messages
            )
            if (is_prose or _DECORATION.search(key.name)) and not asks_about_media:
                return
        kind = kind or ("video" if named and named["kind"] in ("video", "vid") else "image")
        remedy = self._template_hint(key.path, text, kind) if is_id else mapping_hint(kind, key.path)
        raise _error(key, f"but is no known key, so the row would have no {kind}", remedy, "unused media")

    def _template_hint(self, path: str, name: str, kind: MediaKind) -> str:
        if (folder := folder_with(name, kind, self.media_root)) is not None:
            return f"To use the file of that name: {mapping_flag({kind: f'{folder}{{{path}}}'})}."
        example = f"{kind}s/{{{path}}}{'.jpg' if kind == 'image' else '.mp4'}"
        return f"Say which file it names, as in {mapping_flag({kind: example})}."


def refuse_two_spellings(row: Fields, keys: list[UnusedKey]) -> None:
    """Keys match whatever their case, so of `Answer` and `answer` only one can be read."""
    for key in keys:
        name = key.path.lower()
        if (
            isinstance(key.value, str)
            and not key.is_replaced
            and row.is_taken(name)
            and key.value != str(row.peek(name))
        ):
            raise DataError(
                f"{quoted(key.path)} holds {quoted(key.value)}, and {quoted(row.spelling(name))} holds "
                f"{quoted(row.peek(name))}",
                "Keys are read whatever their case. Rename the one that is not meant.",
                cause="ambiguous columns",
            )


def refuse_question_as_caption(keys: list[UnusedKey], caption_key: str, caption: str) -> None:
    answer = next((key.path for key in keys if key.name in LIKELY_ANSWERS), None)
    for key in keys:
        if key.name == "question_id" or ("?" in caption and (key.name == "qid" or key.path == answer)):
            mapping = {"question": caption_key, "answer": answer or "my_column"}
        elif NAMES_QUESTION.fullmatch(key.name) and str(key.value).rstrip().endswith("?") and not key.is_replaced:
            mapping = {"question": key.path, "answer": caption_key}
        else:
            continue
        raise DataError(
            f"{quoted(caption)} would be taught as a caption, but the key {quoted(key.path)} shows that the row asks a "
            "question",
            f"Map it: --columns '{{question: {mapping['question']}, answer: {mapping['answer']}}}', or "
            f"columns={mapping} in Python. If it is a caption, use --ignore-columns {key.path}.",
            cause="question read as a caption",
        )


def _error(key: UnusedKey, problem: str, remedy: str, cause: str) -> DataError:
    return DataError(
        f"{quoted(key.path)} holds {quoted(key.value)}, {problem}", f"{remedy} {ignoring_hint(key.path)}", cause=cause
    )


def _refuse_loss_flag(key: UnusedKey) -> None:
    name, flag = key.name, as_flag(key.value)
    if not key.is_nested:  # A row's `loss` may also be the score that some model got on it.
        turns_off = flag is False and bool(_LOSS_OFF.fullmatch(name)) and (name != "loss" or key.value is False)
    elif flag is False:
        turns_off = bool(_LOSS_OFF.fullmatch(name) or _LOSS_OFF_IN_MESSAGE.fullmatch(name))
    else:
        turns_off = name == "train_detail" or bool(flag and _LOSS_OFF_WHEN_TRUE.fullmatch(name))
    if turns_off and not key.is_in_prompt:
        remedy = 'Put "loss": false on each answer that is not to be learned.'
        raise _error(key, "which looks like a loss flag, but is not one that is read", remedy, "unused loss flag")


@lru_cache(maxsize=4096)
def _names_media(name: str) -> re.Match[str] | None:
    return _NAMES_MEDIA.fullmatch(name)


@lru_cache(maxsize=4096)
def _is_bookkeeping(name: str) -> bool:
    """The media of a preference pair's rejected side is not needed either."""
    return name.startswith("rejected_") or bool(_BOOKKEEPING.fullmatch(name) and not _names_media(name))


def _leaves(key: UnusedKey, levels: int) -> Iterator[UnusedKey]:
    """The single values under a key, each with its own path, but for bookkeeping."""
    if _is_bookkeeping(key.name):
        return
    value = key.value
    if isinstance(value, str) and len(value) < _LONGEST_CELL_EXAMINED:
        value = parse_cell_if_valid(value)
    if isinstance(value, list | tuple):
        children = [UnusedKey(key.path, item) for item in value[:_ITEMS_EXAMINED]]
    elif isinstance(value, Mapping) and not value.keys() <= {"bytes", "path"}:
        children = [UnusedKey(f"{key.path}.{name}", item) for name, item in value.items()]
    else:
        if not is_empty(value) and not isinstance(value, bool):
            yield key
        return
    for child in children if levels else ():
        yield from _leaves(child, levels - 1)


def _is_here(media: Media) -> bool:
    return media.data is not None or os.path.exists(media.paths[0])  # noqa: PTH110


def _may_be_same(key: UnusedKey, other: Media, media: Media) -> bool:
    if other.data is None and media.data is None:
        return os.path.realpath(other.path) in map(os.path.realpath, media.paths)
    if other.data is not None and media.data is not None:
        return other.data == media.data
    # Datasets often give one image both by name and embedded, and may have encoded it anew.
    file, embedded = (other, media) if other.data is None else (media, other)
    if key.name in _OWN_MEDIA_COLUMNS or Path(file.path).name == Path(embedded.path).name:
        return True
    return os.path.isfile(file.path) and Path(file.path).read_bytes() == embedded.data  # noqa: PTH113
