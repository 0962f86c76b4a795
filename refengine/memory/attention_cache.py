"""A KV cache: streams of cells, and the keys and values behind them.

A *unified* cache has one stream, in which sequences can share cells. Otherwise each sequence
has a stream to itself.

The `seq_*` operations touch only the bookkeeping. Work on tensors that follows from them,
copying between streams and turning keys, waits for the next decode.

A decode is planned on copies of the cells, and the copies are adopted only once it has run.
Until then it has written to free cells alone, so a decode that fails changes nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from refengine import quirks
from refengine.errors import CacheFull, InvalidArgument
from refengine.kernels.jit import Floats, Ints

from .batch import MAX_POS, Token
from .cells import Cells
from .storage import LayerStorage, Placement


@dataclass(frozen=True)
class Draft:
    placements: list[Placement]  # one for each micro-batch
    streams: dict[int, Cells]  # the streams it touches, as they will be afterwards


class AttentionCache:
    """Arguments arrive checked, and ranges are plain: p0 <= position < p1."""

    def __init__(
        self, n_streams: int, size: int, layers: Mapping[int, LayerStorage], quirks: frozenset[str]
    ) -> None:
        self.size, self.layers, self.quirks = size, layers, quirks
        self.streams = [Cells(size) for _ in range(n_streams)]
        self.pending_copies: list[tuple[int, int]] = []  # (source, target) streams, oldest first

    def stream_of(self, seq: int) -> int:
        return seq if len(self.streams) > 1 else 0

    def cells_of(self, seq: int) -> Cells:
        return self.streams[self.stream_of(seq)]

    # --- Sequence operations

    def clear(self, data: bool) -> None:
        self.streams = [Cells(self.size) for _ in self.streams]
        self.pending_copies.clear()
        if data:
            for layer in self.layers.values():
                layer.erase()

    def seq_rm(self, seq: int | None, p0: int, p1: int) -> None:
        for cells in self.streams if seq is None else [self.cells_of(seq)]:
            cells.leave(list(cells.members) if seq is None else [seq], cells.between(p0, p1))

    def seq_cp(self, source: int, target: int, p0: int, p1: int) -> None:
        cells = self.cells_of(source)
        chosen = cells.of(source) & cells.between(p0, p1)
        if cells is self.cells_of(target):
            cells.join(target, chosen)  # nothing is copied: both sequences now own these cells
            return
        if (chosen != cells.of(source)).any():
            raise InvalidArgument(
                "between streams seq_cp copies a whole sequence: copy it all and seq_rm the rest, "
                "or use kv_unified=True"
            )
        twin = cells.copy()
        twin.members = {target: twin.used()} if twin.members else {}
        twin.has_shift = bool(twin.shift.any())
        self.streams[target] = twin
        self.pending_copies.append((source, target))

    def seq_keep(self, seq: int) -> None:
        only_its_own = quirks.SEQ_KEEP_ONE_STREAM in self.quirks
        for cells in [self.cells_of(seq)] if only_its_own else self.streams:
            cells.leave([other for other in cells.members if other != seq], cells.used())

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        if delta == 0 or p0 == p1:
            return
        cells = self.cells_of(seq)
        chosen = cells.of(seq) & cells.between(p0, p1)
        if (chosen & (cells.pos > MAX_POS - delta)).any():
            raise InvalidArgument(f"adding {delta} would take a position beyond {MAX_POS}")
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
        if quirks.SEQ_DIV_REVERSED in self.quirks:
            cells.shift[chosen] -= 2 * deltas

    def pos_range(self, seq: int) -> tuple[int, int]:
        positions = self.cells_of(seq).positions(seq)
        return (int(positions.min()), int(positions.max())) if len(positions) else (-1, -1)

    # --- Decoding

    def plan(self, ubatches: list[list[Token]]) -> Draft:
        streams: dict[int, Cells] = {}
        placements = []
        for ubatch in ubatches:
            slots = []
            for stream, group in groupby(ubatch, lambda token: self.stream_of(token.seqs[0])):
                if stream not in streams:
                    streams[stream] = self.streams[stream].copy()
                tokens = list(group)
                found = streams[stream].find_slots(len(tokens))
                if found is None:
                    raise self._full(stream, ubatches)
                streams[stream].place(found, tokens)
                slots.append(stream * self.size + found)
            placements.append(Placement(np.concatenate(slots), *self._visible(streams, ubatch)))
        return Draft(placements, streams)

    def _visible(self, streams: dict[int, Cells], ubatch: list[Token]) -> tuple[Ints, Ints]:
        """The attention mask: a token sees its sequence up to its own position.

        With the sequence's cells listed by position, that is one span of the list.
        """
        seqs = np.array([token.seqs[0] for token in ubatch])
        positions = np.array([token.pos for token in ubatch], np.int32)
        lists, spans, offset = [], np.empty((len(ubatch), 2), np.int32), 0
        for seq in dict.fromkeys(seqs.tolist()):
            stream, its_tokens = self.stream_of(seq), seqs == seq
            ordered = streams[stream].in_order(seq)
            n_seen = np.searchsorted(streams[stream].pos[ordered], positions[its_tokens], "right")
            spans[its_tokens, 0], spans[its_tokens, 1] = offset, offset + n_seen
            lists.append(stream * self.size + ordered)
            offset += len(ordered)
        return np.concatenate(lists), spans

    def _full(self, stream: int, ubatches: list[list[Token]]) -> CacheFull:
        needed = sum(self.stream_of(t.seqs[0]) == stream for ubatch in ubatches for t in ubatch)
        free = self.size - int(self.streams[stream].used().sum())
        whose = f"sequence {stream}'s stream" if len(self.streams) > 1 else "the cache"
        return CacheFull(
            f"{whose} is full: {needed} tokens need room and {free} of {self.size} cells are free; "
            "remove some with seq_rm, or raise n_ctx"
        )

    def commit(self, draft: Draft) -> None:
        for stream, cells in draft.streams.items():
            cells.settle()  # `catch_up` ran between the plan and now
            self.streams[stream] = cells

    def is_behind(self) -> bool:
        return bool(self.pending_copies) or any(cells.has_shift for cells in self.streams)

    def catch_up(self) -> None:
        """Do the deferred work on tensors. Copies go first: a copied cell keeps its own shift."""
        for source, target in self.pending_copies:
            for layer in self.layers.values():
                layer.copy_cells(source * self.size, target * self.size, self.size)
        self.pending_copies.clear()

        if not any(cells.has_shift for cells in self.streams):
            return
        deltas = np.concatenate([cells.shift for cells in self.streams])
        moved = np.flatnonzero(deltas).astype(np.int32)
        for layer in self.layers.values():
            if quirks.YARN_SHIFT_GAIN in self.quirks:
                layer.shift(np.arange(len(deltas), dtype=np.int32), deltas, layer.shape.rope.gain)
            else:
                layer.shift(moved, deltas[moved])
        for cells in self.streams:
            cells.settle()

    # --- Looking

    def keys(self, layer: int, seq: int) -> Floats:
        cells = self.cells_of(seq)
        ordered = cells.in_order(seq)
        return self.layers[layer].read_keys(self._home(seq) + ordered, cells.shift[ordered])

    def values(self, layer: int, seq: int) -> Floats:
        return self.layers[layer].read_values(self._home(seq) + self.cells_of(seq).in_order(seq))

    def _home(self, seq: int) -> int:
        """The first cell of the stream that holds a sequence's data while copies are pending."""
        stream = self.stream_of(seq)
        for source, target in reversed(self.pending_copies):
            if target == stream:
                stream = source
        return stream * self.size
