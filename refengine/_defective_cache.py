"""The attention leaf with those of upstream's defects that would cloud the real one.

A context uses this only when it is given quirks.
"""

from collections import deque
from typing import Any

import numpy as np

from . import quirks
from .kernels.jit import Ints
from .memory.attention_cache import AttentionCache, Draft
from .memory.batch import Token
from .memory.cells import Cells


class DefectiveCache(AttentionCache):
    def turn_keys(self, deltas: Ints) -> None:
        """Upstream turns every key, moved or not."""
        named, every_cell = self.settings.quirks, np.arange(len(deltas), dtype=np.int32)
        moved = np.flatnonzero(deltas).astype(np.int32)
        for layer in self.layers.values():
            rope, hadamard = layer.shape.rope, 0
            gain = rope.gain if rope and quirks.YARN_SHIFT_GAIN in named else 1.0
            if quirks.MLA_SHIFT_HADAMARD in named:
                hadamard = self.shape.hadamard_sizes(self.settings)[0]
            cells = moved if gain == 1 else every_cell
            layer.shift(layer.keys, cells, deltas[cells], hadamard, gain)

    _rehearsed: deque[Ints] | None = None

    def plan(self, ubatches: list[list[Token]]) -> Draft:
        """Upstream tries the batch on the real cells, takes it back imperfectly, and then places
        it for good in the slots that the trial found.
        """
        self._rehearsed = self._rehearse(ubatches)
        try:
            return super().plan(ubatches)
        finally:
            self._rehearsed = None

    def find_slots(self, cells: Cells, n: int) -> Ints | None:
        return self._rehearsed.popleft() if self._rehearsed else None

    def _rehearse(self, ubatches: list[list[Token]]) -> deque[Ints]:
        trial, found = [cells.copy() for cells in self.streams], deque[Ints]()
        restored = np.zeros((len(trial), self.size), np.bool_)  # cells that it can take back
        dropped: list[tuple[int, int, Any]] = []  # (stream, sequence, cells) that it cannot
        heads: dict[int, int] = {}
        for ubatch in ubatches:
            groups, old_heads = list(self.by_stream(ubatch)), [cells.head for cells in trial]
            slots = [trial[s].find_slots(len(tokens), self.window) for s, tokens in groups]
            if any(each is None for each in slots):
                break
            for i, ((stream, tokens), its_slots) in enumerate(zip(groups, slots, strict=True)):
                assert its_slots is not None
                before = dict(trial[stream].members)
                trial[stream].place(its_slots, tokens)
                restored[stream, its_slots] = True
                for seq, mask in before.items():
                    dropped.append((stream, seq, mask & ~trial[stream].of(seq) & ~restored[stream]))
                heads.setdefault(stream, old_heads[i])  # i, where it means `stream`
                found.append(its_slots)

        for stream, seq, cells in dropped if quirks.TRIAL_EVICTS in self.settings.quirks else ():
            head = self.streams[stream].head
            self.streams[stream].leave([seq], cells)
            self.streams[stream].head = head
        for stream, head in (
            heads.items() if quirks.FAILED_DECODE_HEAD in self.settings.quirks else ()
        ):
            self.streams[stream].head = head
        return found
