"""What a row's readers left unused: an error if it evidently changes the row's meaning, and otherwise a count."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path

from hf_plm.conversation import Conversation, Media
from hf_plm.conversation.fields import UnusedKey, as_flag, is_empty
from hf_plm.data.choices import OPTION_COLUMN, OPTION_LISTS, as_options
from hf_plm.data.media_values import as_media, kind_of
from hf_plm.data.row_media import FILE_COLUMNS, MEDIA_COLUMNS
from hf_plm.data.shapes import CAPTION, CONTEXTS, LIKELY_ANSWERS, context_text
from hf_plm.data.values import ignoring_hint, mapping_hint, parse_cell_if_valid
from hf_plm.errors import DataError, first_few, plural, quoted

_NAMES_MEDIA = re.compile(
    r"(?!(?:has|is|with|n|num|total|max|min)_)(?:.*[_ -])?(?P<kind>image|img|picture|pic|photo|video)s?"
    r"[_ -]?(?:path|file|name|file_?name|url|uri|link|(?P<id>id|key|index))?s?"
)
_IS_BOOKKEEPING = re.compile(r"(.*[_ -])?(u{0,2}id|key|index|category|class|split|dataset)s?|__\w+__|rejected_.*")
_LOSS_OFF = re.compile(r"loss(_weight|_scale|_mask)?|(compute|has|use)_loss|train_on_.*")
_LOSS_OFF_IN_MESSAGE = re.compile(r"weight|train(ing|able)?|learn|mask")
_LOSS_ON_IN_MESSAGE = re.compile(r"mask(ed)?|ignore|no_loss|skip_loss")
_OWN_MEDIA_COLUMNS = {*MEDIA_COLUMNS["image"], *MEDIA_COLUMNS["video"], *FILE_COLUMNS}
_ITEMS_EXAMINED, _LEVELS_EXAMINED, _KEYS_NAMED = 8, 4, 30


@dataclass
class Findings:
    """What reading some rows has to report. Each count is of rows."""

    unused_keys: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    first_origins: dict[str, str] = field(default_factory=dict)  # of the warnings

    def __bool__(self) -> bool:
        return bool(self.unused_keys or self.warnings)

    def add(self, unused_keys: Iterable[str], warnings: Iterable[str], origin: str) -> None:
        for key in unused_keys:
            self.unused_keys[key] += 1
        for warning in warnings:
            self.warnings[warning] += 1
            self.first_origins.setdefault(warning, origin)

    def describe_warnings(self) -> list[str]:
        return [
            f"{self.first_origins[text]}{f' and {count - 1:,} more' if count > 1 else ''}: {text}"
            for text, count in self.warnings.items()
        ]


def describe_unused(counts: Mapping[str, int]) -> str:
    keys = [f"{quoted(key)} ({plural(count, 'row')})" for key, count in Counter(counts).most_common()]
    return f"Unused keys: {first_few(keys, _KEYS_NAMED)}. columns puts one to use, and ignore_columns silences it."


def review(
    unused: list[UnusedKey],
    conversation: Conversation,
    shape: str,
    media_root: str,
    is_ignored: Callable[[UnusedKey], bool],
) -> Iterator[str]:
    """Raises `DataError` for a key without which the row is not what its author meant. Yields warnings."""
    keys = [key for key in unused if not key.is_replaced]
    for key in keys:
        _refuse_loss_flag(key)
        _refuse_prompt_text(key, conversation)
    if shape == CAPTION:
        _refuse_question_as_caption(keys, conversation.messages[-1].content)
    leaves = [leaf for key in keys if not _is_bookkeeping(key.name) for leaf in _leaves(key, _LEVELS_EXAMINED)]
    for leaf in filterfalse(is_ignored, leaves):
        if conversation.media:
            _refuse_other_media(leaf, conversation.media, media_root)
        elif warning := _review_without_media(leaf, leaves, conversation, media_root):
            yield warning


def answer_list_warning(answer: str) -> str | None:
    """For an answer that is really a table's cell with several."""
    items = parse_cell_if_valid(answer) if answer.startswith(("['", '["')) else None
    if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        return None
    return (
        "the answer is a list written as text, and is taught as it stands. If it holds alternatives, call the column "
        f"answers. {mapping_hint('answers', 'answer')}"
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
        turns_off = name == "train_detail" or bool(flag and _LOSS_ON_IN_MESSAGE.fullmatch(name))
    if turns_off:
        remedy = 'Put "loss": false on each answer that is not to be learned.'
        raise _error(key, "which looks like a loss flag, but is not one that is read", remedy, "unused loss flag")


def _refuse_prompt_text(key: UnusedKey, conversation: Conversation) -> None:
    name = key.name
    if name in CONTEXTS:
        texts = [context_text(key.value) or repr(key.value)]
    elif name in OPTION_LISTS and (options := as_options(key.value)):
        texts = options.texts
    elif (name in OPTION_LISTS or (len(name) > 3 and OPTION_COLUMN.fullmatch(name))) and isinstance(key.value, str):
        texts = [key.value]
    else:
        return
    whole = "\n".join(message.content for message in conversation.messages)
    if not all(text.strip() in whole for text in texts):
        remedy = "Write it into the question, or give the row as question, answer, context and a list of options."
        raise _error(key, "which is not in the prompt", remedy, "unused options or context")


def _refuse_question_as_caption(keys: list[UnusedKey], caption: str) -> None:
    answer = next((key.path for key in keys if key.name in LIKELY_ANSWERS), None)
    for key in keys:
        if key.name in ("question_id", "qid") or (key.path == answer and "?" in caption):
            mapping = {"question": "text", "answer": answer or "my_column"}
        elif isinstance(key.value, str) and key.value.rstrip().endswith("?"):
            mapping = {"question": key.path, "answer": "text"}
        else:
            continue
        raise DataError(
            f"{quoted(caption)} would be taught as a caption, but the key {quoted(key.path)} shows that the row asks a "
            "question",
            f"Map it: --columns '{{question: {mapping['question']}, answer: {mapping['answer']}}}', or "
            f"columns={mapping} in Python. If it is a caption, use --ignore-columns {key.path}.",
            cause="question read as a caption",
        )


@lru_cache(maxsize=4096)
def _names_media(name: str) -> re.Match[str] | None:
    return _NAMES_MEDIA.fullmatch(name)


@lru_cache(maxsize=4096)
def _is_bookkeeping(name: str) -> bool:
    return bool(_IS_BOOKKEEPING.fullmatch(name)) and (name.startswith("rejected_") or not _names_media(name))


def _leaves(key: UnusedKey, levels: int) -> Iterator[UnusedKey]:
    """The single values under a key, each with its own path."""
    value = parse_cell_if_valid(key.value) if isinstance(key.value, str) and len(key.value) < 2**14 else key.value
    if isinstance(value, (list, tuple)):
        children = [UnusedKey(key.path, item) for item in value[:_ITEMS_EXAMINED]]
    elif isinstance(value, Mapping) and not value.keys() <= {"bytes", "path"}:
        children = [UnusedKey(f"{key.path}.{name}", item) for name, item in value.items()]
    else:
        if not is_empty(value) and not isinstance(value, bool):
            yield key
        return
    for child in children if levels else ():
        if not _is_bookkeeping(child.name):
            yield from _leaves(child, levels - 1)


def _present_media(key: UnusedKey, media_root: str) -> Media | None:
    """What the key holds, if that is a picture or video that is here: embedded, or a file."""
    if not (kind := kind_of(key.value)):
        return None
    try:
        media = as_media(key.value, kind, media_root)
    except DataError:
        return None
    return media if media.data is not None or os.path.isfile(media.path) else None  # noqa: PTH113


def _refuse_other_media(key: UnusedKey, used: tuple[Media, ...], media_root: str) -> None:
    other = _present_media(key, media_root)
    if other is None or any(_may_be_same(key, other, media) for media in used):
        return
    remedy = f"To use both, put them in one list, or map them: --columns '{{{other.kind}s: FIRST+{key.path}}}'."
    raise _error(key, f"a further {other.kind} that the model would not see", remedy, "unused media")


def _may_be_same(key: UnusedKey, other: Media, media: Media) -> bool:
    if other.data is None and media.data is None:
        return os.path.realpath(other.path) in map(os.path.realpath, media.paths)
    if other.data is not None and media.data is not None:
        return other.data == media.data
    # Datasets often give one picture both by name and embedded, and may have encoded it anew.
    file, embedded = (other, media) if other.data is None else (media, other)
    if key.name in _OWN_MEDIA_COLUMNS or Path(file.path).name == Path(embedded.path).name:
        return True
    return os.path.isfile(file.path) and Path(file.path).read_bytes() == embedded.data  # noqa: PTH113


def _review_without_media(key: UnusedKey, keys: list[UnusedKey], conversation: Conversation, root: str) -> str | None:
    named, kind = _names_media(key.name), kind_of(key.value)
    if not (named or kind):
        return None
    has_tag = any(role == "user" and re.search("<image>|<video>", text) for role, text, _ in conversation.messages)
    if named and not kind:  # An id alone may be bookkeeping, but not beside a tag or a clip's times.
        kind = "video" if named["kind"] == "video" else "image"
        is_evident = not named["id"] or has_tag or any(one.name.endswith("start_time") for one in keys)
        is_evident = is_evident and as_flag(key.value) is None
    else:  # Prose may end with a file's name, and `.ts` is also TypeScript.
        is_doubtful = isinstance(key.value, str) and re.search(r"\s|\.ts$", key.value)
        if is_doubtful and not (named or has_tag) and not _present_media(key, root):
            return None
        is_evident = bool(named or has_tag or not key.name.endswith(("source", "url")) or _present_media(key, root))
    hint = mapping_hint(str(kind), key.path)
    if is_evident:
        raise _error(key, f"but is no known key, so the row would have no {kind}", hint, "unused media")
    return f"the row has no media, though {quoted(key.path)} seems to name some. {hint}"
