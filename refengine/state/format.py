"""Upstream's state bytes. docs/state.md lays them out.

They do not say which leaves there are, so reading them takes the model's layout.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refengine.errors import StateError
from refengine.kernels.formats import FORMATS
from refengine.kernels.jit import Bytes
from refengine.memory.layout import AttentionShape, Layout, RecurrentShape

WHOLE_FILE, SEQUENCE_FILE, SEQUENCE_BUFFER = 0x6767736E, 0x67677371, 0xAF143CD8
VERSIONS = {WHOLE_FILE: 11, SEQUENCE_FILE: 4}
MAX_STREAMS = MAX_SEQUENCES = 256
MAX_CELLS = 2**24

_FORMAT_OF_KIND = {format.kind: format for format in FORMATS.values()}


@dataclass
class Rows:
    """One layer's keys, values or state, for all the saved cells."""

    label: str
    kind: int
    data: Bytes  # [n_cells, row_bytes]
    transposed: bool = False  # on disk, value by value and not cell by cell

    @property
    def type(self) -> str:
        return _FORMAT_OF_KIND[self.kind].name


@dataclass
class Stream:
    positions: list[int] = field(default_factory=list)
    seqs: list[tuple[int, ...]] = field(default_factory=list)
    v_transposed: bool = False
    hadamard_sizes: tuple[int, ...] = (0, 0)
    tensors: list[Rows] = field(default_factory=list)


@dataclass
class Saved:
    architecture: str | None = None  # only the state of a whole context names it
    seq: int | None = None  # the sequence that it came from: -1 for all, None if it does not say
    tokens: list[int] | None = None  # only a file has these
    leaves: dict[str, list[Stream]] = field(default_factory=dict)  # a recurrent leaf has one stream

    @property
    def is_whole(self) -> bool:
        return self.architecture is not None or self.seq == -1


def saved_leaves(layout: Layout, partial: bool) -> Layout:
    """A partial state leaves out what can be rewound: the leaves that keep every token."""
    return {
        name: shape
        for name, shape in layout.items()
        if not partial or isinstance(shape, RecurrentShape) or shape.window
    }


def labels(shape: AttentionShape | RecurrentShape) -> list[str]:
    """A leaf's tensors, in the order that they are saved."""
    if isinstance(shape, RecurrentShape):
        return [f"layer {i} {part}" for part in ("inputs", "state") for i in shape.layers]
    with_values = [i for i, layer in shape.layers.items() if layer.kind == "heads"]
    return [f"layer {i} keys" for i in shape.layers] + [f"layer {i} values" for i in with_values]


# --- Writing


def encode(saved: Saved, layout: Layout) -> Iterator[bytes]:
    if saved.tokens is not None:
        magic = WHOLE_FILE if saved.architecture else SEQUENCE_FILE
        yield _pack(
            f"3I{len(saved.tokens)}i", magic, VERSIONS[magic], len(saved.tokens), *saved.tokens
        )
    if saved.architecture:
        yield _pack("I", len(saved.architecture)) + saved.architecture.encode()
    elif saved.tokens is None:
        yield _pack("Ii", SEQUENCE_BUFFER, saved.seq)

    for name, streams in saved.leaves.items():
        shape = layout[name]
        if isinstance(shape, AttentionShape):
            yield _pack("I", len(streams))
        for stream in streams:
            yield _pack("I", len(stream.positions))
            for pos, seqs in zip(stream.positions, stream.seqs, strict=True):
                yield _pack(f"iI{len(seqs)}i", pos, len(seqs), *seqs)
            if isinstance(shape, RecurrentShape):
                yield _pack("2I", 0, shape.n_model_layers)
            elif stream.positions:
                yield _pack("4I", stream.v_transposed, len(shape.layers), *stream.hadamard_sizes)
            yield from map(_encode_rows, stream.tensors)


def _encode_rows(rows: Rows) -> bytes:
    if not rows.transposed:
        return _pack("iQ", rows.kind, rows.data.shape[1]) + rows.data.tobytes()
    values = rows.data.view(f"V{_FORMAT_OF_KIND[rows.kind].block_bytes}")
    return _pack("iII", rows.kind, values.itemsize, values.shape[1]) + values.T.tobytes()


def _pack(layout: str, *values: Any) -> bytes:
    return struct.pack(f"<{layout}", *values)


# --- Reading


