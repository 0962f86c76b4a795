"""Defects of the recurrent cache."""

from typing import Self

from refengine.memory.batch import MAX_POS
from refengine.memory.recurrent.cache import RecurrentCache
from refengine.memory.recurrent.states import States


class RecurrentWildcard(RecurrentCache):
    def can_remove(self, seq: int | None, p0: int, p1: int) -> bool:
        return seq is not None and super().can_remove(seq, p0, p1)


class StateCopyTooLong(RecurrentCache):
    def seq_cp(self, source: int, target: int, p0: int, p1: int) -> Self:
        return super().seq_cp(source, target, p0, MAX_POS + 1)


class SharedStateShift(RecurrentCache):
    def ready_to_move(self, seq: int) -> States:
        return self.states.copy()


class RecurrentNegative(RecurrentCache):
    """A state keeps a negative position, which no range holds."""

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> Self:
        pos = self.states.of(seq).pos
        if p0 <= pos < min(p1, -delta):
            return self.with_state_of(seq, pos=pos + delta, snapshots=())
        return super().seq_add(seq, p0, p1, delta)
