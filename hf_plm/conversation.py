"""The types that every row becomes, whatever shape it was written in."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from hf_plm.errors import DataError, quoted

IGNORE_INDEX = -100
"""The label of a position that carries no loss."""

LOSS_FLAGS = ("loss", "weight", "loss_weight")
"""Keys that keep an answer out of the loss, when they are false or 0."""

TILINGS = ("thumb+tile", "vanilla", "fit")
OVERFLOWS = ("cut", "shrink")
FORMAT_NAMES = ("plm_sft", "warmup", "chatml")

MediaKind = Literal["image", "video"]

_ROLES = {
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "system": "system",
    "developer": "system",
}
_TOOL_ROLES = {"tool", "function", "function_call", "tool_call", "tool_response", "observation", "ipython"}


class Message(NamedTuple):
    """One turn. `<image>` and `<video>` in a user's content mark where media goes."""

    role: str
    content: str
    loss: bool = True


class Media(NamedTuple):
    """A picture or video: a file at `path`, or its bytes in `data`."""

    kind: MediaKind
    path: str = ""
    data: bytes | None = None
    start_time: float | None = None
    end_time: float | None = None
    bbox_map: str | None = None  # JSON, frame index → corners; text keeps it hashable and flat in Arrow

    @property
    def name(self) -> str:
        return f"{self.kind} {self.path!r}" if self.path else f"embedded {self.kind}"


class Conversation(NamedTuple):
    messages: tuple[Message, ...]
    media: tuple[Media, ...] = ()
    regions: str | None = None  # JSON with bbox, width and height
    answers: tuple[str, ...] = ()  # every accepted form of the last answer, where the row gives several
    origin: str = ""


def conversations_in(batch: Mapping[str, list[Any]]) -> Iterator[Conversation]:
    """The conversations in a batch of rows from `read_conversations`."""
    if not all(column in batch for column in Conversation._fields):
        raise DataError(f"these rows have the columns {list(batch)}", "Pass them through read_conversations first.")
    for messages, media, regions, answers, origin in zip(*(batch[name] for name in Conversation._fields), strict=True):
        yield Conversation(
            tuple([Message(**message) for message in messages]),
            tuple([Media(**item) for item in media]),
            regions,
            tuple(answers),
            origin,
        )


def standard_role(role: Any, index: int) -> str:
    """`user`, `assistant` or `system`, from any common spelling."""
    name = role.strip().lower() if isinstance(role, str) else ""
    if name in _ROLES:
        return _ROLES[name]
    if name in _TOOL_ROLES:
        raise tool_call_error(f"message {index + 1} has the role {quoted(role)}")
    raise DataError(
        f"message {index + 1} has the unknown role {quoted(role)}",
        "Use user (or human), assistant (or gpt) or system.",
        cause="unknown role",
    )


def tool_call_error(problem: str) -> DataError:
    return DataError(
        f"{problem}, but PLM has no tool calls",
        "Write the call as the text of an assistant turn, or remove the row.",
        cause="tool call",
    )
