"""The ways in which people write a conversation as a row: one function each, which takes the keys that it uses."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeGuard

from hf_plm.core.annotation import NO_ANNOTATION, Annotation
from hf_plm.core.conversation import Media, MediaKind, Rejected
from hf_plm.errors import DataError, bad_value, quoted
from hf_plm.rows.answers import (
    AGREED_ANSWER,
    ALL_ANSWERS,
    ANSWERS,
    RowAnswer,
    as_written,
    holds_boxes,
    list_error,
    take_answer,
    take_listed,
    texts_in_cell,
)
from hf_plm.rows.boxes import read_boxes
from hf_plm.rows.captions import refuse_labels
from hf_plm.rows.choices import ANSWER_INDICES, ANSWER_TEXT, OPTION_LISTS, OPTIONS_PROMPT, take_options
from hf_plm.rows.fields import (
    Fields,
    Number,
    as_list,
    as_text,
    is_empty,
    mapping_flag,
    mapping_hint,
    normalize_key,
    parse_cell_if_valid,
)
from hf_plm.rows.json_labels import MEDIA_KEYS, is_json_label
from hf_plm.rows.media import as_media, match_media, media_list, with_own_media
from hf_plm.rows.messages import MediaPart, ParsedMessage, message_fields, parse_content, parse_message, tool_call_error

SYSTEM_TEXTS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
_NO_LABEL = "It has no label or text. Check that its file of labels is there, and that its split is a labelled one."
CONTEXTS = ("context", "passage")
CAPTION, QUESTION_ANSWER, PREFERENCE = "caption", "question and answer", "preference pair"
LIKELY_ANSWERS = ("label", "gt", "gt_answer", "ground_truth", "target", "solution", "multiple_choice_answer", "a")

CHATS = ("conversations", "messages", "conversation", "contents", "texts")
QUESTIONS = ("question", "query", "input")
_COMPLETIONS = ("completion", "answer", "response", "output")
CAPTIONS = ("text", "caption", "captions", "cls", ANSWER_TEXT)
_CHOSEN, _REJECTED = ("chosen", "preferred_output"), ("rejected", "non_preferred_output")
_LIKELY_QUESTIONS = ("text", "q", "problem", "caption")

SWIFT_COLUMNS = ("rejected_response", "rejected_messages", "rejected_images", "rejected_videos")
_KINDS: tuple[MediaKind, ...] = ("image", "video")


class Dialogue(NamedTuple):
    messages: list[ParsedMessage]
    answers: tuple[str, ...] = ()  # every accepted form of the last answer, where the row gives several
    annotation: Annotation = NO_ANNOTATION


class RowFormat(NamedTuple):
    name: str
    keys: tuple[str, ...]  # any of which marks a row as having this format
    read: Callable[[Fields], Dialogue]


def _chat(row: Fields) -> Dialogue:
    return Dialogue(read_messages(row, row.find(*CHATS) or CHATS[0]))


def _question_answer(row: Fields) -> Dialogue:
    """Alpaca's rows too."""
    names = ("output", *ALL_ANSWERS) if "instruction" in row else ALL_ANSWERS
    given = take_answer(row, _require(row, names, "answer", LIKELY_ANSWERS))
    messages, answer = _question(row, row.find(*QUESTIONS) or "question", given)
    return Dialogue([*messages, _answer(answer.taught, answer.name)], answer.accepted, answer.annotation)


def _prompt_completion(row: Fields) -> Dialogue:
    name = _require(row, ("completion", *ALL_ANSWERS), "completion", LIKELY_ANSWERS)
    value = row.peek(name)
    is_messages = name in _COMPLETIONS and _holds_messages(value) and not holds_boxes(value)
    if name != "completion" and isinstance(value, list | tuple):
        is_messages = is_messages and all(_may_be_messages(item) for item in value)
    given = RowAnswer("", name) if is_messages else take_answer(row, name)
    if _holds_messages(row.peek("prompt")):
        prompt = _without_loss(read_messages(row, "prompt"))
        if name in ANSWER_INDICES:
            raise _no_options(name)
    else:
        prompt, given = _question(row, "prompt", given)
    answer = read_messages(row, name) if is_messages else [_answer(given.taught, name)]
    if prompt and prompt[-1].role == "assistant":  # Only the loss tells where a started answer ends.
        answer = [message._replace(loss=True) for message in answer[:1]] + answer[1:] or [_answer("", name)]
    return Dialogue(prompt + answer, given.accepted, given.annotation)


