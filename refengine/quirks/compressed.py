"""Defects of the compressed cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self, cast

from refengine.kernels.jit import Ints
from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.storage import LayerStorage
from refengine.memory.composite import Composite
from refengine.memory.compressed.cache import CompressedCache
from refengine.memory.protocol import SubCache, Write


class CompressedShift(CompressedCache):
    """The window moves and the blocks stay. The keys get RoPE's default settings, which rotate
    the start of a row, though the model had rotated its end.
    """

    def check_unmoved(self, changed: Self, seq: int) -> Self:
        return changed

    def shift_keys(self, layer: LayerStorage, deltas: Ints) -> list[Write]:
        assert layer.shape.rope
        shape = replace(layer.shape, rope=Rope(layer.shape.rope.n_rot))
        return super().shift_keys(replace(layer, shape=shape), deltas)


class EraseBeforeUpdate(Composite):
    """Upstream erases at once, though a copy that is still pending has yet to read what it erases.

    It erases the blocks and state of a removed sequence, and the state of a copy's target.
    """

    def change_each(self, change: Callable[[SubCache], SubCache]) -> None:
        before = self.caches
        super().change_each(change)
        for name in self.compressed:
            old, new = (cast(CompressedCache, each[name]) for each in (before, self.caches))
            new, writes = new.apply_erasures()
            for copy in new.pending_copies[len(old.pending_copies) :]:
                writes += [partial(c.states[:, copy.target].fill, 0) for c in new.compressors]
            self.adopt({name: new}, writes)

    def clear(self, data: bool) -> None:
        super().clear(data)
        self.change_each(lambda cache: cache)
