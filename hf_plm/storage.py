"""Folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_plm.errors import UsageError


def expanded(path: str | os.PathLike[str]) -> str:
    """A path or Hub name as text, with `~` written out and nothing else changed."""
    return os.path.expanduser(path)  # noqa: PTH111


def require_unused(folder: Path, remedy: str = "Choose another folder, or delete it.") -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists and is not empty. {remedy}")


def partial_folder(folder: Path) -> Path:
    """Where a folder is written before it gets its name."""
    folder = folder.resolve()
    return folder.with_name(f".{folder.name}.partial")


def publish(folder: Path) -> None:
    """Give a finished folder its name, once its files would survive a power cut."""
    partial = partial_folder(folder)
    for path in partial.rglob("*"):
        if path.is_file():
            with path.open("rb+") as stream:
                os.fsync(stream.fileno())
    partial.replace(folder.resolve())


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    require_unused(folder)
    partial = partial_folder(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def open_up_weights(folder: Path) -> None:
    """safetensors writes files for their owner alone; give them the permissions that their folder has."""
    for path in folder.glob("*.safetensors"):
        with suppress(OSError):  # Some mounts have no permissions to change.
            path.chmod(folder.stat().st_mode & 0o666)
