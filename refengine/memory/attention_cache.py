"""A leaf for attention: streams of cells, and the keys and values behind them.

A *unified* cache has one stream, in which sequences can share cells. Otherwise each sequence
has a stream to itself.

The `seq_*` operations touch only the bookkeeping. Work on tensors that follows from them,
copying between streams and turning keys, waits for the next decode.

A decode is planned on copies of the cells, and the copies are adopted only once it has run.
So a decode that fails changes nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from refengine import quirks
from refengine.drawing.cell_map import StreamView
from refengine.errors import CacheFull
from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.kernel_set import Kernels

from .batch import Token
from .cells import Cells
from .layout import AttentionShape, Settings
from .storage import LayerStorage


class Placement(NamedTuple):
    """Where a micro-batch goes and what it sees. Cells count across streams: stream * size + i."""

    slots: Ints  # [n_tokens]
    visible: Ints  # the cells of each sequence in position order, one sequence after another
    spans: Ints  # [n_tokens, 2]: token t attends to visible[spans[t, 0] : spans[t, 1]]


@dataclass(frozen=True)
class Draft:
    placements: list[Placement]  # one for each micro-batch
    streams: dict[int, Cells]  # the streams it touches, as they will be afterwards


class AttentionCache:
    """Arguments arrive checked, and ranges are plain: p0 <= position < p1."""

    def __init__(self, shape: AttentionShape, settings: Settings, kernels: Kernels) -> None:
        self.shape, self.settings, self.window = shape, settings, shape.window
        self.size, hadamard_sizes = shape.n_cells(settings), shape.hadamard_sizes(settings)
        self.streams = [Cells(self.size) for _ in range(settings.n_streams)]
        self.pending_copies: list[tuple[int, int]] = []  # (source, target) streams, oldest first
        self.layers = {
            layer: LayerStorage(
                its_shape, settings.n_streams * self.size, settings, hadamard_sizes, kernels
            )
            for layer, its_shape in shape.layers.items()
        }
        self.readers = self.layers | {layer: self.layers[own] for layer, own in shape.reuse.items()}

    def stream_of(self, seq: int) -> int:
        return seq if len(self.streams) > 1 else 0

    def cells_of(self, seq: int) -> Cells:
        return self.streams[self.stream_of(seq)]

    def positions(self, seq: int) -> Ints:
        return self.cells_of(seq).positions(seq)

    # --- Sequence operations

    def clear(self, data: bool) -> None:
        self.streams = [Cells(self.size) for _ in self.streams]
        for layer in self.layers.values() if data else ():
            for tensor in layer.tensors:
                tensor.data.fill(0)

    def can_remove(self, seq: int | None, p0: int, p1: int) -> bool:
        return True

    def seq_rm(self, seq: int | None, p0: int, p1: int) -> None:
        for cells in self.streams if seq is None else [self.cells_of(seq)]:
            cells.leave(list(cells.members) if seq is None else [seq], cells.between(p0, p1))

    def seq_cp(self, source: int, target: int, p0: int, p1: int) -> None:
        cells = self.cells_of(source)
        if cells is self.cells_of(target):  # nothing is copied: both sequences own these cells
            cells.join(target, cells.of(source) & cells.between(p0, p1))
            return
        twin = cells.copy()
        twin.members = {target: twin.used()} if twin.members else {}
        twin.has_shift = bool(twin.shift.any())
        self.streams[target] = twin
        self.pending_copies.append((source, target))

    def seq_keep(self, seq: int) -> None:
        only_its_own = quirks.SEQ_KEEP_ONE_STREAM in self.settings.quirks
        for cells in [self.cells_of(seq)] if only_its_own else self.streams:
            cells.leave([other for other in cells.members if other != seq], cells.used())

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        if delta == 0 or p0 == p1:
            return
        cells = self.cells_of(seq)
        chosen = cells.of(seq) & cells.between(p0, p1)
        negative = chosen & (cells.pos < -delta)
        freed = cells.leave(list(cells.members), negative)
        cells.move(chosen & ~negative, delta)
        cells.has_shift |= len(freed) > 0
        cells.head = int(freed[0]) if len(freed) else 0

    def seq_div(self, seq: int, p0: int, p1: int, divisor: int) -> None:
        if divisor == 1:
            return
        cells = self.cells_of(seq)
        chosen = cells.of(seq) & cells.between(p0, p1)
        deltas = cells.pos[chosen] // divisor - cells.pos[chosen]
        cells.move(chosen, deltas)
        if quirks.SEQ_DIV_REVERSED in self.settings.quirks:
            cells.shift[chosen] -= 2 * deltas

    # --- Decoding

    def plan(self, ubatches: list[list[Token]]) -> Draft:
        streams: dict[int, Cells] = {}
        placements = []
        for ubatch in ubatches:
            slots = []
            for stream, tokens in self.by_stream(ubatch):
                if stream not in streams:
                    streams[stream] = self.streams[stream].copy()
                found = self.find_slots(streams[stream], len(tokens))
                if found is None:
                    raise self.full(stream, ubatches)
                streams[stream].place(found, tokens)
                slots.append(stream * self.size + found)
            placements.append(Placement(np.concatenate(slots), *self._visible(streams, ubatch)))
        return Draft(placements, streams)

    def by_stream(self, ubatch: list[Token]) -> Iterator[tuple[int, list[Token]]]:
        for stream, tokens in groupby(ubatch, lambda token: self.stream_of(token.seqs[0])):
            yield stream, list(tokens)

    def find_slots(self, cells: Cells, n: int) -> Ints | None:
        return cells.find_slots(n, self.window)

    def _visible(self, streams: dict[int, Cells], ubatch: list[Token]) -> tuple[Ints, Ints]:
        """The attention mask: a token sees those positions of its sequence that its window covers.

        With the sequence's cells listed by position, that is one span of the list.
        """
        seqs = np.array([token.seqs[0] for token in ubatch])
        first, last = self.window.span(np.array([token.pos for token in ubatch]))
        lists, spans, offset = [], np.empty((len(ubatch), 2), np.int32), 0
        for seq in dict.fromkeys(seqs.tolist()):
            stream, its = self.stream_of(seq), seqs == seq
            ordered = streams[stream].in_order(seq)
            positions = streams[stream].pos[ordered]
            spans[its, 0] = offset + np.searchsorted(positions, first[its], "left")
            spans[its, 1] = offset + np.searchsorted(positions, last[its], "right")
            lists.append(stream * self.size + ordered)
            offset += len(ordered)
        return np.concatenate(lists), spans

    def full(self, stream: int, ubatches: list[list[Token]]) -> CacheFull:
        needed = sum(self.stream_of(t.seqs[0]) == stream for ubatch in ubatches for t in ubatch)
        free = int(self.streams[stream].available(self.window).sum())
        whose = f"sequence {stream}'s stream" if len(self.streams) > 1 else "the cache"
        advice = "raise n_ctx" if self.size == self.settings.n_ctx_seq else "set swa_full=True"
        return CacheFull(
            f"{whose} is full: {needed} tokens need room and {free} of {self.size} cells are free; "
            f"remove some with seq_rm, or {advice}"
        )

    def undo_for(self, draft: Draft) -> Callable[[], None]:
        """A decode writes to free cells, and to those behind a window. Only they need restoring."""
        backups = []
        if self.window:
            slots = np.concatenate([placement.slots for placement in draft.placements])
            slots = slots[np.concatenate([cells.used() for cells in self.streams])[slots]]
            backups = [(layer, layer.take(slots)) for layer in self.layers.values() if len(slots)]

        def undo() -> None:
            for layer, tensors in backups:
                layer.put(slots, [tensor.data for tensor in tensors])

        return undo

    def commit(self, draft: Draft) -> None:
        for stream, cells in draft.streams.items():
            cells.settle()  # `catch_up` ran between the plan and now
            self.streams[stream] = cells

    # --- Deferred work

    def is_behind(self) -> bool:
        return bool(self.pending_copies) or any(cells.has_shift for cells in self.streams)

    def catch_up(self) -> None:
        self.finish_copies()  # first, since a copied cell keeps its own shift
        if any(cells.has_shift for cells in self.streams):
            self.turn_keys(np.concatenate([cells.shift for cells in self.streams]))
        for cells in self.streams:
            cells.settle()

    def finish_copies(self) -> None:
        for source, target in self.pending_copies:
            for layer in self.layers.values():
                layer.copy_cells(source * self.size, target * self.size, self.size)
        self.pending_copies.clear()

    def turn_keys(self, deltas: Ints) -> None:
        moved = np.flatnonzero(deltas).astype(np.int32)
        for layer in self.layers.values():
            layer.shift(layer.keys, moved, deltas[moved])

    def home(self, stream: int) -> int:
        """The first cell of the stream that holds this one's data while copies are pending."""
        for source, target in reversed(self.pending_copies):
            if target == stream:
                stream = source
        return stream * self.size

    # --- Looking

    def views(self, name: str) -> Iterator[StreamView]:
        for stream, cells in enumerate(self.streams):
            used = {cell.index: cell for cell in cells.records(name, stream)}
            title = f"{name} stream {stream}" if len(self.streams) > 1 else name
            yield StreamView(title, self.size, cells.head % self.size, used)

    def keys(self, layer: int, seq: int) -> Floats:
        cells = self.cells_of(seq)
        ordered, home = cells.in_order(seq), self.home(self.stream_of(seq))
        return self.readers[layer].read_keys(home + ordered, cells.shift[ordered])

    def values(self, layer: int, seq: int) -> Floats:
        ordered, home = self.cells_of(seq).in_order(seq), self.home(self.stream_of(seq))
        return self.readers[layer].read_values(home + ordered)

    def check_invariants(self) -> None:
        for stream, cells in enumerate(self.streams):
            cells.check_invariants()
            assert all(self.stream_of(seq) == stream for seq in cells.members), "a stray sequence"