def _caption(row: Fields) -> Dialogue:
    name = row.find(*CAPTIONS) or CAPTIONS[0]
    captions, caption = take_listed(row, "captions"), row.take(name)
    if name == ANSWER_TEXT:
        caption = as_written(caption, name)
    elif name == "captions" and captions:
        caption = captions[0]
    elif isinstance(caption, list | tuple) or texts_in_cell(caption):
        raise list_error(row, name, "captions")
    elif isinstance(caption, str):
        refuse_labels(caption, row.spelling(name), _INNER_COLUMNS)
    return Dialogue([ParsedMessage("user", [""]), _answer(caption, name)], captions)


def _prefix_suffix(row: Fields) -> Dialogue:
    """Roboflow's and PaliGemma's."""
    return Dialogue(_exchange(row.take("prefix"), row.take("suffix"), "prefix", "suffix"))


def _preference(row: Fields) -> Dialogue:
    return _read_side(row, _CHOSEN)


def _read_answer(row: Fields, name: str) -> list[ParsedMessage]:
    """One side of a pair: text, a message or a list of messages."""
    value = row.peek(name)
    if holds_boxes(value) or (is_json_label(value) and not _may_be_messages(value)):
        return [_answer(as_written(row.take(name), name), name)]
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value):
        side = [_answer(item, name) for item in as_list(row.take(name), name)]
    elif _holds_messages(value):
        side = read_messages(row, name)
    elif message := row.take_object(name):
        side = [parse_message(message, 0)]
    elif _is_message(cell := parse_cell_if_valid(value)):
        row.take(name)
        side = [parse_message(row.child(cell, name), 0)]
    else:
        side = [_answer(row.take(name), name)]
    if len(side) > 1 and all(message.role == "assistant" for message in side):
        raise _several_answers(name, value, len(side))
    return side


def _several_answers(name: str, value: object, count: int) -> DataError:
    problem = f"{name} holds {count} answers, {quoted(value)}, but a pair has one on each side"
    return DataError(problem, "Write a row for each pair.", cause="several answers on one side")


def _refuse_rejected_cell(row: Fields, chosen: list[ParsedMessage]) -> None:
    """A table's cell may list several rejected answers. The chosen one shows whether a list was asked for."""
    name = row.find(*_REJECTED, "rejected_response") or ""
    items = texts_in_cell(row.peek(name))
    if len(items) > 1 and not any(str(part).startswith("[") for message in chosen[-1:] for part in message.parts):
        raise _several_answers(name, row.peek(name), len(items))


def _read_side(row: Fields, names: tuple[str, ...]) -> Dialogue:
    """The prompt of a preference pair, and the answer under one of these keys."""
    name = row.find(*names) or names[0]
    side = _read_answer(row, name)
    questions = [index for index, message in enumerate(side) if message.role == "user"]
    has_prompt = row.find("prompt", "instruction", *CHATS, *QUESTIONS)
    if questions and not (side[0].role == "assistant" and has_prompt):
        return Dialogue(_whole_side(row, name, side, questions[-1]))
    if request := row.take_object("input"):  # as OpenAI writes it
        refuse_tools(request)
        prompt = read_messages(request, "messages")
    elif _holds_messages(row.peek("prompt")):
        prompt = read_messages(row, "prompt")
        if not (prompt and _is_a_side(row, prompt[-1])):  # A last turn of the assistant's starts both answers.
            return Dialogue(_without_loss(prompt) + side)
    elif chat := row.find(*CHATS):
        prompt = read_messages(row, chat)
    else:
        prompt, _ = _question(row, row.find("prompt", *QUESTIONS) or "prompt", RowAnswer("", name))
    if questions and prompt[:1] == side[:1] and _first_question(prompt) == _first_question(side):
        return Dialogue(_whole_side(row, name, side, questions[-1]))  # Both open with the assistant's greeting.
    while prompt and prompt[-1].role == "assistant":
        prompt.pop()
    return Dialogue(_without_loss(prompt) + side)