class Reader:
    """Every count is checked against the bytes that are left before anything is made of it."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self.data, self.at = np.frombuffer(data, np.uint8), 0
        self.saved = Saved()  # as far as it has been read
        self.fields: list[tuple[int, int, str, Any]] | None = None  # start, size, name and value

    def read(self, layout: Layout, architecture: str, partial: bool = False) -> Saved:
        self._container(architecture)
        for name, shape in saved_leaves(layout, partial).items():
            n_streams = 1
            if isinstance(shape, AttentionShape):
                n_streams = self._count(f"{name}: streams", MAX_STREAMS)
            self.saved.leaves[name] = [self._stream(name, shape) for _ in range(n_streams)]
        if self.at < len(self.data):
            raise StateError(f"the state ends at byte {self.at}, but there are {len(self.data)}")
        return self.saved

    def _container(self, architecture: str) -> None:
        magic = int(self.data[:4].view("<u4")[0]) if len(self.data) >= 4 else 0
        if magic in VERSIONS:
            _, version = self._numbers("2I", "magic and version")
            if version != VERSIONS[magic]:
                raise StateError(f"the file has version {version}, and {VERSIONS[magic]} is read")
            n_tokens = self._count("tokens", MAX_CELLS)
            self.saved.tokens = list(self._numbers(f"{n_tokens}i", "the tokens"))
        if magic == SEQUENCE_BUFFER:
            self.saved.seq = self._numbers("Ii", "magic and sequence id")[1]
        elif magic != SEQUENCE_FILE:
            (length,) = self._numbers("I", "length of the architecture's name")
            if not 0 < length <= 64:
                raise StateError(f"not a saved state: it starts {self.data[:4].tobytes()!r}")
            (name,) = self._numbers(f"{length}s", "architecture")
            self.saved.architecture = name.decode(errors="replace")
            agree("the architecture", self.saved.architecture, architecture)

    def _stream(self, leaf: str, shape: AttentionShape | RecurrentShape) -> Stream:
        stream, n_cells = Stream(), self._count(f"{leaf}: cells", MAX_CELLS)
        for _ in range(n_cells):
            pos, n_seqs = self._numbers("iI", f"{leaf}: a cell's position and number of sequences")
            if n_seqs > MAX_SEQUENCES:
                raise StateError(f"damaged: a cell before byte {self.at} has {n_seqs} sequences")
            stream.positions.append(pos)
            stream.seqs.append(self._numbers(f"{n_seqs}i", f"{leaf}: its sequences"))

        if isinstance(shape, RecurrentShape):
            transposed, n_layers = self._numbers("2I", f"{leaf}: transposed, layers")
            agree(f"the {leaf} cache's transposition", transposed, 0)
            agree("the number of layers", n_layers, shape.n_model_layers)
        elif n_cells:
            header = self._numbers("4I", f"{leaf}: V transposed, layers, Hadamard sizes of K and V")
            stream.v_transposed, stream.hadamard_sizes = bool(header[0]), header[2:]
            agree(f"the number of layers in the {leaf} cache", header[1], len(shape.layers))
        else:
            return stream
        for label in labels(shape):
            transposed = stream.v_transposed and label.endswith("values")
            stream.tensors.append(self._rows(label, n_cells, transposed))
        return stream

    def _rows(self, label: str, n_cells: int, transposed: bool) -> Rows:
        sizes = "type, value size, values in a row" if transposed else "type, bytes in a row"
        kind, *size = self._numbers("iII" if transposed else "iQ", f"{label}: {sizes}")
        if kind not in _FORMAT_OF_KIND:
            raise StateError(f"{label} have the unknown type {kind}")
        if (row_bytes := math.prod(size)) >= 2**31:
            raise StateError(f"damaged: {label} claim {row_bytes} bytes for each cell")
        data = self._take(n_cells * row_bytes, label)
        if transposed:
            agree(f"the size of one of {label}", size[0], _FORMAT_OF_KIND[kind].block_bytes)
            data = data.reshape(size[1], n_cells, size[0]).swapaxes(0, 1)
        return Rows(label, kind, data.reshape(n_cells, row_bytes), transposed)

    def _count(self, what: str, limit: int) -> int:
        (n,) = self._numbers("I", what)
        if n > limit:
            raise StateError(f"damaged: before byte {self.at} it claims {n} ({what}), over {limit}")
        return int(n)

    def _numbers(self, layout: str, what: str) -> tuple[Any, ...]:
        values = struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}"), what).data)
        if self.fields and values:
            self.fields[-1] = (*self.fields[-1][:3], values)
        return values

    def _take(self, size: int, what: str) -> Bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise StateError(
                f"truncated or damaged: it needs {self.at} bytes ({what}) and has {len(self.data)}"
            )
        if self.fields is not None and size:
            self.fields.append((start, size, what, None))
        return self.data[start : self.at]


def read_either(data: memoryview, layout: Layout, architecture: str) -> Saved:
    """A state that may or may not be partial."""
    try:
        return Reader(data).read(layout, architecture)
    except StateError:
        with suppress(StateError):
            return Reader(data).read(layout, architecture, partial=True)
        raise


def agree(what: str, saved: object, here: object) -> None:
    if saved != here:
        raise StateError(f"{what} is {saved!r} in the state, but {here!r} here")
