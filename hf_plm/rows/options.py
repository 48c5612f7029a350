"""How a row is parsed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ParseOptions:
    columns: Mapping[str, str] | None = None
    ignore_columns: Sequence[str] = ()
    used_columns: Sequence[str] = ()  # by a score or a reward; unlike ignored ones, readers still see them
    refuse_blind_rows: bool = False  # Even an id that seems to name a row's missing media is an error.
    for_prompts: bool = False  # Rows need no answer.
    default_question: str | None = None  # for rows that have none
    keep_columns: bool = False  # for scores and rewards

    def __post_init__(self) -> None:
        if isinstance(self.ignore_columns, str):
            object.__setattr__(self, "ignore_columns", [self.ignore_columns])
