"""The bookkeeping of a recurrent cache. There are no tensors here.

A state sums up every token so far, and none can be taken out again. So there is little to keep
track of: a cell records the last position that went into a state, the sequences that share it,
and the row of the tensors that holds it.

The tensors have two rows for each cell. A decode reads a state from one row and writes the new
state to a spare one, so if it fails, the old state is still there.
"""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from refengine.kernels.jit import Ints

from ..batch import UNKNOWN_TOKEN, Token

ZEROS = 0  # the row that every sequence starts from; it is never written


@dataclass(frozen=True)
class State:
    pos: int = -1
    seqs: frozenset[int] = frozenset()  # none in a free cell
    row: int = ZEROS
    token: int = UNKNOWN_TOKEN


class StatePlacement(NamedTuple):
    """For each token of a micro-batch, the row that it reads and the row that it writes."""

    sources: Ints
    targets: Ints


@dataclass
class States:
    cells: list[State]
    head: int = 0  # where the next search for a free cell starts

    @classmethod
    def empty(cls, n_cells: int) -> "States":
        return cls([State()] * n_cells)

    def copy(self) -> "States":
        return States(list(self.cells), self.head)

    def index_of(self, seq: int) -> int | None:
        return next((i for i, state in enumerate(self.cells) if seq in state.seqs), None)

    def of(self, seq: int) -> State:
        return next((state for state in self.cells if seq in state.seqs), State())

    def change(self, seq: int, **fields: Any) -> None:
        if (i := self.index_of(seq)) is not None:
            self.cells[i] = replace(self.cells[i], **fields)

    def detach(self, seq: int) -> int | None:
        """Take a sequence out of its cell. If that frees the cell, return its index."""
        if (i := self.index_of(seq)) is None:
            return None
        others = self.cells[i].seqs - {seq}
        self.cells[i] = replace(self.cells[i], seqs=others) if others else State()
        return None if others else i

    def remove(self, seq: int) -> None:
        """As `detach`, and the next search will find the cell that was freed."""
        if (freed := self.detach(seq)) is not None:
            self.head = min(self.head, freed)

    def place(self, ubatch: list[Token], reserved: set[int]) -> StatePlacement:
        """Move each sequence on by its tokens, writing to none of the `reserved` rows."""
        runs = [list(run) for _, run in groupby(ubatch, lambda token: set(token.seqs))]
        n_used = sum(bool(state.seqs) for state in self.cells)
        start = 0 if self.head > n_used + 2 * len(runs) else self.head
        for seq in [seq for run in runs for seq in run[0].seqs[1:]]:
            self.detach(seq)  # sequences that share a token go on from the first one's state
        search = [*range(start, len(self.cells)), *range(start)]
        taken = reserved | {state.row for state in self.cells} | {ZEROS}
        spare = (row for row in range(1, 2 * len(self.cells) + 1) if row not in taken)

        sources, targets = [], []
        for run in runs:
            seq, old = run[0].seqs[0], self.of(run[0].seqs[0])
            index, is_its_own = self.index_of(seq), len(old.seqs) == 1
            if index is None or not is_its_own:
                self.detach(seq)
                index = next(i for i in search if not self.cells[i].seqs)
            row = old.row if is_its_own and old.row not in reserved else next(spare)
            self.cells[index] = State(run[-1].pos, frozenset(run[0].seqs), row, run[-1].id)
            # The first token reads the old state, and each later one what the one before wrote.
            sources += [old.row] + [row] * (len(run) - 1)
            targets += [row] * len(run)
        self._gather([run[0].seqs[0] for run in runs])
        return StatePlacement(np.array(sources, np.int32), np.array(targets, np.int32))

    def _gather(self, seqs: list[int]) -> None:
        """Upstream makes a micro-batch's cells adjacent. That shows in the order of saved state."""
        self.head = min(self.index_of(seq) or 0 for seq in seqs)
        for target, seq in enumerate(seqs, self.head):
            source = self.index_of(seq) or 0
            self.cells[source], self.cells[target] = self.cells[target], self.cells[source]

    def check_invariants(self) -> None:
        used = [state for state in self.cells if state.seqs]
        seqs = [seq for state in used for seq in state.seqs]
        assert len(seqs) == len(set(seqs)), "a sequence has two states"
        assert len({state.row for state in used} - {ZEROS}) == len(used), "a row has two owners"
