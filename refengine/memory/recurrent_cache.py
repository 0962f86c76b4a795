"""A leaf for recurrent layers: one state for each sequence, however long it is.

A state sums up every token so far, and none can be taken out again. So there is little to
keep track of: a cell is a state, the last position that went into it, and who shares it.

The arrays have room for each state twice. A decode reads a state from one row and leaves the
new one in a spare row, so if it fails, nothing has changed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from refengine import quirks
from refengine.drawing.cell_map import StreamView
from refengine.kernels.jit import Ints

from .batch import Token
from .cells import UNKNOWN, Cell
from .layout import RecurrentShape, Settings

ZEROS = 0  # the row that every sequence starts from; it is never written


@dataclass(frozen=True)
class State:
    pos: int = -1
    seqs: frozenset[int] = frozenset()  # none in a free cell
    row: int = ZEROS
    token: int = UNKNOWN


class Rows(NamedTuple):
    """For each token of a micro-batch, the row that it reads and the row that it writes."""

    sources: Ints
    targets: Ints


@dataclass
class States:
    """The bookkeeping. A copy that a decode has been played on is that decode's draft."""

    cells: list[State]
    head: int = 0
    placements: tuple[Rows, ...] = ()

    def index_of(self, seq: int) -> int | None:
        return next((i for i, state in enumerate(self.cells) if seq in state.seqs), None)

    def of(self, seq: int) -> State:
        return next((state for state in self.cells if seq in state.seqs), State())

    def leave(self, seq: int) -> int | None:
        """Take a sequence out of its cell, and return the cell if that freed it."""
        if (i := self.index_of(seq)) is None:
            return None
        others = self.cells[i].seqs - {seq}
        self.cells[i] = replace(self.cells[i], seqs=others) if others else State()
        return None if others else i

    def remove(self, seq: int) -> None:
        if (freed := self.leave(seq)) is not None:
            self.head = min(self.head, freed)

    def place(self, ubatch: list[Token], reserved: set[int]) -> Rows:
        """Move each sequence on by its tokens, writing to none of the `reserved` rows."""
        runs = [list(run) for _, run in groupby(ubatch, lambda token: set(token.seqs))]
        n_used = sum(bool(state.seqs) for state in self.cells)
        start = 0 if self.head > n_used + 2 * len(runs) else self.head
        for seq in [seq for run in runs for seq in run[0].seqs[1:]]:
            self.leave(seq)  # it goes on from the first sequence's state
        search = [*range(start, len(self.cells)), *range(start)]
        taken = reserved | {state.row for state in self.cells} | {ZEROS}
        spare = (row for row in range(1, 2 * len(self.cells) + 1) if row not in taken)

        sources, targets = [], []
        for run in runs:
            seq, old = run[0].seqs[0], self.of(run[0].seqs[0])
            index, is_its_own = self.index_of(seq), len(old.seqs) == 1
            if index is None or not is_its_own:
                self.leave(seq)
                index = next(i for i in search if not self.cells[i].seqs)
            row = old.row if is_its_own and old.row not in reserved else next(spare)
            self.cells[index] = State(run[-1].pos, frozenset(run[0].seqs), row, run[-1].id)
            sources += [old.row] + [row] * (len(run) - 1)
            targets += [row] * len(run)
        self._gather([run[0].seqs[0] for run in runs])
        return Rows(np.array(sources, np.int32), np.array(targets, np.int32))

    def _gather(self, seqs: list[int]) -> None:
        """Upstream makes a micro-batch's cells adjacent. That shows in the order of saved state."""
        self.head = min(self.index_of(seq) or 0 for seq in seqs)
        for target, seq in enumerate(seqs, self.head):
            source = self.index_of(seq) or 0
            self.cells[source], self.cells[target] = self.cells[target], self.cells[source]


class RecurrentCache:
    def __init__(self, shape: RecurrentShape, settings: Settings) -> None:
        self.shape, self.settings = shape, settings
        self.states, n_rows = States([State()] * settings.n_seq_max), 2 * settings.n_seq_max + 1
        self.layers = {
            layer: [np.zeros((n_rows, *part), np.float32) for part in (shape.recent, shape.summary)]
            for layer in shape.layers
        }

    def positions(self, seq: int) -> Ints:
        return np.array([state.pos for state in self.states.cells if seq in state.seqs], np.int32)

    # --- Sequence operations. A range picks a state by its last position.

    def clear(self, data: bool) -> None:
        self.states = States([State()] * len(self.states.cells))
        for arrays in self.layers.values() if data else ():
            for array in arrays:
                array.fill(0)

    def can_remove(self, seq: int | None, p0: int, p1: int) -> bool:
        """A state can go whole, but cannot lose only its tail."""
        if seq is None and quirks.RECURRENT_WILDCARD in self.settings.quirks:
            return False
        states = self.states.cells if seq is None else [self.states.of(seq)]
        return not any(0 < p0 <= state.pos < p1 for state in states)

    def seq_rm(self, seq: int | None, p0: int, p1: int) -> None:
        for each in range(self.settings.n_seq_max) if seq is None else [seq]:
            if p0 <= self.states.of(each).pos < p1:
                self.states.remove(each)

    def seq_cp(self, source: int, target: int, p0: int, p1: int) -> None:
        """The whole state, whatever the range. The two share it until one of them goes on."""
        if source != target:
            self.states.leave(target)
            self._change(source, seqs=self.states.of(source).seqs | {target})

    def seq_keep(self, seq: int) -> None:
        for other in set(range(self.settings.n_seq_max)) - {seq}:
            self.states.leave(other)
        free = [i for i, state in enumerate(self.states.cells) if not state.seqs]
        self.states.head = min([self.states.head, *free])

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        """A state does not depend on positions, so only the label changes."""
        state = self.states.of(seq)
        if p0 <= state.pos < p1:
            self._change(seq, pos=state.pos + delta)
            if state.pos < -delta and quirks.RECURRENT_NEGATIVE not in self.settings.quirks:
                for sharer in state.seqs:
                    self.states.remove(sharer)

    def seq_div(self, seq: int, p0: int, p1: int, divisor: int) -> None:
        if p0 <= (pos := self.states.of(seq).pos) < p1:
            self._change(seq, pos=pos // divisor)

    def _change(self, seq: int, **fields: Any) -> None:
        if (i := self.states.index_of(seq)) is not None:
            self.states.cells[i] = replace(self.states.cells[i], **fields)

    # --- Decoding

    def plan(self, ubatches: list[list[Token]]) -> States:
        draft = States(list(self.states.cells), self.states.head)
        live = {state.row for state in self.states.cells}
        draft.placements = tuple(draft.place(ubatch, live) for ubatch in ubatches)
        return draft

    def undo_for(self, draft: States) -> Callable[[], None]:
        return lambda: None

    def commit(self, draft: States) -> None:
        self.states = draft

    # --- Looking

    def views(self, name: str) -> Iterator[StreamView]:
        used = {}
        for i, state in enumerate(self.states.cells):
            if state.seqs:
                token = None if state.token == UNKNOWN else state.token
                used[i] = Cell(name, 0, i, state.pos, tuple(sorted(state.seqs)), token, 0)
        yield StreamView(name, len(self.states.cells), self.states.head, used)

    def check_invariants(self) -> None:
        used = [state for state in self.states.cells if state.seqs]
        seqs = [seq for state in used for seq in state.seqs]
        assert len(seqs) == len(set(seqs)), "a sequence has two states"
        assert len({state.row for state in used} - {ZEROS}) == len(used), "a row has two owners"
