"""Where derived files are kept, how any file is written, and how a bad one is described."""

import errno
import mmap
import os
import reprlib
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from .partial_files import atomic_write

if TYPE_CHECKING:
    from pydantic import ValidationError

__all__ = ["atomic_write", "cache_folder", "first_problem", "read_mapped"]


def cache_folder() -> Path:
    """The per-user home of compiled kernels and converted models. It is safe to delete."""
    if chosen := os.environ.get("REFENGINE_CACHE"):
        return Path(chosen)
    usual = Path(platformdirs.user_cache_dir("refengine"))
    folders = [usual]
    # For a read-only home. Compiled code is loaded from here, so nobody else may write to it.
    with suppress(OSError):  # there may be no temporary folder either
        folders.append(Path(tempfile.gettempdir()) / f"refengine-{os.getuid()}")
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            facts = folder.lstat()
            is_private = facts.st_uid == os.getuid() and not facts.st_mode & 0o022
            if os.access(folder, os.W_OK) and (folder == usual or is_private):
                return folder
    return usual


def read_mapped(path: Path) -> memoryview:
    """A file's bytes, read only as they are touched."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    with path.open("rb") as file:
        is_empty = not file.read(1)  # which cannot be mapped
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def first_problem(error: "ValidationError", whole: str = "the file") -> str:
    """One line on what is wrong in a JSON file, and where."""
    problem = error.errors()[0]
    keys = [key for key in problem["loc"] if key != "constrained-int"]  # a union's arm, no field
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
    found = problem["input"]
    shown = "" if isinstance(found, dict | list) else f" (found {reprlib.repr(found)})"
    return f"{place.lstrip('.') or whole}: {problem['msg']}{shown}"
