"""A recurrent cache to and from saved state: first as records, then as upstream's bytes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from refengine.errors import StateError
from refengine.kernels.formats import FORMATS
from refengine.kernels.jit import Bytes, Floats
from refengine.memory.batch import MAX_POS, UNKNOWN_TOKEN, Token
from refengine.memory.protocol import Write
from refengine.memory.recurrent.cache import RecurrentCache
from refengine.memory.recurrent.shape import RecurrentShape
from refengine.memory.recurrent.states import State, States

from .records import Cursor, SavedStream, SavedTensor, agree, check_seqs, pack


def _order(shape: RecurrentShape) -> list[tuple[int, str]]:
    """The tensors in the order that they are saved."""
    convs = [(i, p) for i in shape.layers for p in ("conv", "PLE") if p == "conv" or i in shape.ple]
    return convs + [(i, "SSM") for i in shape.layers]


def _label(layer: int, part: str) -> str:
    return f"layer {layer} {part} states"


def _arrays(shape: RecurrentShape, cache: RecurrentCache) -> dict[str, Floats]:
    return {_label(i, part): getattr(cache.layers[i], part.lower()) for i, part in _order(shape)}


# --- Saving


def save(
    shape: RecurrentShape, cache: RecurrentCache, seq: int | None, partial: bool
) -> list[SavedStream]:
    states = [s for s in cache.states.cells if (s.seqs if seq is None else seq in s.seqs)]
    stream = SavedStream([state.pos for state in states])
    # In the state of one sequence, upstream lists no sequence for the cell.
    stream.seqs = [tuple(sorted(state.seqs)) if seq is None else () for state in states]
    for label, array in _arrays(shape, cache).items():
        by_channel = np.ascontiguousarray(array[[state.row for state in states]].swapaxes(1, 2))
        data = by_channel.reshape(len(states), array[0].size).view(np.uint8)
        stream.tensors.append(SavedTensor(label, FORMATS["f32"], data))
    return [stream]


def encode(shape: RecurrentShape, streams: list[SavedStream]) -> Iterator[bytes]:
    (stream,) = streams
    yield from stream.encode_cells()
    yield pack("2I", 0, shape.n_model_layers)
    for (_, part), tensor in zip(_order(shape), stream.tensors, strict=True):
        yield tensor.encode()[4 if part == "PLE" else 0 :]  # its type is that of the conv state


# --- Loading


def parse(shape: RecurrentShape, name: str, cursor: Cursor) -> list[SavedStream]:
    stream = cursor.cells(name)
    transposed, n_layers = cursor.numbers("2I", f"{name}: transposed, layers")
    agree(f"the {name} cache's transposition", transposed, 0)
    agree("the number of layers", n_layers, shape.n_model_layers)
    for i, part in _order(shape):
        label, n_cells = _label(i, part), len(stream.positions)
        if part == "PLE":
            (row_bytes,) = cursor.numbers("Q", f"{label}: bytes in a row")
            stream.tensors.append(cursor.rows(label, FORMATS["f32"].kind, n_cells, row_bytes))
        else:
            stream.tensors.append(cursor.tensor(label, n_cells))
    return [stream]


def load(
    shape: RecurrentShape,
    name: str,
    cache: RecurrentCache,
    streams: list[SavedStream],
    seq: int | None,
) -> tuple[RecurrentCache, list[Write]]:
    (stream,) = streams
    tensors = list(zip(stream.tensors, _arrays(shape, cache).values(), strict=True))
    for tensor, array in tensors:
        agree(f"the type of {tensor.label}", tensor.format.name, "f32")
        agree(f"the size of {tensor.label}", tensor.data.shape[1], array[0].nbytes)
    states, rows = _whole(cache, stream) if seq is None else _one_sequence(cache, stream, seq)
    writes: list[Write] = [partial(_put, array, rows, tensor.data) for tensor, array in tensors]
    return replace(cache, states=states), writes


def _whole(cache: RecurrentCache, stream: SavedStream) -> tuple[States, list[int]]:
    check_seqs(stream.seqs, cache.n_seq_max)
    if stream.seqs:  # no sequence may have two states
        check_seqs([sum(stream.seqs, ())], cache.n_seq_max)
    saved = zip(stream.positions, stream.seqs, strict=True)
    used = [State(pos, frozenset(seqs), row) for row, (pos, seqs) in enumerate(saved, 1)]
    states = cache.states.emptied()
    states.cells[: len(used)] = used
    return states, [state.row for state in used]


def _one_sequence(cache: RecurrentCache, stream: SavedStream, seq: int) -> tuple[States, list[int]]:
    for seqs in stream.seqs:
        agree("a cell's number of sequences", len(seqs), 0)
    if len(stream.positions) > 1:
        raise StateError(f"damaged: one sequence has {len(stream.positions)} recurrent states")
    states, rows = cache.seq_rm(seq, 0, MAX_POS + 1).states.copy(), []
    for pos in stream.positions:
        rows += states.place([Token(UNKNOWN_TOKEN, pos, (seq,), None)], set()).slots.tolist()
    return states, rows


def _put(array: Floats, rows: list[int], data: Bytes) -> None:
    _, depth, n_channels = array.shape
    by_channel = np.frombuffer(data.tobytes(), "<f4").reshape(len(rows), n_channels, depth)
    array[rows] = by_channel.swapaxes(1, 2)
