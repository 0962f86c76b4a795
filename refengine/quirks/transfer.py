"""Defects in how a state is saved and loaded."""

from dataclasses import replace
from functools import partial
from typing import cast

from refengine.errors import StateError
from refengine.memory.attention.cache import AttentionCache
from refengine.memory.batch import MAX_POS
from refengine.memory.composite import erase
from refengine.memory.protocol import SubCache, Write
from refengine.state.format import Reader, Saved, kind_of, saved_caches
from refengine.state.records import SavedStream
from refengine.state.transfer import Transfer


class SaveBeforeUpdate(Transfer):
    def save_cache(self, cache: SubCache, seq: int | None, partial: bool) -> list[SavedStream]:
        if not cache.shape.recurrent:
            cache = cast(AttentionCache, cache)
            streams = tuple(cells.without_shift() for cells in cache.streams)
            cache = replace(cache, streams=streams, pending_copies=())
        return super().save_cache(cache, seq, partial)


class EmptyLoadKeeps(Transfer):
    def load_cache(
        self, name: str, cache: SubCache, streams: list[SavedStream], seq: int | None
    ) -> tuple[SubCache, list[Write]]:
        loaded, writes = super().load_cache(name, cache, streams, seq)
        if cache.shape.recurrent or seq is None or any(stream.positions for stream in streams):
            return loaded, writes
        kept = cast(AttentionCache, cache).streams
        return replace(cast(AttentionCache, loaded), streams=kept), writes


class LoadBeforeUpdate(Transfer):
    def load_cache(
        self, name: str, cache: SubCache, streams: list[SavedStream], seq: int | None
    ) -> tuple[SubCache, list[Write]]:
        if cache.shape.recurrent:
            return super().load_cache(name, cache, streams, seq)
        cache = cast(AttentionCache, cache)
        loaded, writes = super().load_cache(name, replace(cache, pending_copies=()), streams, seq)
        if seq is None:  # upstream erases the tensors first, so the late copy can bring zeros
            n_cells = cache.shape.n_cells(cache.settings)
            arrays = [each.data[:, :n_cells] for layer in cache.storage for each in layer.tensors]
            writes = [*(partial(array.fill, 0) for array in arrays), *writes]
        return replace(cast(AttentionCache, loaded), pending_copies=cache.pending_copies), writes


class LoadsNegativeStates(Transfer):
    def load_cache(
        self, name: str, cache: SubCache, streams: list[SavedStream], seq: int | None
    ) -> tuple[SubCache, list[Write]]:
        if not cache.shape.recurrent:
            return super().load_cache(name, cache, streams, seq)
        loaded, writes = kind_of(cache.shape).load(cache.shape, name, cache, streams, seq)
        return loaded, writes  # whatever its positions are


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
                loaded, _ = self.load_cache(name, memory.caches[name], so_far.caches[name], seq)
                memory.adopt({name: loaded})
