"""Saving from a context's memory, and loading into it.

A load is checked and planned against every leaf before any is touched.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from refengine import quirks
from refengine.errors import StateError
from refengine.kernels.formats import F32
from refengine.memory.attention_cache import AttentionCache
from refengine.memory.batch import MAX_POS, Token
from refengine.memory.cells import UNKNOWN, Cells
from refengine.memory.memory import Leaf, Memory
from refengine.memory.recurrent_cache import RecurrentCache, State, States
from refengine.system.interrupts import uninterrupted

from .format import Reader, Rows, Saved, Stream, agree, labels, saved_leaves

_EVERYTHING = 0, MAX_POS + 1


def save(memory: Memory, seq: int | None, partial: bool) -> dict[str, list[Stream]]:
    leaves = {}
    for name in saved_leaves(memory._layout, partial):
        leaf = memory._leaves[name]
        if isinstance(leaf, RecurrentCache):
            leaves[name] = [_save_states(leaf, seq)]
        else:
            leaves[name] = [_save_cells(leaf, stream, seq) for stream in range(len(leaf.streams))]
    return leaves


def _save_cells(leaf: AttentionCache, stream: int, seq: int | None) -> Stream:
    cells = leaf.streams[stream]
    chosen = cells.used() if seq is None else cells.of(seq)
    if not chosen.any():
        return Stream()
    if seq is not None:  # only what its last token could see
        chosen = chosen & (cells.pos >= leaf.window.span(int(cells.pos[chosen].max()))[0])
    indices = np.flatnonzero(chosen).astype(np.int32)

    # The bytes have no room for deferred work, so it is done on the copies that we write.
    home, deltas = leaf.home(stream), cells.shift[indices]
    if quirks.SAVE_BEFORE_UPDATE in leaf.settings.quirks:
        home, deltas = stream * leaf.size, 0 * deltas
    moved = np.flatnonzero(deltas).astype(np.int32)
    taken = [layer.take(home + indices) for layer in leaf.layers.values()]
    for layer, (keys, *_) in zip(leaf.layers.values(), taken, strict=True):
        if len(moved):
            layer.shift(keys, moved, deltas[moved])

    tensors = [each[0] for each in taken] + [each[1] for each in taken if len(each) > 1]
    v_transposed = not leaf.settings.flash_attn
    rows = [
        Rows(
            label,
            tensor.format.kind,
            tensor.data.swapaxes(0, 1).reshape(len(indices), -1),  # a row holds all the heads
            v_transposed and label.endswith("values"),
        )
        for label, tensor in zip(labels(leaf.shape), tensors, strict=True)
    ]
    seqs: list[tuple[int, ...]] = cells.seqs_in(indices) if seq is None else [(seq,)] * len(indices)
    hadamard_sizes = leaf.shape.hadamard_sizes(leaf.settings)
    return Stream(cells.pos[indices].tolist(), seqs, v_transposed, hadamard_sizes, rows)


def _save_states(leaf: RecurrentCache, seq: int | None) -> Stream:
    states = [s for s in leaf.states.cells if (s.seqs if seq is None else seq in s.seqs)]
    stream = Stream([state.pos for state in states])
    stream.seqs = [tuple(sorted(state.seqs)) if seq is None else () for state in states]
    for label, array in zip(labels(leaf.shape), _arrays(leaf), strict=True):
        by_channel = np.ascontiguousarray(array[[state.row for state in states]].swapaxes(1, 2))
        data = by_channel.reshape(len(states), array[0].size).view(np.uint8)
        stream.tensors.append(Rows(label, F32, data))
    return stream


def _arrays(leaf: RecurrentCache) -> list[np.ndarray]:
    return [arrays[part] for part in range(2) for arrays in leaf.layers.values()]


def load(
    memory: Memory, reader: Reader, architecture: str, seq: int | None, partial: bool
) -> Saved:
    """Without `seq`, a sequence goes back where it came from."""
    try:
        saved = reader.read(memory._layout, architecture, partial)
    except StateError as error:
        if quirks.FAILED_LOAD_RESIDUE in memory._settings.quirks:
            _leave_residue(memory, reader.saved, seq, partial)
        with suppress(StateError):
            Reader(reader.data.data).read(memory._layout, architecture, not partial)
            error = StateError(f"{error}; was it saved with partial={not partial}?")
        raise error from None

    if saved.is_whole and seq is not None:
        raise StateError(f"this is the state of a whole context, so it cannot be sequence {seq}")
    if not saved.is_whole and seq is None:
        seq = saved.seq or 0
        _check_seqs([(seq,)], memory._settings.n_seq_max)
    changes = [
        _plan(name, memory._leaves[name], streams, seq) for name, streams in saved.leaves.items()
    ]
    with uninterrupted():
        for change in changes:
            change()
    return saved


def _plan(name: str, leaf: Leaf, streams: list[Stream], seq: int | None) -> Callable[[], None]:
    """Check one leaf's part, and return what will load it."""
    for stream in streams:
        for pos in stream.positions:
            if not 0 <= pos <= MAX_POS and quirks.RECURRENT_NEGATIVE not in leaf.settings.quirks:
                raise StateError(f"damaged: a cell has the position {pos}")
        if seq is None:
            _check_seqs(stream.seqs, leaf.settings.n_seq_max)
        else:  # a recurrent cell then lists none
            for seqs in stream.seqs:
                agree(
                    "a cell's number of sequences", len(seqs), int(isinstance(leaf, AttentionCache))
                )
    if isinstance(leaf, RecurrentCache):
        return _plan_states(leaf, streams[0], seq)
    agree(
        "the number of streams (1 with kv_unified, else n_seq_max)", len(streams), len(leaf.streams)
    )
    return _plan_cells(name, leaf, streams, seq)


