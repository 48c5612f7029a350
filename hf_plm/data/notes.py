"""Warnings about a source as a whole. They are kept with its cache, so that every run and `check` repeat them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

_recorded: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(text: str) -> None:
    logger.warning("%s", text)
    if (notes := _recorded.get()) is not None:
        notes.append(text)


@contextmanager
def recording_notes() -> Iterator[list[str]]:
    notes: list[str] = []
    token = _recorded.set(notes)
    try:
        yield notes
    finally:
        _recorded.reset(token)
