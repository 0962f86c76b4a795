"""Keeping packed weights on disk, if REFENGINE_KEEP_PACKED is 1.

A later process then maps them, where it would have read and packed the whole model. The files take
as much room as the model, so this is off unless it is asked for.
"""

import hashlib
import math
import mmap
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from refengine.errors import InvalidArgument
from refengine.system.files import atomic_write, cache_folder
from refengine.system.kept_files import warn_not_kept
from refengine.system.pages import MappedFile, place_in_file

from ..compiled_files import version_of_kernels
from ..formats import Tensor
from ..jit import Bytes

_LEAST_BYTES = 1 << 20  # less is quick to pack, and each mapped file holds a descriptor


def path_for(matrices: Iterable[Tensor], n_bytes: int) -> Path | None:
    """packed/MODEL/VERSION/MATRICES, or None if these are not to be kept."""
    wanted = os.environ.get("REFENGINE_KEEP_PACKED") or "0"
    if wanted not in ("0", "1"):
        raise InvalidArgument(f"REFENGINE_KEEP_PACKED is {wanted!r}, but must be 0 or 1")
    if wanted == "0" or n_bytes < _LEAST_BYTES:
        return None
    files: list[MappedFile] = []
    places = []
    for matrix in matrices:
        if not (place := place_in_file(matrix.data)):
            return None
        files.append(place[0])
        places.append((place[0].stamp, place[1], matrix.data.shape, matrix.format.name))
    model, version = _digest(files[0].path), _digest(files[0].stamp, version_of_kernels())
    return cache_folder() / "packed" / model / version / _digest(places)


def load(path: Path, shape: tuple[int, ...]) -> Bytes | None:
    """None if the file is missing or has the wrong size."""
    try:
        with path.open("rb") as file:  # writable, so that kernels are compiled for one array type
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # the second is for an empty file
        return None
    return np.frombuffer(pages, np.uint8).reshape(shape) if len(pages) == math.prod(shape) else None


def save(path: Path, panels: Bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for version in path.parent.parent.iterdir():
            if version != path.parent:  # the model or the kernels have changed since
                shutil.rmtree(version, ignore_errors=True)
        with atomic_write(path) as partial, partial.open("wb") as file:
            file.write(panels.data)
            file.flush()
            os.fsync(file.fileno())  # nothing checks the bytes later, so a crash must not lose any
    except OSError as error:
        warn_not_kept(error)


def _digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