def _check_seqs(cells: list[tuple[int, ...]], n_seq_max: int) -> None:
    for seqs in set(cells):
        if not seqs or len(set(seqs)) < len(seqs):
            raise StateError(f"damaged: a cell has the sequences {list(seqs)}")
        if not all(0 <= seq < n_seq_max for seq in seqs):
            raise StateError(
                f"the state has the sequences {list(seqs)}, but n_seq_max is {n_seq_max}"
            )


def _plan_cells(
    name: str, leaf: AttentionCache, streams: list[Stream], seq: int | None
) -> Callable[[], None]:
    filled = [(i, stream) for i, stream in enumerate(streams) if stream.positions]
    if seq is None:
        drafts = {i: Cells(leaf.size) for i in range(len(streams))}
    elif len(filled) > 1:
        raise StateError(f"damaged: one sequence lies in {len(filled)} streams")
    else:
        drafts = {leaf.stream_of(seq): (cells := leaf.cells_of(seq).copy())}
        filled = [(leaf.stream_of(seq), stream) for _, stream in filled]
        if filled or quirks.EMPTY_LOAD_KEEPS not in leaf.settings.quirks:
            cells.leave([seq], cells.used())

    writes = []
    for i, stream in filled:
        _check_tensors(leaf, stream)
        seqs = stream.seqs if seq is None else [(seq,)] * len(stream.seqs)
        if any(leaf.stream_of(each) != i for cell in seqs for each in cell):
            raise StateError(f"damaged: stream {i} holds another stream's sequence")
        if (slots := drafts[i].find_slots(len(seqs), leaf.window)) is None:
            room = drafts[i].available(leaf.window).sum()
            raise StateError(
                f"the state has {len(seqs)} cells, but the {name} cache room for {room}"
            )
        cell_list = zip(stream.positions, seqs, strict=True)
        drafts[i].place(slots, [Token(UNKNOWN, pos, its, None) for pos, its in cell_list])
        drafts[i].head *= seq is not None  # upstream starts again from 0 after a whole state
        writes.append((i * leaf.size + slots, stream.tensors))

    def change() -> None:
        if quirks.LOAD_BEFORE_UPDATE not in leaf.settings.quirks:
            leaf.finish_copies()
        elif seq is None:
            leaf.clear(data=True)  # as upstream does, so that its late copy brings zeros
        for slots, tensors in writes:
            values = iter(tensors[len(leaf.layers) :])
            for layer, keys in zip(leaf.layers.values(), tensors, strict=False):
                rows = [keys, next(values)] if len(layer.tensors) > 1 else [keys]
                heads = len(slots), layer.shape.n_head_kv, -1
                layer.put(slots, [each.data.reshape(heads).swapaxes(0, 1) for each in rows])
        for i, cells in drafts.items():
            leaf.streams[i] = cells

    return change


