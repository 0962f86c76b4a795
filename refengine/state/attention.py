"""An attention cache to and from saved state: first as records, then as upstream's bytes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from refengine.errors import StateError
from refengine.kernels.formats import Tensor
from refengine.kernels.jit import Bytes, Ints
from refengine.memory.attention.cache import AttentionCache
from refengine.memory.attention.cells import Cells, Indices, indices_of
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.attention.storage import LayerStorage
from refengine.memory.batch import UNKNOWN_TOKEN, Token
from refengine.memory.protocol import Write
from refengine.memory.settings import MAX_SEQUENCES, Settings

from .records import Cursor, SavedStream, SavedTensor, agree, check_seqs, pack


def _order(shape: AttentionShape) -> list[tuple[int, str]]:
    """The tensors in the order that they are saved: every layer's keys, then their values."""
    with_values = [i for i, layer in shape.layers.items() if layer.stores_values]
    return [(i, "keys") for i in shape.layers] + [(i, "values") for i in with_values]


# --- Saving


def save(
    shape: AttentionShape, cache: AttentionCache, seq: int | None, partial: bool
) -> list[SavedStream]:
    return [_save_stream(shape, cache, stream, seq) for stream in range(len(cache.streams))]


def _save_stream(
    shape: AttentionShape, cache: AttentionCache, stream: int, seq: int | None
) -> SavedStream:
    cells, settings = cache.streams[stream], cache.settings
    chosen = cells.used() if seq is None else cells.of(seq)
    if not chosen.any():
        return SavedStream()
    if seq is not None:  # one sequence is saved only as far back as its last token could see
        first, _ = shape.window.span(int(cells.pos[chosen].max()))
        chosen = chosen & (cells.pos >= first)
    indices = indices_of(chosen)

    rows, deltas = cache.stored_at(stream, indices), cells.shift[indices]
    taken = {i: _up_to_date(cache.layers[i], rows, deltas) for i in shape.layers}
    tensors, v_transposed = [], not settings.flash_attn
    for i, part in _order(shape):
        is_values = part == "values"
        format = settings.type_v if is_values else settings.type_k
        by_cell = taken[i][is_values].swapaxes(0, 1).reshape(len(indices), -1)  # all its heads
        tensors.append(SavedTensor(f"layer {i} {part}", format, by_cell, v_transposed & is_values))
    seqs: list[tuple[int, ...]] = cells.seqs_in(indices) if seq is None else [(seq,)] * len(indices)
    hadamard_sizes = shape.hadamard_sizes(settings)
    saved = SavedStream(cells.pos[indices].tolist(), seqs, v_transposed, hadamard_sizes, tensors)
    if shape.saves_extras:  # in text, x and y are the position again
        tokens = cells.token[indices].tolist()
        saved.extras = list(zip(saved.positions, saved.positions, tokens, strict=True))
    return saved


def _up_to_date(layer: LayerStorage, rows: Indices, deltas: Ints) -> list[Bytes]:
    """A copy of these rows. A saved state cannot record a pending shift, so the copy is rotated."""
    taken = layer.take(rows)
    if len(moved := indices_of(deltas != 0)):
        copy = replace(layer, keys=Tensor(layer.keys.format, taken[0]))
        for write in copy.shift(moved, deltas[moved]):
            write()
    return taken


def encode(shape: AttentionShape, streams: list[SavedStream]) -> Iterator[bytes]:
    yield pack("I", len(streams))
    for stream in streams:
        yield from stream.encode_cells()
        if stream.positions:
            yield pack("4I", stream.v_transposed, len(shape.layers), *stream.hadamard_sizes)
            yield from (tensor.encode() for tensor in stream.tensors)


# --- Loading


