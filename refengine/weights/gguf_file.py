"""A GGUF file: typed metadata, and tensors that stay on disk until they are touched."""

import math
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from refengine.errors import InvalidArgument, ModelError
from refengine.kernels.formats import FORMATS, Format, Tensor
from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.kernel_set import Kernels
from refengine.system.digests import digest_of
from refengine.system.pages import MappedFile

from ._scan import scan

T = TypeVar("T")

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "a Git LFS pointer, not the model itself; run `git lfs pull`"

INDICES = Format("i32", 26, 1, 4, activation="")  # no kernel computes with it, so FORMATS lacks it

_FORMAT_OF_KIND = {format.kind: format for format in FORMATS.values()}
_REQUIRED: Any = object()


class UnknownTensorType(ModelError):
    """A tensor is stored in a type that we cannot use in its place."""


class Entry(NamedTuple):
    sizes: tuple[int, ...]  # in ggml's order, the row first
    kind: int
    data: mmap.mmap
    start: int
    file: str  # for messages


class GgufFile:
    _joined = False
    adapters: Sequence[tuple["GgufFile", float]] = ()  # LoRA files for its matrices, with scales

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._used: set[str] = set()
        with self.blamed():
            data = _open(self.path)
            self._shards = [data]
            self.metadata, tensors, header_size = scan(data)
            alignment = self.get("general.alignment", int, 32)
            if alignment < 1 or alignment & (alignment - 1):
                raise ModelError(f"general.alignment is {alignment}, not a power of two")
            self.data_start = header_size + -header_size % alignment
        self.entries = {
            name: Entry(sizes, kind, data, self.data_start + offset, "the file")
            for name, (sizes, kind, offset) in tensors.items()
        }

    def join_shards(self) -> None:
        """A split model's metadata is in its first file, and its tensors are spread over all."""
        with self.blamed():
            count, own = self.get("split.count", int, 1), self.get("split.no", int, 0)
            if count <= 1 or self._joined:
                return
            stem = re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", self.path.name)
            if stem == self.path.name:
                raise ModelError(f"part of a split model must end in -0000N-of-{count:05}.gguf")
            if own:
                first = f"{stem}-00001-of-{count:05}.gguf"
                raise ModelError(f"this is shard {own + 1} of {count}; name the first, {first}")
            for i in range(1, count):
                path = self.path.with_name(f"{stem}-{i + 1:05}-of-{count:05}.gguf")
                if not path.exists():
                    raise ModelError(f"shard {i + 1} of {count} is missing: {path.name}")
                shard = GgufFile(path)
                if shard.get("split.no", int, 0) != i or shard.entries.keys() & self.entries:
                    raise ModelError(f"{path.name} is not shard {i + 1} of this model")
                self.entries |= {n: e._replace(file=path.name) for n, e in shard.entries.items()}
                self._shards += shard._shards
            self._joined = True

    def digests(self) -> list[bytes]:
        return [digest_of(data) for data in self._shards]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this file's name in front of whatever goes wrong inside."""
        try:
            yield
        except (ModelError, InvalidArgument) as error:
            raise ModelError(str(error), self.path) from None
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
        return tensor_name in self.entries

    def shape(self, name: str) -> tuple[int, ...]:
        """In NumPy's order, without leading ones."""
        if name not in self.entries:
            raise ModelError(f"the tensor {name} is missing")
        return _squeezed(self.entries[name].sizes[::-1])

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._map(name, shape, _FORMAT_OF_KIND)

    def _map(self, name: str, shape: tuple[int, ...], formats: dict[int, Format]) -> Tensor:
        """Map a tensor, after checking that it has this shape and lies inside the file."""
        if self.shape(name) != _squeezed(shape):
            raise ModelError(
                f"{name} has shape {self.shape(name)}; the model needs {_squeezed(shape)}"
            )
        _, kind, data, start, file = self.entries[name]
        if kind not in formats:
            raise UnknownTensorType(
                f"{name} has the tensor type {_type_name(kind)}, which is not implemented "
                f"(these are: {', '.join(format.name for format in formats.values())})"
            )
        format = formats[kind]
        stored = (*shape[:-1], format.row_bytes(shape[-1]))
        if start + (size := math.prod(stored)) > len(data):
            raise ModelError(
                f"truncated: {name} ends at byte {start + size} and {file} at {len(data)}"
            )
        self._used.add(name)
        return Tensor(format, np.frombuffer(data, np.uint8, size, start).reshape(stored))

    def floats(self, name: str, *shape: int) -> Floats:
        """A small tensor that is not multiplied as a matrix, such as a norm's weights."""
        tensor = self.tensor(name, *shape)
        return Kernels().dequantize(Tensor(tensor.format, tensor.data.copy()))

    def offset_of(self, name: str) -> int:
        return self.entries[name].start

    def tensor_names(self) -> list[str]:
        return list(self.entries)

    def indices(self, name: str, limit: int, *shape: int) -> Ints:
        """A table of whole numbers, each from 0 to one less than `limit`."""
        table = self._map(name, shape, {INDICES.kind: INDICES}).data.copy().view(np.int32)
        if not 0 <= table.min() <= table.max() < limit:
            raise ModelError(f"{name} must hold numbers from 0 to {limit - 1}")
        return table

    def type_of(self, name: str) -> str:
        return _type_name(self.entries[name].kind).lower()

    def types(self) -> set[str]:
        """Of the weights, which tables of indices are not."""
        return set(map(self.type_of, self.entries)) - {INDICES.name}

    def ignore(self, prefix: str) -> None:
        self._used.update(name for name in self.entries if name.startswith(prefix))

    def unused_tensors(self) -> list[str]:
        return [name for name in self.entries if name not in self._used]


def _open(path: Path) -> MappedFile:
    if path.exists() and not path.is_file():
        raise ModelError("not a regular file")
    with path.open("rb") as file:
        start = file.read(24)
        if start.startswith(LFS_POINTER):
            raise ModelError(LFS_ADVICE)
        if not start.startswith(b"GGUF"):
            raise ModelError(
                f"not a GGUF file: it {f'starts {start[:4]!r}' if start else 'is empty'}"
            )
        version = int.from_bytes(start[4:8], "little")
        if len(start) >= 8 and int.from_bytes(start[4:8], "big") in (1, 2, 3):
            raise ModelError("a big-endian GGUF file; get the model's little-endian one")
        if len(start) >= 8 and version not in (2, 3):
            raise ModelError(f"GGUF version {version}; versions 2 and 3 are read")
        return MappedFile.of(file)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


def _type_name(kind: int) -> str:
    if kind in _FORMAT_OF_KIND:
        return _FORMAT_OF_KIND[kind].name
    from gguf import GGMLQuantizationType  # slow to import, and needed only for this message

    return {known.value: known.name for known in GGMLQuantizationType}.get(kind, f"number {kind}")
