"""What a sequence has been through, and the plain way to recompute it.

A token's keys and values depend only on the tokens that it saw and on where they then were. So a
history keeps that for each token, and forgets the calls that led there.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from refengine.oracle.formats.scenario import SeqAdd, SeqRm

Positions = tuple[int | None, ...]  # for each token of a history; None once it is removed


class Append(NamedTuple):
    id: int
    pos: int


Plain = tuple[Append | SeqRm | SeqAdd, ...]  # what to do to the one sequence of a new context


@dataclass(frozen=True)
class History:
    ids: tuple[int, ...] = ()
    views: tuple[Positions, ...] = ()  # for each token, the positions when it was decoded
    positions: Positions = ()  # now

    @property
    def held(self) -> list[int]:
        return [pos for pos in self.positions if pos is not None]

    @property
    def last(self) -> int:
        return max(self.held, default=-1)

    def decoded(self, ids: list[int], start: int) -> "History":
        positions = (*self.positions, *range(start, start + len(ids)))
        return History((*self.ids, *ids), self.views + (positions,) * len(ids), positions)

    def moved(self, move: Callable[[int], int]) -> "History":
        """A token that moves below 0 is removed. A removed tail leaves no trace at all."""
        positions = [None if pos is None or move(pos) < 0 else move(pos) for pos in self.positions]
        while positions and positions[-1] is None:
            positions.pop()
        return History(self.ids[: len(positions)], self.views[: len(positions)], tuple(positions))

    def plain(self, period: int = 0, lift: int = 0) -> Plain:
        """The same tokens in one prompt, broken only where earlier ones were removed or moved.

        With a `period`, the model allows translations by its multiples, and they are taken out.
        Then a translation needs no call, and a context shift becomes a shift of the head forwards,
        so neither is compared with itself. Last, everything is translated by `lift`.
        """
        steps: list[Append | SeqRm | SeqAdd] = []
        now: list[int | None] = []

        def rounded_up(offset: int) -> int:
            return offset + (lift - offset) % period if period else lift

        offset = rounded_up(lift - _given(self.views[0][0]))
        for i, (id, view) in enumerate(zip(self.ids, self.views, strict=True)):
            if i and view is not self.views[i - 1]:
                kept = [(a, b) for a, b in zip(now, view, strict=False) if b is not None]
                offset = rounded_up(max(_given(a) - _given(b) for a, b in kept))
                wanted = [None if pos is None else pos + offset for pos in view[:i]]
                steps += _edits(now, wanted)
                now = wanted
            now.append(pos := _given(view[i]) + offset)
            steps.append(Append(id, pos))
        return tuple(steps)

    def lifts(self, period: int) -> set[int]:
        """Those that would put a token of `plain` back where it really was decoded."""
        tokens = [step for step in self.plain(period) if isinstance(step, Append)]
        return {max(_given(self.views[i][i]) - token.pos, 0) for i, token in enumerate(tokens)}


def _edits(now: list[int | None], wanted: list[int | None]) -> Iterator[SeqRm | SeqAdd]:
    """Each token is moved once, and never into a range that is still to be moved."""
    pairs = [(a, b) for a, b in zip(now, wanted, strict=True) if a is not None]
    shifts = []
    for delta, run in groupby(pairs, lambda pair: None if pair[1] is None else pair[1] - pair[0]):
        places = [pos for pos, _ in run]
        if delta is None:
            yield SeqRm(op="seq_rm", seq=0, p0=places[0], p1=places[-1] + 1)
        elif delta:
            shifts.append(SeqAdd(op="seq_add", seq=0, p0=places[0], p1=places[-1] + 1, delta=delta))
    yield from (shift for shift in shifts if shift.delta < 0)
    yield from (shift for shift in reversed(shifts) if shift.delta > 0)


def _given(pos: int | None) -> int:
    assert pos is not None
    return pos
