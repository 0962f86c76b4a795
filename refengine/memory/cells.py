"""The bookkeeping of one stream of a KV cache. There are no tensors here.

A *cell* has room for one token's keys and values, in every layer. It records the token's
position and the sequences that the token belongs to. A cell's index means nothing else:
tokens go wherever there is room, and they never move.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from refengine.kernels.jit import Ints

from .batch import Token
from .window import Window

Mask = NDArray[np.bool_]  # one flag for each cell

FREE = UNKNOWN = -1


@dataclass(frozen=True)
class Cell:
    cache: str  # the leaf: base, swa, mla, indexer or recurrent
    stream: int
    index: int
    pos: int
    seqs: tuple[int, ...]
    token: int | None  # saved state does not hold it
    shift: int  # how far the next decode will turn its keys


class Cells:
    def __init__(self, size: int) -> None:
        self.pos = np.full(size, FREE, np.int32)
        self.token = np.zeros(size, np.int32)
        # How far each position has moved since the cell's keys were last turned to match it.
        self.shift = np.zeros(size, np.int32)
        self.has_shift = False
        # The order of arrival. It settles which of two cells at one position comes first.
        self.arrival = np.zeros(size, np.int64)
        self.n_arrived = 0
        # The cells of each sequence that has any. Copies share these, so they are only replaced.
        self.members: dict[int, Mask] = {}
        self.head = 0  # where the next search for free cells starts

    def __len__(self) -> int:
        return len(self.pos)

    def copy(self) -> "Cells":
        twin = copy.copy(self)
        twin.pos, twin.token = self.pos.copy(), self.token.copy()
        twin.shift, twin.arrival = self.shift.copy(), self.arrival.copy()
        twin.members = dict(self.members)
        return twin

    # --- Looking

    def used(self) -> Mask:
        return self.pos != FREE

    def of(self, seq: int) -> Mask:
        return self.members[seq] if seq in self.members else np.zeros(len(self), np.bool_)

    def between(self, p0: int, p1: int) -> Mask:
        return (p0 <= self.pos) & (self.pos < p1)

    def positions(self, seq: int) -> Ints:
        return self.pos[self.of(seq)]

    def in_order(self, seq: int) -> Ints:
        """A sequence's cells by position, which is the order attention reads them in."""
        indices = np.flatnonzero(self.of(seq)).astype(np.int32)
        return indices[np.lexsort((self.arrival[indices], self.pos[indices]))]

    def seqs_in(self, indices: Ints) -> list[tuple[int, ...]]:
        seqs: list[tuple[int, ...]] = [()] * len(indices)
        for seq in sorted(self.members):
            for i in np.flatnonzero(self.members[seq][indices]).tolist():
                seqs[i] += (seq,)
        return seqs

    def records(self, name: str, stream: int) -> Iterator[Cell]:
        used = np.flatnonzero(self.used()).astype(np.int32)
        columns = [
            each.tolist() for each in (used, self.pos[used], self.token[used], self.shift[used])
        ]
        for i, pos, token, shift, seqs in zip(*columns, self.seqs_in(used), strict=True):
            yield Cell(name, stream, i, pos, seqs, None if token == UNKNOWN else token, shift)

    # --- Placing tokens

    def available(self, window: Window) -> Mask:
        """The free cells, and those of a single sequence that its next token would not see."""
        if not window:
            return self.pos == FREE
        n_owners, passed = np.zeros(len(self), np.int16), np.zeros(len(self), np.bool_)
        for mask in self.members.values():
            n_owners += mask
            passed |= mask & (self.pos < window.span(int(self.pos[mask].max()) + 1)[0])
        return n_owners == passed  # none and none, or one that has passed it

    def find_slots(self, n: int, window: Window) -> Ints | None:
        """The next n available cells from the head, wrapping once. They need not be adjacent."""
        available = np.flatnonzero(self.available(window)).astype(np.int32)
        if len(available) < n:
            return None
        n_used = np.count_nonzero(self.used())
        # A head this far along has passed plenty of free cells. Going back for them keeps the
        # used part of the cache short.
        start = 0 if self.head > n_used + 2 * n else self.head
        first = np.searchsorted(available, start)
        return available.take(np.arange(first, first + n), mode="wrap")

    def place(self, slots: Ints, tokens: list[Token]) -> None:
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
        # A sequence must hold every position from its first to its last, so all before an
        # overwritten one go too.
        for seq, last in evicted.items():
            self.leave([seq], self.between(0, last + 1))
        self.head = int(slots[-1]) + 1

    def _evict(self, slots: Ints) -> dict[int, int]:
        """Free these cells, and return the last position that each sequence lost."""
        chosen = np.zeros(len(self), np.bool_)
        chosen[slots] = True
        lost = {seq: self.pos[slots[mask[slots]]] for seq, mask in self.members.items()}
        self.leave(list(self.members), chosen)
        return {seq: int(positions.max()) for seq, positions in lost.items() if len(positions)}

    # --- Changing what is there

    def join(self, seq: int, chosen: Mask) -> None:
        if chosen.any():
            self.members[seq] = self.of(seq) | chosen

    def leave(self, seqs: list[int], chosen: Mask) -> Ints:
        """Take sequences out of the chosen cells. Free, and return, those left with none."""
        for seq in seqs:
            self.members[seq] = self.of(seq) & ~chosen
        self.members = {seq: mask for seq, mask in self.members.items() if mask.any()}

        abandoned = self.used()
        for mask in self.members.values():
            abandoned &= ~mask
        freed = np.flatnonzero(abandoned).astype(np.int32)
        self.pos[freed], self.shift[freed] = FREE, 0
        if len(freed):
            self.head = min(self.head, int(freed[0]))
        return freed

    def move(self, chosen: Mask, deltas: Ints | int) -> None:
        """Change positions now, and note how far the keys will have to be turned.

        The position belongs to the cell, so it changes for every sequence that shares it.
        """
        self.pos[chosen] += deltas
        self.shift[chosen] += deltas
        self.has_shift |= bool(chosen.any())

    def settle(self) -> None:
        """The keys have been turned to match their positions."""
        if self.has_shift:
            self.shift[:], self.has_shift = 0, False

    def check_invariants(self) -> None:
        claimed = np.zeros(len(self), np.bool_)
        for mask in self.members.values():
            assert mask.any(), "an empty sequence is listed"
            claimed |= mask
        assert (claimed == self.used()).all(), "a cell is used exactly when a sequence has it"
        assert (self.pos >= FREE).all(), "a position is negative"
        assert not self.shift[~claimed].any(), "a free cell has a pending shift"
        assert self.has_shift or not self.shift.any(), "a pending shift would be missed"
        assert len(set(self.arrival[claimed])) == claimed.sum(), "two cells arrived at once"
        assert 0 <= self.head <= len(self), "the head is outside the cache"