def _whole_side(row: Fields, name: str, side: list[ParsedMessage], last_question: int) -> list[ParsedMessage]:
    """A side that asks its own questions. Messages beside it either repeat its start, or come before it."""
    first_own = _first_own_turn(row, last_question)
    side = _without_loss(side[:first_own]) + side[first_own:]
    key = next((key for key in row.find_all(("prompt", *CHATS)) if _holds_messages(row.peek(key))), None)
    given = read_messages(row, key) if key else []
    asked, own = _first_question(given), _first_question(side)
    is_earlier = given and given[-1].role == "assistant" and not _is_a_side(row, given[-1])
    if asked == own or ((asked in own or own in asked) and not is_earlier):
        system = [message for message in given[:1] if message.role == "system" and side[0].role != "system"]
        repeats_only_text = not any(isinstance(part, MediaPart) for one in side for part in one.parts)
        if repeats_only_text and _has_media(given):
            questions = iter([message for message in given if message.role == "user"])
            side = [next(questions, message) if message.role == "user" else message for message in side]
        return system + side
    if side[0].role == "user" and given[-1].role == "assistant":
        return _without_loss(given) + side
    if side[0].role == "user" and _first_question(given[-1:]) == own:
        return _without_loss(given) + side[1:]
    raise DataError(
        f"{key} asks {quoted(asked)}, but {name} starts anew with {quoted(own)}",
        f"Start {name} with the answer. If it is the whole conversation, use --ignore-columns {key}.",
        cause="unused options or context",
    )


def _has_media(messages: list[ParsedMessage]) -> bool:
    return any(isinstance(part, MediaPart) and part.source is not None for one in messages for part in one.parts)


def _first_question(messages: list[ParsedMessage]) -> str:
    parts = next((message.parts for message in messages if message.role == "user"), [])
    return "".join(part for part in parts if isinstance(part, str)).replace("<image>", "").strip()


def _is_a_side(row: Fields, message: ParsedMessage) -> bool:
    """Whether the message only repeats one of a pair's answers."""
    sides = (_read_answer(row, name) for name in row.find_all((*_CHOSEN, *_REJECTED)))
    return message.role == "assistant" and any(side and side[-1].parts == message.parts for side in sides)


def _first_own_turn(row: Fields, at_most: int) -> int:
    """The turns that both sides share are the prompt."""
    sides = (parse_cell_if_valid(row.peek(row.find(*names) or "")) for names in (_CHOSEN, _REJECTED))
    pairs = zip(*(side if isinstance(side, list | tuple) else () for side in sides), strict=False)
    return min(next((index for index, (one, other) in enumerate(pairs) if one != other), at_most), at_most)


ROW_FORMATS = [
    RowFormat("conversations", ("conversations", "conversation"), _chat),
    RowFormat("messages", ("messages",), _chat),
    RowFormat("texts", ("texts",), _chat),
    RowFormat("alpaca", ("instruction",), _question_answer),
    RowFormat(QUESTION_ANSWER, ("question", "query"), _question_answer),
    RowFormat("prompt and completion", ("prompt", "completion"), _prompt_completion),
    RowFormat(QUESTION_ANSWER, ("input", *ANSWERS), _question_answer),
    RowFormat(CAPTION, ("text", "caption", "captions"), _caption),
    # In WebDataset's classification sets, the class is all the text there is.
    RowFormat(CAPTION, ("cls",), _caption),
    RowFormat("contents", ("contents",), _chat),
    RowFormat("prefix and suffix", ("prefix", "suffix"), _prefix_suffix),
    RowFormat(CAPTION, (ANSWER_TEXT,), _caption),
]
"""The first format that fits a row is used, unless the row is a preference pair."""

TEXT_COLUMNS = frozenset(key for row_format in ROW_FORMATS for key in row_format.keys)
PAIR_COLUMNS = (*_CHOSEN, *_REJECTED)
OTHER_COLUMNS = (*SYSTEM_TEXTS, *CONTEXTS, *OPTION_LISTS, *ANSWER_INDICES, AGREED_ANSWER, "history", "kto_tag")
_INNER_COLUMNS = TEXT_COLUMNS | {*PAIR_COLUMNS, *OPTION_LISTS}