def _check_tensors(leaf: AttentionCache, stream: Stream) -> None:
    settings = leaf.settings
    sizes = [layer.row_bytes(settings) for layer in leaf.shape.layers.values()]
    expected = [(settings.type_k, k) for k, _ in sizes] + [
        (settings.type_v, v) for _, v in sizes if v
    ]
    for rows, (format, row_bytes) in zip(stream.tensors, expected, strict=True):
        agree(f"the type of {rows.label}", rows.type, format.name)
        agree(f"the size of a row of {rows.label}", rows.data.shape[1], row_bytes)
    if len(expected) > len(sizes):
        agree("flash_attn (which decides V's layout)", not stream.v_transposed, settings.flash_attn)
    agree("the Hadamard rotation", stream.hadamard_sizes, leaf.shape.hadamard_sizes(settings))


def _plan_states(leaf: RecurrentCache, stream: Stream, seq: int | None) -> Callable[[], None]:
    for rows, array in zip(stream.tensors, _arrays(leaf), strict=True):
        agree(f"the type of {rows.label}", rows.type, "f32")
        agree(f"the size of {rows.label}", rows.data.shape[1], array[0].nbytes)

    if seq is None:
        if stream.seqs:  # no sequence may have two states
            _check_seqs([sum(stream.seqs, ())], leaf.settings.n_seq_max)
        cells = zip(stream.positions, stream.seqs, strict=True)
        used = [State(pos, frozenset(seqs), row) for row, (pos, seqs) in enumerate(cells, 1)]
        draft = States(used + [State()] * (leaf.settings.n_seq_max - len(used)))
        targets = [state.row for state in used]
    elif len(stream.positions) > 1:
        raise StateError(f"damaged: one sequence has {len(stream.positions)} recurrent states")
    else:
        draft, targets = States(list(leaf.states.cells), leaf.states.head), []
        if draft.of(seq).pos >= 0:
            draft.remove(seq)
        for pos in stream.positions:
            targets += draft.place([Token(UNKNOWN, pos, (seq,), None)], set()).targets.tolist()

    def change() -> None:
        for rows, array in zip(stream.tensors, _arrays(leaf), strict=True):
            by_channel = np.frombuffer(rows.data.tobytes(), "<f4")
            array[targets] = by_channel.reshape(len(targets), *array.shape[:0:-1]).swapaxes(1, 2)
        leaf.states = draft

    return change


def _leave_residue(memory: Memory, so_far: Saved, seq: int | None, partial: bool) -> None:
    """Upstream loads leaf by leaf, and empties the one that fails. Beside a window, it forgets to
    empty those before, which are left with the state's cells and without its tensors.
    """
    for name in saved_leaves(memory._layout, partial):
        leaf = memory._leaves[name]
        if seq is None:
            leaf.clear(True)
        else:
            leaf.seq_rm(seq, *_EVERYTHING)
        if name not in so_far.leaves:
            return
        if memory._windowed and isinstance(leaf, AttentionCache):
            every_cell = np.arange(leaf.size * len(leaf.streams), dtype=np.int32)
            stale = [(layer, layer.take(every_cell)) for layer in leaf.layers.values()]
            _plan(name, leaf, so_far.leaves[name], seq)()
            for layer, tensors in stale:
                layer.put(every_cell, [tensor.data for tensor in tensors])
