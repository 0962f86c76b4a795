"""The bookkeeping of one stream of a KV cache. There are no tensors here.

A *cell* has room for one token's keys and values, in every layer. It records the token's
position and the sequences that the token belongs to. A cell's index means nothing else:
tokens go wherever there is room, and they never move. The cell that a new token is given is
called its *slot*.
"""

import copy
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from refengine.kernels.jit import Ints

from ..batch import UNKNOWN_TOKEN, Token
from ..protocol import Cell
from ..window import Window

Flags = NDArray[np.bool_]  # one flag for each cell
# NumPy's own type for indices. The kernels take int32, which NumPy would convert at each use, and
# it ends the process if it finds no memory for that. `take` is safe with either.
Indices = NDArray[np.intp]

FREE = -1  # the position of a cell that holds no token


def indices_of(chosen: Flags) -> Indices:
    return np.flatnonzero(chosen)


class Cells:
    """Each array has one entry for each cell. `records` gives them as one `Cell` for each."""

    def __init__(self, size: int) -> None:
        self.pos = np.full(size, FREE, np.int32)
        self.token = np.zeros(size, np.int32)
        # How far each position has moved since the cell's keys were last rotated to match it.
        self.shift = np.zeros(size, np.int32)
        self.has_shift = False
        # The order of arrival. It settles which of two cells at one position comes first.
        self.arrival = np.zeros(size, np.int64)
        self.n_arrived = 0
        # For each sequence that has any cells, a flag for each cell. These arrays are never
        # changed in place, only replaced by new ones, so `copy` need not copy them.
        self.members: dict[int, Flags] = {}
        self.head = 0  # where the next search for free cells starts

    def __len__(self) -> int:
        return len(self.pos)

    def copy(self) -> "Cells":
        new = copy.copy(self)
        new.pos, new.token = self.pos.copy(), self.token.copy()
        new.shift, new.arrival = self.shift.copy(), self.arrival.copy()
        new.members = dict(self.members)
        return new

    def without_shift(self) -> "Cells":
        """These cells, as they are once their keys have been rotated to match their positions."""
        if not self.has_shift:
            return self
        new = self.copy()
        new.shift[:], new.has_shift = 0, False
        return new

    # --- Questions

    def used(self) -> Flags:
        return self.pos != FREE

    def of(self, seq: int) -> Flags:
        return self.members[seq] if seq in self.members else np.zeros(len(self), np.bool_)

    def between(self, p0: int, p1: int) -> Flags:
        return (p0 <= self.pos) & (self.pos < p1)

    def positions(self, seq: int) -> Ints:
        return self.pos[self.of(seq)]

    def in_order(self, seq: int) -> Indices:
        """A sequence's cells by position, which is the order attention reads them in."""
        indices = indices_of(self.of(seq))
        return indices[np.lexsort((self.arrival[indices], self.pos[indices]))]

    def seqs_in(self, indices: Indices) -> list[tuple[int, ...]]:
        seqs: list[tuple[int, ...]] = [()] * len(indices)
        for seq in sorted(self.members):
            for i in np.flatnonzero(self.members[seq][indices]).tolist():
                seqs[i] += (seq,)
        return seqs

    def records(self, name: str, stream: int) -> Iterator[Cell]:
        used = indices_of(self.used())
        columns = [
            each.tolist() for each in (used, self.pos[used], self.token[used], self.shift[used])
        ]
        for i, pos, token, shift, seqs in zip(*columns, self.seqs_in(used), strict=True):
            yield Cell(name, stream, i, pos, seqs, None if token == UNKNOWN_TOKEN else token, shift)

    # --- Placing tokens

    def available(self, window: Window) -> Flags:
        """The cells that a new token may take.

        These are the free cells and, with a window, the cells that have slid out of it. As in
        upstream, a cell that several sequences share is never taken.
        """
        free = self.pos == FREE
        if not window:
            return free
        n_owners, out_of_window = np.zeros(len(self), np.int16), np.zeros(len(self), np.bool_)
        for flags in self.members.values():
            first_seen, _ = window.span(int(self.pos[flags].max()) + 1)  # by its next token
            out_of_window |= flags & (self.pos < first_seen)
            n_owners += flags
        return free | (out_of_window & (n_owners == 1))

    def find_slots(self, n: int, window: Window) -> Indices | None:
        """The next n available cells from the head, wrapping once. They need not be adjacent."""
        available = indices_of(self.available(window))
        if len(available) < n:
            return None
        n_used = np.count_nonzero(self.used())
        # If the head is this far along, many of the cells before it must be free. Upstream then
        # starts from cell 0, which keeps the used cells near the start.
        start = 0 if self.head > n_used + 2 * n else self.head
        first = np.searchsorted(available, start)
        return available.take(np.arange(first, first + n), mode="wrap")

    def place(self, slots: Indices, tokens: list[Token]) -> None:
        evicted = self._evict(slots) if (self.pos[slots] != FREE).any() else {}
        self.pos[slots] = [token.pos for token in tokens]
        self.token[slots] = [token.id for token in tokens]
        self.arrival[slots] = np.arange(self.n_arrived, self.n_arrived + len(slots))
        self.n_arrived += len(slots)
        joining: dict[int, list[int]] = {}
        for slot, token in zip(slots.tolist(), tokens, strict=True):
            for seq in token.seqs:
                joining.setdefault(seq, []).append(slot)
        for seq, its_slots in joining.items():
            self.members[seq] = self.of(seq).copy()
            self.members[seq][its_slots] = True
        # Callers take `seq_pos_min` to be where a sequence's unbroken history starts. So when one
        # of its cells is overwritten, it gives up its earlier positions too.
        for seq, last in evicted.items():
            self.remove([seq], self.between(0, last + 1))
        self.head = int(slots[-1]) + 1

    def _evict(self, slots: Indices) -> dict[int, int]:
        """Free these cells, and return the last position that each sequence lost."""
        chosen = np.zeros(len(self), np.bool_)
        chosen[slots] = True
        lost = {seq: self.pos[slots[flags[slots]]] for seq, flags in self.members.items()}
        self.remove(list(self.members), chosen)
        return {seq: int(positions.max()) for seq, positions in lost.items() if len(positions)}

    # --- Changing what is there

    def share(self, seq: int, chosen: Flags) -> None:
        if chosen.any():
            self.members[seq] = self.of(seq) | chosen

    def remove(self, seqs: list[int], chosen: Flags) -> Indices:
        """Take sequences out of the chosen cells, and return the cells that this frees."""
        for seq in seqs:
            self.members[seq] = self.of(seq) & ~chosen
        self.members = {seq: flags for seq, flags in self.members.items() if flags.any()}

        abandoned = self.used()
        for flags in self.members.values():
            abandoned &= ~flags
        freed = indices_of(abandoned)
        self.pos[freed], self.shift[freed] = FREE, 0
        if len(freed):
            self.head = min(self.head, int(freed[0]))
        return freed

    def move(self, chosen: Flags, deltas: Ints | int) -> None:
        """Change positions now, and note how far the keys will have to be rotated.

        The position belongs to the cell, so it changes for every sequence that shares it.
        """
        self.pos[chosen] += deltas
        self.shift[chosen] += deltas
        self.has_shift |= bool(chosen.any())

    def check_invariants(self) -> None:
        claimed = np.zeros(len(self), np.bool_)
        for flags in self.members.values():
            assert flags.any(), "an empty sequence is listed"
            claimed |= flags
        assert (claimed == self.used()).all(), "a cell is used exactly when a sequence has it"
        assert (self.pos >= FREE).all(), "a position is negative"
        assert not self.shift[~claimed].any(), "a free cell has a pending shift"
        assert self.has_shift or not self.shift.any(), "a pending shift would be missed"
        assert len(set(self.arrival[claimed])) == claimed.sum(), "two cells arrived at once"
        assert 0 <= self.head <= len(self), "the head is outside the cache"
