"""Defects in how a state is loaded."""

from refengine.errors import StateError
from refengine.memory.batch import MAX_POS
from refengine.memory.composite import erase
from refengine.state.format import Reader, Saved, saved_caches
from refengine.state.transfer import Transfer


class FailedLoadResidue(Transfer):
    """Upstream loads one sub-cache after another, and empties the one that fails.

    If there is a window, it forgets to empty the attention caches that came before. They are left
    with the state's cells, but without its tensors.
    """

    def read(self, reader: Reader, seq: int | None, partial: bool) -> Saved:
        try:
            return super().read(reader, seq, partial)
        except StateError:
            self._leave_residue(reader.saved, seq, partial)
            raise

    def _leave_residue(self, so_far: Saved, seq: int | None, partial: bool) -> None:
        memory = self.composite
        for name in saved_caches(memory.layout, partial):
            cache = memory.caches[name]
            if seq is None:
                memory.adopt({name: cache.clear()}, erase([cache]))
            else:
                memory.adopt({name: cache.seq_rm(seq, 0, MAX_POS + 1)})
            if name not in so_far.caches:
                return
            if memory.windowed and name in memory.attention:
                loaded, _ = memory.caches[name].load(name, so_far.caches[name], seq)
                memory.adopt({name: loaded})
