"""A recurrent cache to and from saved state: first as records, then as upstream's bytes."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from refengine.errors import StateError
from refengine.kernels.formats import FORMATS
from refengine.kernels.jit import Bytes, Floats

from ..batch import MAX_POS, UNKNOWN_TOKEN, Token
from ..protocol import Write
from ..saved import Cursor, SavedStream, SavedTensor, agree, check_seqs, pack
from .states import State, States

if TYPE_CHECKING:
    from .cache import RecurrentCache
    from .shape import RecurrentShape


def _order(shape: "RecurrentShape") -> list[tuple[int, str]]:
    """The tensors in the order that they are saved."""
    convs = [(i, p) for i in shape.layers for p in ("conv", "PLE") if p == "conv" or i in shape.ple]
    return convs + [(i, "SSM") for i in shape.layers]


def _labels(shape: "RecurrentShape") -> list[str]:
    return [f"layer {i} {part} states" for i, part in _order(shape)]


def _arrays(cache: "RecurrentCache") -> list[Floats]:
    return [getattr(cache.layers[i], part.lower()) for i, part in _order(cache.shape)]


# --- Saving


def save(cache: "RecurrentCache", seq: int | None) -> SavedStream:
    states = [s for s in cache.states.cells if (s.seqs if seq is None else seq in s.seqs)]
    stream = SavedStream([state.pos for state in states])
    # In the state of one sequence, upstream lists no sequence for the cell.
    stream.seqs = [tuple(sorted(state.seqs)) if seq is None else () for state in states]
    for label, array in zip(_labels(cache.shape), _arrays(cache), strict=True):
        by_channel = np.ascontiguousarray(array[[state.row for state in states]].swapaxes(1, 2))
        data = by_channel.reshape(len(states), array[0].size).view(np.uint8)
        stream.tensors.append(SavedTensor(label, FORMATS["f32"], data))
    return stream


def encode(shape: "RecurrentShape", stream: SavedStream) -> Iterator[bytes]:
    yield from stream.encode_cells()
    yield pack("2I", 0, shape.n_model_layers)
    for (_, part), tensor in zip(_order(shape), stream.tensors, strict=True):
        yield tensor.encode()[4 if part == "PLE" else 0 :]  # its type is that of the conv state


# --- Loading


def parse(shape: "RecurrentShape", name: str, cursor: Cursor) -> SavedStream:
    stream = cursor.cells(name)
    transposed, n_layers = cursor.numbers("2I", f"{name}: transposed, layers")
    agree(f"the {name} cache's transposition", transposed, 0)
    agree("the number of layers", n_layers, shape.n_model_layers)
    for (_, part), label in zip(_order(shape), _labels(shape), strict=True):
        read = _untyped if part == "PLE" else Cursor.tensor
        stream.tensors.append(read(cursor, label, len(stream.positions)))
    return stream


def _untyped(cursor: Cursor, label: str, n_cells: int) -> SavedTensor:
    (row_bytes,) = cursor.numbers("Q", f"{label}: bytes in a row")
    if row_bytes >= 2**31:
        raise StateError(f"damaged: {label} claim {row_bytes} bytes for each cell")
    data = cursor._take(n_cells * row_bytes, label).reshape(n_cells, row_bytes)
    return SavedTensor(label, FORMATS["f32"], data)


def load(
    cache: "RecurrentCache", stream: SavedStream, seq: int | None
) -> tuple[States, list[Write]]:
    """The new bookkeeping, and the writes that fill its rows."""
    tensors = list(zip(stream.tensors, _arrays(cache), strict=True))
    for tensor, array in tensors:
        agree(f"the type of {tensor.label}", tensor.format.name, "f32")
        agree(f"the size of {tensor.label}", tensor.data.shape[1], array[0].nbytes)
    states, rows = _whole(cache, stream) if seq is None else _one_sequence(cache, stream, seq)
    return states, [partial(_put, array, rows, tensor.data) for tensor, array in tensors]


def _whole(cache: "RecurrentCache", stream: SavedStream) -> tuple[States, list[int]]:
    check_seqs(stream.seqs, cache.n_seq_max)
    if stream.seqs:  # no sequence may have two states
        check_seqs([sum(stream.seqs, ())], cache.n_seq_max)
    saved = zip(stream.positions, stream.seqs, strict=True)
    used = [State(pos, frozenset(seqs), row) for row, (pos, seqs) in enumerate(saved, 1)]
    states = cache.states.emptied()
    states.cells[: len(used)] = used
    return states, [state.row for state in used]


def _one_sequence(
    cache: "RecurrentCache", stream: SavedStream, seq: int
) -> tuple[States, list[int]]:
    for seqs in stream.seqs:
        agree("a cell's number of sequences", len(seqs), 0)
    if len(stream.positions) > 1:
        raise StateError(f"damaged: one sequence has {len(stream.positions)} recurrent states")
    states, rows = cache.seq_rm(seq, 0, MAX_POS + 1).states.copy(), []
    for pos in stream.positions:
        rows += states.place([Token(UNKNOWN_TOKEN, pos, (seq,), None)], set()).targets.tolist()
    return states, rows


def _put(array: Floats, rows: list[int], data: Bytes) -> None:
    _, depth, n_channels = array.shape
    by_channel = np.frombuffer(data.tobytes(), "<f4").reshape(len(rows), n_channels, depth)
    array[rows] = by_channel.swapaxes(1, 2)
