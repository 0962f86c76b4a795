"""A GGUF file: typed metadata, and tensors that stay on disk until they are touched."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from refengine.errors import InvalidArgument, ModelError
from refengine.kernels.formats import FORMATS, Tensor
from refengine.kernels.jit import Floats
from refengine.kernels.spec.kernel_set import Kernels

from ._scan import scan

T = TypeVar("T")

_FORMAT_OF_KIND = {format.kind: format for format in FORMATS.values()}
_REQUIRED: Any = object()


class GgufFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._used: set[str] = set()
        with self.blamed():
            self._map = _open(self.path)
            self.metadata, self._tensors, header_size = scan(self._map)
            alignment = self.get("general.alignment", int, 32)
            if alignment < 1 or alignment & (alignment - 1):
                raise ModelError(f"general.alignment is {alignment}, not a power of two")
            self._data_start = header_size + -header_size % alignment

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this file's name in front of whatever goes wrong inside."""
        try:
            yield
        except (ModelError, InvalidArgument) as error:
            raise ModelError(f"{self.path}: {error}") from None
        except OSError as error:
            raise ModelError(f"{self.path}: {error.strerror or error}") from None

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        if key not in self.metadata:
            if default is _REQUIRED:
                raise ModelError(f"the metadata key {key} is missing")
            return default
        value = self.metadata[key]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise ModelError(f"{key} is of type {type(value).__name__}, not {kind.__name__}")
        if isinstance(value, float) and not math.isfinite(value):
            raise ModelError(f"{key} is {value}")
        return value

    def count(self, key: str, default: int = _REQUIRED) -> int:
        """A size, which must be positive."""
        value = self.get(key, int, default)
        if not 0 < value < 2**31:
            raise ModelError(f"{key} is {value}, which is no possible size")
        return value

    def __contains__(self, tensor_name: str) -> bool:
        return tensor_name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        """In NumPy's order, without leading ones."""
        if name not in self._tensors:
            raise ModelError(f"the tensor {name} is missing")
        return _squeezed(self._tensors[name][0][::-1])

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Map a tensor, after checking that it has this shape and lies inside the file."""
        if self.shape(name) != _squeezed(shape):
            raise ModelError(f"{name} has shape {self.shape(name)}; the metadata implies {shape}")
        _, kind, offset = self._tensors[name]
        if kind not in _FORMAT_OF_KIND:
            raise ModelError(
                f"{name} has the tensor type {_type_name(kind)}, which is not implemented "
                f"(these are: {', '.join(FORMATS)})"
            )
        format = _FORMAT_OF_KIND[kind]
        stored = (*shape[:-1], format.row_bytes(shape[-1]))
        start, size = self._data_start + offset, math.prod(stored)
        if start + size > len(self._map):
            raise ModelError(
                f"truncated: {name} ends at byte {start + size} and the file at {len(self._map)}"
            )
        self._used.add(name)
        return Tensor(format, np.frombuffer(self._map, np.uint8, size, start).reshape(stored))

    def floats(self, name: str, *shape: int) -> Floats:
        """A small tensor that is not multiplied as a matrix, such as a norm's weights."""
        tensor = self.tensor(name, *shape)
        return Kernels().dequantize(Tensor(tensor.format, tensor.data.copy()))

    def tensor_names(self) -> list[str]:
        return list(self._tensors)

    def types(self) -> set[str]:
        return {_type_name(kind).lower() for _, kind, _ in self._tensors.values()}

    def ignore(self, prefix: str) -> None:
        self._used.update(name for name in self._tensors if name.startswith(prefix))

    def unused_tensors(self) -> list[str]:
        return [name for name in self._tensors if name not in self._used]


def _open(path: Path) -> mmap.mmap:
    if path.exists() and not path.is_file():
        raise ModelError("not a regular file")
    with path.open("rb") as file:
        start = file.read(24)
        if start.startswith(b"version https://git-lfs"):
            raise ModelError("a Git LFS pointer, not the model itself; run `git lfs pull`")
        if not start.startswith(b"GGUF"):
            raise ModelError(
                f"not a GGUF file: it {f'starts {start[:4]!r}' if start else 'is empty'}"
            )
        version = int.from_bytes(start[4:8], "little")
        if len(start) >= 8 and version not in (2, 3):
            raise ModelError(f"GGUF version {version}; little-endian versions 2 and 3 are read")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


def _type_name(kind: int) -> str:
    if kind in _FORMAT_OF_KIND:
        return _FORMAT_OF_KIND[kind].name
    from gguf import GGMLQuantizationType  # slow to import, and needed only for this message

    return {known.value: known.name for known in GGMLQuantizationType}.get(kind, f"number {kind}")
