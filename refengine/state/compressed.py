"""A compressed cache to and from saved state: its window, and then its compressors.

Each compressor has two *tables*: its rows, which a partial state leaves out, and its state.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from refengine.errors import StateError
from refengine.kernels.formats import FORMATS, Format
from refengine.kernels.jit import Bytes
from refengine.memory.attention.cache import AttentionCache
from refengine.memory.compressed.cache import CompressedCache
from refengine.memory.compressed.shape import CompressedShape
from refengine.memory.protocol import Write
from refengine.memory.settings import MAX_CELLS, MAX_SEQUENCES

from . import attention
from .records import Cursor, SavedStream, SavedTensor, agree, pack

_ROWS_VERSION, _STATE_VERSION = 2, 1


@dataclass
class SavedTable(SavedStream):
    """It has no cells. Each tensor is [n_streams * n_rows, row_bytes]."""

    compressor: str = ""
    is_state: bool = False
    n_streams: int = 0
    n_rows: int = 0  # in each stream

    def label(self, layer: int, part: str) -> str:
        return f"layer {layer} {self.compressor} {part}"

    @property
    def parts(self) -> tuple[str, ...]:
        """The tensors of each layer."""
        return ("state kv", "state scores") if self.is_state else ("rows",)


def _split(streams: list[SavedStream]) -> tuple[list[SavedStream], list[SavedTable]]:
    tables = [each for each in streams if isinstance(each, SavedTable)]
    return streams[: len(streams) - len(tables)], tables


def _empty_tables(shape: CompressedShape, partial: bool) -> list[SavedTable]:
    """In the order that they are saved."""
    kinds = [True] if partial else [False, True]
    return [SavedTable(compressor=name, is_state=k) for k in kinds for name in shape.compressors]


def _arrays(cache: CompressedCache, table: SavedTable) -> Iterator[tuple[str, Format, Bytes]]:
    """Where the table's tensors are, each [n_streams, n_rows, row_bytes]."""
    format = FORMATS["f32"] if table.is_state else cache.settings.type_k
    for layer in cache.compressor_shapes[table.compressor].layers:
        rows, *state = cache.layers[layer].compressors[table.compressor].by_stream
        for part, array in zip(table.parts, state if table.is_state else [rows], strict=True):
            yield table.label(layer, part), format, array


# --- Saving


def save(
    shape: CompressedShape, cache: CompressedCache, seq: int | None, partial: bool
) -> list[SavedStream]:
    streams = range(len(cache.streams)) if seq is None else [seq]
    sources = [cache.stored_in(stream) for stream in streams]
    erased = [stream in cache.to_erase for stream in streams]
    tables = _empty_tables(shape, partial)
    for table in tables:
        compressor, table.n_streams = shape.compressors[table.compressor], len(streams)
        table.n_rows = compressor.state[0] if table.is_state else compressor.n_rows(cache.settings)
        if seq is not None and not table.is_state:
            table.n_rows = min(table.n_rows, cache.n_blocks(seq, compressor.ratio))
        for label, format, array in _arrays(cache, table):
            data = array[sources, : table.n_rows]
            data[erased] = 0
            table.tensors.append(SavedTensor(label, format, data.reshape(-1, array.shape[2])))
    return [*attention.save(shape, cache, seq, partial), *tables]


def encode(shape: CompressedShape, streams: list[SavedStream]) -> Iterator[bytes]:
    window, tables = _split(streams)
    yield from attention.encode(shape, window)
    for table in tables:
        compressor, tensors = shape.compressors[table.compressor], iter(table.tensors)
        if table.is_state:
            yield pack("4I", _STATE_VERSION, compressor.ratio, *compressor.state)
        else:
            yield pack("2I", _ROWS_VERSION, table.n_rows)
        yield pack("2I", table.n_streams, len(compressor.layers))
        width = compressor.state[1] if table.is_state else compressor.row.key_dim
        for layer in compressor.layers:
            yield pack("I", layer)
            for tensor in (next(tensors) for _ in table.parts):
                yield pack("i3Q", tensor.format.kind, width, table.n_rows, tensor.data.shape[1])
                yield tensor.data.tobytes()


# --- Loading


def parse(shape: CompressedShape, name: str, cursor: Cursor) -> list[SavedStream]:
    def expect(layout: str, what: str, *values: int) -> None:
        agree(what, cursor.numbers(layout, what), values)

    window = attention.parse(shape, name, cursor)
    tables = _empty_tables(shape, cursor.partial)
    for table in tables:
        name, compressor = table.compressor, shape.compressors[table.compressor]
        if table.is_state:
            what = f"{name}: the state's version, ratio, depth and width"
            expect("4I", what, _STATE_VERSION, compressor.ratio, *compressor.state)
            table.n_rows, width = compressor.state
        else:
            expect("I", f"{name}: the rows' version", _ROWS_VERSION)
            table.n_rows, width = cursor.count(f"{name}: rows", MAX_CELLS), compressor.row.key_dim
        table.n_streams = cursor.count(f"{name}: streams", MAX_SEQUENCES)
        expect("I", f"{name}: the number of layers", len(compressor.layers))
        for layer in compressor.layers:
            expect("I", f"{name}: the layer", layer)
            for label in (table.label(layer, part) for part in table.parts):
                kind, *sizes, row_bytes = cursor.numbers("i3Q", f"{label}: type and sizes")
                agree(f"the width and number of {label}", sizes, [width, table.n_rows])
                n_rows = table.n_streams * table.n_rows
                table.tensors.append(cursor.rows(label, kind, n_rows, row_bytes))
    return [*window, *tables]


def load(
    shape: CompressedShape,
    name: str,
    cache: CompressedCache,
    saved: list[SavedStream],
    seq: int | None,
) -> tuple[AttentionCache, list[Write]]:
    window, tables = _split(saved)
    loaded, writes = attention.load(shape, name, cache, window, seq)
    streams = slice(None) if seq is None else slice(seq, seq + 1)
    for table in tables:
        what = f"the number of streams of {table.compressor}"
        agree(what, table.n_streams, len(cache.streams[streams]))
        for tensor, (_, format, array) in zip(table.tensors, _arrays(cache, table), strict=True):
            _, room, row_bytes = array.shape
            agree(f"the type of {tensor.label}", tensor.format.name, format.name)
            agree(f"the size of one of {tensor.label}", tensor.data.shape[1], row_bytes)
            if table.n_rows > room:
                raise StateError(
                    f"the state has {table.n_rows} {tensor.label}, with room for {room}"
                )
            data = tensor.data.reshape(table.n_streams, table.n_rows, row_bytes)
            writes.append(partial(np.copyto, array[streams, : table.n_rows], data))
            writes.append(partial(array[streams, table.n_rows :].fill, 0))
    return loaded, writes
