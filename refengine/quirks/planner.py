"""Defects in how a decode is planned.

Upstream plans on the real cells. It tries the batch there, takes it back, and then places it for
good in the slots that the trial found. Two defects come from taking it back imperfectly.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from refengine.memory.attention.cache import AttentionCache
from refengine.memory.attention.cells import Cells, Flags, Indices
from refengine.memory.batch import Batch, Token
from refengine.memory.composite import Composite
from refengine.memory.planner import Planner
from refengine.memory.protocol import Placement, SubCache


class LostWindow(Composite):
    def check_can_continue(self, seq: int) -> None:
        pass


class UpdatesFirst(Planner):
    """Upstream applies pending shifts and copies even if the batch then finds no room.

    That is no defect, but it decides what some defects do.
    """

    def check(self, batch: Batch) -> list[Token]:
        tokens = super().check(batch)
        updated, writes = self.update()
        self.composite.adopt(updated, writes)
        return tokens


@dataclass
class Trial:
    slots: deque[Indices] = field(default_factory=deque)  # for each stream of each micro-batch
    dropped: list[tuple[int, int, Flags]] = field(default_factory=list)  # stream, sequence, cells
    heads: dict[int, int] = field(default_factory=dict)  # the head that each stream gets back


class TriesFirst(Planner):
    def place(
        self, name: str, cache: SubCache, ubatches: list[list[Token]]
    ) -> tuple[SubCache, Sequence[Placement]]:
        if name not in self.composite.attention:
            return super().place(name, cache, ubatches)
        cache = cast(AttentionCache, cache)
        trial, streams = _try(cache, ubatches), tuple(cells.copy() for cells in cache.streams)
        self.leave_traces(trial, streams)
        self.composite.adopt({name: (cache := replace(cache, streams=streams))})
        return cache.place(ubatches, lambda *_: trial.slots.popleft() if trial.slots else None)

    def leave_traces(self, trial: Trial, streams: tuple[Cells, ...]) -> None:
        pass


class TrialEvicts(TriesFirst):
    """Overwriting a cell drops its sequence's earlier positions, and those are not put back."""

    def leave_traces(self, trial: Trial, streams: tuple[Cells, ...]) -> None:
        for stream, seq, dropped in trial.dropped:
            head = streams[stream].head
            streams[stream].remove([seq], dropped)
            streams[stream].head = head
        super().leave_traces(trial, streams)


class FailedDecodeHead(TriesFirst):
    def leave_traces(self, trial: Trial, streams: tuple[Cells, ...]) -> None:
        for stream, head in trial.heads.items():
            streams[stream].head = head
        super().leave_traces(trial, streams)


def _try(cache: AttentionCache, ubatches: list[list[Token]]) -> Trial:
    trial, streams = Trial(), [cells.copy() for cells in cache.streams]
    put_back = np.zeros((len(streams), cache.size), np.bool_)  # upstream restores only the slots
    for ubatch in ubatches:
        groups, old_heads = list(cache.by_stream(ubatch)), [cells.head for cells in streams]
        found = [streams[s].find_slots(len(tokens), cache.shape.window) for s, tokens in groups]
        if any(slots is None for slots in found):
            break
        for i, ((stream, tokens), slots) in enumerate(zip(groups, found, strict=True)):
            assert slots is not None
            before = dict(streams[stream].members)
            streams[stream].place(slots, tokens)
            put_back[stream, slots] = True
            for seq, held in before.items():
                dropped = held & ~streams[stream].of(seq) & ~put_back[stream]
                trial.dropped.append((stream, seq, dropped))
            # Upstream looks up the old head by the stream's place in the micro-batch, not its id.
            trial.heads.setdefault(stream, old_heads[i])
            trial.slots.append(slots)
    return trial