def row_format_of(row: Fields) -> RowFormat:
    chosen = row.find(*_CHOSEN)
    if chosen and row.find(*_REJECTED) and not isinstance(row.peek(chosen), bool):
        return RowFormat(PREFERENCE, _CHOSEN, _preference)
    for row_format in ROW_FORMATS:
        if row.find(*row_format.keys):
            return row_format
    if empty := TEXT_COLUMNS.intersection(map(normalize_key, row.given_keys)):
        raise DataError(
            f"{' and '.join(sorted(empty))} hold(s) null", "Give the row text, or remove it.", cause="missing text"
        )
    remedy = f"Use conversations, messages, or question and answer. {mapping_hint('question')}"
    if _is_only_media(row):
        remedy = _NO_LABEL
    elif "id" in row and "label" in row and not row.find(*MEDIA_KEYS):  # as in a competition's table
        remedy = f"If id names an image, give its path, as in {mapping_flag({'image': 'images/{id}.jpg'})}. {remedy}"
    raise DataError(
        f"the row's keys {quoted(row.given_keys)} fit no known row format", remedy, cause="unknown row format"
    )


def with_system_text(row: Fields, messages: list[ParsedMessage]) -> list[ParsedMessage]:
    """A system message among the messages wins over the row's."""
    names = [name for name in row.find_all(SYSTEM_TEXTS) if not is_empty(row.peek(name))]
    names = [name for name in names if name == "system" or not isinstance(row.peek(name), Number | int)]  # an id
    if not names or (messages and messages[0].role == "system"):
        return messages
    fields, key = row, names[0]
    if message := row.take_object(key):  # Gemini's is a message.
        message.take("role")
        fields, key = message, message.find("parts", "content", "text") or "parts"
    return [ParsedMessage("system", parse_content(fields, key, names[0])), *messages]


def refuse_tools(row: Fields) -> None:
    if (tools := row.take("tools")) not in (None, "", "[]", []):
        raise tool_call_error(f"the row has the tools {quoted(tools)}")


def read_messages(parent: Fields, name: str, is_saved: bool = False) -> list[ParsedMessage]:
    """A list whose items are messages, or pairs of a question and its answer."""
    messages = []
    for index, item in enumerate(as_list(parent.take(name), name)):
        fields = message_fields(parent, item, name, index)
        question = None if fields.find("role", "from") else fields.find("user", "human", *QUESTIONS)
        if question is None:
            messages.append(with_own_media(parse_message(fields, index), fields))
            if is_saved:  # `read_conversations` gives this to every message, not only to answers.
                fields.take("loss")
            continue
        answer = fields.find("assistant", "gpt", "bot", *_COMPLETIONS) or "assistant"
        asked, answered = _exchange(
            fields.take(question), fields.take(answer), f"a {question} text", f"an {answer} text"
        )
        exchange = [with_own_media(asked, fields), answered]
        messages += exchange if index else with_system_text(fields, exchange)
    return messages


def _question(row: Fields, name: str, answer: RowAnswer) -> tuple[list[ParsedMessage], RowAnswer]:
    """The row's history, then its context, instruction, question, input and options; and the answer that fits those."""
    messages = []
    for pair in as_list(row.take("history") or [], "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise bad_value("an item of history", pair, "[question, answer]")
        messages += _exchange(pair[0], pair[1], "a question in history", "an answer in history")
    keys = dict.fromkeys(("instruction", name, "input"))
    _require(row, tuple(keys), name, _LIKELY_QUESTIONS)
    text = "\n".join(filter(None, [as_text(row.take(key), key) for key in keys if key in row]))
    options = take_options(row, answer.taught)
    for key in (*CONTEXTS, "hint") if options else CONTEXTS:  # ScienceQA and MMBench call their context a hint.
        if key in row and (context := context_text(row.peek(key))) is not None:
            row.take(key)
            text = text if context in text or context == "nan" else f"{context}\n{text}"
    if options and (template := row.peek(OPTIONS_PROMPT)) and not options.are_listed_in(text):
        text, answer = options.in_template(str(template), text), answer.among(options, row).in_brackets(options)
        answer = answer._replace(annotation=answer.annotation._replace(template=str(template)))
    elif options:
        text, answer = options.added_to(text), answer.among(options, row)
    elif answer.name in ANSWER_INDICES:
        raise _no_options(answer.name)
    return [*messages, ParsedMessage("user", [text])], answer


def _no_options(name: str) -> DataError:
    return DataError(f"the row has {name}, but no options", mapping_hint("options"), cause="missing text")


def context_text(value: object) -> str | None:
    """None unless it is text, or a list of passages."""
    passages = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(passage, str) and not isinstance(passage, Number) for passage in passages):
        return None
    return "\n".join(as_text(passage, "the context") for passage in passages)


