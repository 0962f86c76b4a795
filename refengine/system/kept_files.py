"""Keeping results in the cache folder, and doing without it when it cannot be written."""

import atexit
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from .files import cache_folder
from .partial_files import atomic_write, clear_abandoned, temporary_folder

_reported: set[Path] = set()


def kept_file(name: str, write: Callable[[Path], None]) -> Path:
    """The cache folder's file of this name, which `write` makes if it is not there.

    If it cannot be written there, it is made in a folder that lasts until this process ends.
    """
    kept = cache_folder() / name
    clear_abandoned(kept.parent)
    try:
        return _made(kept, write)
    except OSError as error:
        spare = _made(folder_of_this_run() / name, write)
        warn_not_kept(error)  # only now is it known that the cache folder was at fault
        return spare


def note_use(name: str, source: str) -> None:
    """For `refengine models`: what a kept model came from and, as the note's time, its last use.

    Touching the model itself would make it look changed, and its digest would be taken again.
    """
    with suppress(OSError):
        note = cache_folder() / "sources" / name
        note.parent.mkdir(exist_ok=True)
        with atomic_write(note) as partial:
            partial.write_bytes(os.fsencode(source))


def warn_not_kept(error: OSError) -> None:
    """Say, once, that the cache folder cannot be written."""
    if (folder := cache_folder()) not in _reported:
        _reported.add(folder)
        warnings.warn(
            f"cannot write to {folder} ({error.strerror or error}), so nothing is kept for later "
            "runs; set REFENGINE_CACHE to another folder",
            stacklevel=2,
        )


@cache
def folder_of_this_run() -> Path:
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    return until_exit.enter_context(temporary_folder())


def _made(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    return path
