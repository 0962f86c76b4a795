"""Where derived files are kept, how any file is written, and how a bad one is described."""

import errno
import mmap
import os
import reprlib
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

if TYPE_CHECKING:
    from pydantic import ValidationError


def cache_folder() -> Path:
    """The per-user home of compiled kernels and converted models. It is safe to delete."""
    return Path(os.environ.get("REFENGINE_CACHE") or platformdirs.user_cache_dir("refengine"))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a name to write to. It replaces `path` only if the block finishes."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem["loc"])
    found = problem["input"]
    shown = "" if isinstance(found, dict | list) else f" (found {reprlib.repr(found)})"
    return f"{place.lstrip('.') or whole}: {problem['msg']}{shown}"