def parse(shape: AttentionShape, name: str, cursor: Cursor) -> list[SavedStream]:
    streams = []
    for _ in range(cursor.count(f"{name}: streams", MAX_SEQUENCES)):
        streams.append(stream := cursor.cells(name, shape.saves_extras))
        if not (n_cells := len(stream.positions)):
            continue
        header = cursor.numbers("4I", f"{name}: V transposed, layers, Hadamard sizes of K and V")
        stream.v_transposed, stream.hadamard_sizes = bool(header[0]), header[2:]
        agree(f"the number of layers in the {name} cache", header[1], len(shape.layers))
        for i, part in _order(shape):
            transposed = stream.v_transposed and part == "values"
            stream.tensors.append(cursor.tensor(f"layer {i} {part}", n_cells, transposed))
    return streams


def load(
    shape: AttentionShape,
    name: str,
    cache: AttentionCache,
    streams: list[SavedStream],
    seq: int | None,
) -> tuple[AttentionCache, list[Write]]:
    for stream in streams:
        if seq is None:
            check_seqs(stream.seqs, cache.settings.n_seq_max)
        else:
            for owners in stream.seqs:
                agree("a cell's number of sequences", len(owners), 1)
    what = "the number of streams (1 with kv_unified, else n_seq_max)"
    agree(what, len(streams), len(cache.streams))

    filled = {i: stream for i, stream in enumerate(streams) if stream.positions}
    if seq is None:
        changed = {i: Cells(cache.size) for i in range(len(streams))}
    elif len(filled) > 1:
        raise StateError(f"damaged: one sequence lies in {len(filled)} streams")
    else:
        cells = cache.cells_of(seq).copy()
        cells.remove([seq], cells.used())
        changed = {cache.stream_of(seq): cells}
        filled = {cache.stream_of(seq): stream for stream in filled.values()}

    # A copy that was left pending would later overwrite what we load.
    cache, writes = cache.apply_copies()
    for i, stream in filled.items():
        _check_tensors(shape, cache.settings, stream)
        seqs = stream.seqs if seq is None else [(seq,)] * len(stream.seqs)
        if any(cache.stream_of(each) != i for cell in seqs for each in cell):
            raise StateError(f"damaged: stream {i} holds another stream's sequence")
        if (slots := changed[i].find_slots(len(seqs), shape.window)) is None:
            room = changed[i].available(shape.window).sum()
            raise StateError(
                f"the state has {len(seqs)} cells, but the {name} cache room for {room}"
            )
        ids = [token for *_, token in stream.extras] or [UNKNOWN_TOKEN] * len(seqs)
        saved = zip(ids, stream.positions, seqs, strict=True)
        changed[i].place(slots, [Token(id, pos, its, None) for id, pos, its in saved])
        if seq is None:
            changed[i].head = 0  # as upstream leaves it after loading a whole state
        writes += _writes(shape, cache, i * cache.size + slots, stream.tensors)
    return cache.with_streams(changed), writes


def _writes(
    shape: AttentionShape, cache: AttentionCache, slots: Indices, tensors: list[SavedTensor]
) -> list[Write]:
    rows: dict[int, list[Bytes]] = {i: [] for i in shape.layers}
    for (i, _), tensor in zip(_order(shape), tensors, strict=True):
        by_head = tensor.data.reshape(len(slots), shape.layers[i].n_head_kv, -1)
        rows[i].append(by_head.swapaxes(0, 1))
    return [partial(cache.layers[i].put, slots, its_rows) for i, its_rows in rows.items()]


def _check_tensors(shape: AttentionShape, settings: Settings, stream: SavedStream) -> None:
    for (i, part), tensor in zip(_order(shape), stream.tensors, strict=True):
        is_values = part == "values"
        format = settings.type_v if is_values else settings.type_k
        row_bytes = shape.layers[i].row_bytes(settings)[is_values]
        agree(f"the type of {tensor.label}", tensor.format.name, format.name)
        agree(f"the size of a row of {tensor.label}", tensor.data.shape[1], row_bytes)
    if any(layer.stores_values for layer in shape.layers.values()):
        agree("flash_attn (which decides V's layout)", not stream.v_transposed, settings.flash_attn)
    agree("the Hadamard rotation", stream.hadamard_sizes, shape.hadamard_sizes(settings))
