"""Errors that are the user's to mend. The command line prints them without a traceback."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 3


class UsageError(ValueError):
    """A setting, model or tokenizer that cannot work."""


class DataError(UsageError):
    """A row or file that cannot be used.

    `origin` is the file and row, `problem` names the value, `remedy` says what to do, and `cause` is a short label
    shared by all errors of one kind.
    """

    def __init__(self, problem: str, remedy: str = "", *, cause: str = "bad data", origin: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy
        self.cause = cause
        self.origin = origin

    def __str__(self) -> str:
        place = f"{self.origin}: " if self.origin else ""
        return f"{place}{self.problem}. {self.remedy}" if self.remedy else f"{place}{self.problem}"

    def at(self, origin: str) -> "DataError":
        """Name the row, unless one is named already."""
        self.origin = self.origin or origin
        return self

    def to_dict(self) -> dict[str, str]:
        return {"origin": self.origin, "cause": self.cause, "problem": self.problem, "remedy": self.remedy}


class RanksFailed(UsageError):
    """The ranks that `replication_factor` started did not finish. `status` is negative if a signal killed one."""

    def __init__(self, status: int) -> None:
        super().__init__(
            f"A rank was killed by signal {-status}; out of memory?"
            if status < 0
            else "The ranks stopped; see their message above."
        )
        self.status = status


def quoted(value: Any) -> str:
    """A user's value for a message: short, with control characters escaped."""
    return _SHORT.repr(value)


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {quoted(value)}. Use one of: {', '.join(choices)}.")


def require_at_least(minimum: float, **values: float | None) -> None:
    """Check each named value that is set."""
    for name, value in values.items():
        if value is not None and not value >= minimum:
            raise UsageError(f"{name} is {value}. It must be at least {minimum}.")


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """The settings that `before` records and `now` gives another value, in words; empty if there are none."""
    changed = (name for name in before if before[name] != now.get(name))
    return "; ".join(f"{name} was {quoted(before[name])} and is now {quoted(now.get(name))}" for name in changed)


def suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(
        f" Did you mean {match}?" for match in difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    )