def _require(row: Fields, names: tuple[str, ...], ours: str, likely: tuple[str, ...]) -> str:
    """The first of these keys that the row has. Without one, the error suggests a key among those `likely`."""
    if name := row.find(*names):
        return name
    if null := set(names).intersection(map(normalize_key, row.given_keys)):
        raise DataError(f"{min(null)} is null or missing", "Give it text, or remove the row.", cause="missing text")
    guess = row.find(*likely)
    hint = mapping_hint(ours, row.spelling(guess) if guess else "my_column")
    raise DataError(
        f"the row has no {ours} among its keys {', '.join(map(quoted, row.given_keys[:30]))}",
        _NO_LABEL if _is_only_media(row) and not guess else hint,
        cause="missing text",
    )


def _is_only_media(row: Fields) -> bool:
    return set(map(normalize_key, row.given_keys)) <= {*MEDIA_KEYS, "label", "labels", "class", "category", "split"}


def _holds_messages(value: object) -> bool:
    """Text does only if it is a table's cell with a list of them."""
    if not isinstance(value, str):
        return isinstance(value, list | tuple)
    items = parse_cell_if_valid(value) if value.startswith("[{") else None
    return isinstance(items, list) and all(map(_is_message, items))


def _may_be_messages(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    keys = ("role", "from", "content", "parts", "user", "assistant", "gpt")
    return any(isinstance(item, Mapping) and not item.keys().isdisjoint(keys) for item in items)


def _is_message(item: object) -> TypeGuard[dict[str, object]]:
    return isinstance(item, dict) and (item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"})


def _answer(value: object, name: str) -> ParsedMessage:
    return ParsedMessage("assistant", [as_text(value, name)])


def _exchange(question: object, answer: object, question_name: str, answer_name: str) -> list[ParsedMessage]:
    return [ParsedMessage("user", [as_text(question, question_name)]), _answer(answer, answer_name)]


def _without_loss(messages: list[ParsedMessage]) -> list[ParsedMessage]:
    return [message._replace(loss=False) for message in messages]


def is_chat(row: Fields) -> bool:
    """Whether the row's prompt is written as messages."""
    return bool(row.find(*CHATS)) or _holds_messages(row.peek("prompt"))


def read_rejected(
    row: Fields, row_format: str, chosen: list[ParsedMessage], chosen_media: tuple[Media, ...], media_root: str
) -> Rejected | None:
    """None if the row is no pair."""
    swift_keys = [name for name in row.find_all(SWIFT_COLUMNS) if not is_empty(row.peek(name))]
    if row_format != PREFERENCE and not swift_keys:
        return None
    try:
        if row_format == PREFERENCE:
            parsed = _read_side(row, _REJECTED).messages
        elif name := next((key for key in ("rejected_messages", "rejected_response") if key in swift_keys), None):
            is_cell = name == "rejected_messages" and not isinstance(row.peek(name), list | tuple)
            parsed = read_messages(row, name) if is_cell else _read_answer(row, name)
            if not parsed or parsed[0].role == "assistant":
                last_question = max((index for index, one in enumerate(chosen) if one.role == "user"), default=-1)
                has_greeting = len(parsed) > 1 and parsed[0].parts == chosen[0].parts
                parsed = parsed if has_greeting else chosen[: last_question + 1] + parsed
        else:
            parsed = chosen
        _refuse_rejected_cell(row, chosen)
        messages, media = match_media(row, with_system_text(row, parsed), media_root)
        messages, regions = read_boxes(row, messages)
        media = tuple(item for kind in _KINDS for item in _own_media(row, kind, media, media_root))
    except DataError as error:
        return Rejected.unreadable(error)
    return Rejected(messages, None if media == chosen_media else media, regions)


def _own_media(row: Fields, kind: MediaKind, shared: tuple[Media, ...], media_root: str) -> list[Media]:
    own = [as_media(item, kind, media_root) for item in media_list(row.take(f"rejected_{kind}s"))]
    return own or [item for item in shared if item.kind == kind]
