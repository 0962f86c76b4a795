"""The SHA-256 of a mapped file, which is kept, since a large model takes seconds to read."""

import hashlib
import time
from contextlib import suppress

from .files import atomic_write, cache_folder
from .pages import MappedFile

_LEAST_BYTES = 1 << 26  # less is quick to read again
_SETTLED_NS = 3 * 10**9  # some file systems give two writes within two seconds the same time


def digest_of(file: MappedFile) -> bytes:
    """Of what was mapped, even if another file now has its name."""
    if len(file) < _LEAST_BYTES or time.time_ns() - file.stamp.changed_ns < _SETTLED_NS:
        return hashlib.sha256(file).digest()
    name = hashlib.sha256(repr((file.path, file.stamp)).encode()).hexdigest()[:32]
    kept = cache_folder() / "digests" / name
    with suppress(OSError):
        if len(digest := kept.read_bytes()) == hashlib.sha256().digest_size:
            return digest
    digest = hashlib.sha256(file).digest()
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(kept) as partial:
            partial.write_bytes(digest)
    return digest
