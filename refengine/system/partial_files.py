"""Writing a file so that nobody ever sees half of it, and clearing up after killed writers.

Unfinished work has a name that ends in `.partial`, and its process holds a lock on it. The system
drops that lock however the process ends, so whatever can be locked has been abandoned.
"""

import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial", re.DOTALL)


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a name to write to. Its bytes reach `path` only if the block finishes.

    A link is followed, a file keeps its mode, and a pipe or a device is written to.
    private: let only its owner read the file, whatever its mode was.
    """
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and stat.S_ISDIR(old.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))

    descriptor = descriptor_named(path)
    if descriptor is None and (old is None or stat.S_ISREG(old.st_mode)):
        target = path.resolve()
        with _partial(target, 0o600 if old or private else 0o666) as partial:
            yield partial
            if old and not private:
                with suppress(OSError):  # only root may give a file to another user
                    os.chown(partial, old.st_uid, old.st_gid)
                with suppress(OSError):  # some file systems have no modes
                    partial.chmod(stat.S_IMODE(old.st_mode))
            partial.replace(target)
    else:  # writers may seek, which a pipe cannot, so they still get a regular file
        with _partial(Path(tempfile.gettempdir(), "refengine"), 0o600) as partial:
            yield partial
            stream = path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")
            with stream, partial.open("rb") as finished:
                shutil.copyfileobj(finished, stream)


def descriptor_named(path: Path) -> int | None:
    """1 for /dev/stdout, and so on. Opening such a path again could empty the file behind it."""
    for _ in range(40):  # as many links as Linux follows
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder that is removed at the end or, if we are killed, by a later run."""
    with _partial(Path(tempfile.gettempdir(), "refengine"), stat.S_IFDIR | 0o700) as folder:
        yield folder


def clear_abandoned(folder: Path) -> None:
    """Remove what killed processes left half written in this folder."""
    with suppress(OSError):
        for name in filter(PARTIAL_NAME.fullmatch, os.listdir(folder)):  # noqa: PTH208 - quicker
            with suppress(OSError):  # it is in use, or gone, or another user's
                descriptor = os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.fstat(descriptor).st_uid == os.geteuid():
                        _remove(folder / name)
                finally:
                    os.close(descriptor)


def is_locked(path: Path) -> bool:
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False


@contextmanager
def _partial(target: Path, mode: int) -> Iterator[Path]:
    """A new file or folder beside `target`, which is locked during the block and then removed."""
    clear_abandoned(target.parent)
    process = os.getpid()
    while True:
        partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial")
        if stat.S_ISDIR(mode):
            partial.mkdir(stat.S_IMODE(mode))
            descriptor = os.open(partial, os.O_RDONLY)
        else:
            descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            with suppress(OSError):  # where there are no locks, nobody clears files either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if partial.exists():  # another process may have cleared it just before we locked it
                yield partial
                return
        finally:
            if os.getpid() == process:  # a forked child must leave its parent's work alone
                _remove(partial)
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
