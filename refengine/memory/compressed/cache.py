"""The sub-cache: an attention cache with a window, whose streams carry blocks as well."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self, cast

import numpy as np

from refengine.errors import CacheFull, InvalidArgument, InvalidBatch
from refengine.kernels.jit import Bytes, Ints

from ..attention.cache import AttentionCache, CellPlacement
from ..batch import MAX_POS, Token
from ..protocol import Cell, Placement, StreamView, Write
from .storage import CompressedLayer, CompressorShape, CompressorStorage


class BlockPlacement(NamedTuple):
    """A micro-batch's part in the blocks of one ratio. Rows count across streams."""

    slots: Ints  # [n_tokens]: the row of the block that each token ends, or else the spare row
    starts: Ints  # [n_tokens]: the first position of its block
    counts: Ints  # [n_tokens]: how many blocks have ended, up to and with this token
    # Those blocks' rows, as in an `AttentionPlacement`. No span may be empty, so one with a count
    # of 0 has a row all the same.
    visible: Ints
    spans: Ints


class CompressedPlacement(NamedTuple):
    slots: Ints  # these three are the window's, as in an `AttentionPlacement`
    visible: Ints
    spans: Ints
    streams: Ints  # [n_tokens]
    positions: Ints  # [n_tokens]
    csa: BlockPlacement
    hca: BlockPlacement

    @property
    def lid(self) -> BlockPlacement:
        """The indexer has a key for each row that it picks from."""
        return self.csa


@dataclass(frozen=True, eq=False)
class CompressedCache(AttentionCache):
    """Each sequence has a stream to itself, so a sequence's id is also its stream's number.

    A sequence that starts after position 0 reads zeros for the blocks before it, as in upstream.
    So the blocks of a removed sequence must be erased. Like a copy, that waits for `update`.
    """

    layers: Mapping[int, CompressedLayer]
    compressor_shapes: Mapping[str, CompressorShape] = field(default_factory=dict)
    to_erase: frozenset[int] = frozenset()  # streams, after the pending copies

    @property
    def compressors(self) -> list[CompressorStorage]:
        return [each for layer in self.layers.values() for each in layer.compressors.values()]

    def n_blocks(self, seq: int, ratio: int) -> int:
        return (int(self.positions(seq).max(initial=-1)) + 1) // ratio

    def erasing(self, seqs: Iterable[int]) -> Self:
        return replace(self, to_erase=self.to_erase.union(seqs))

    # --- The calls of llama.h

    def clear(self) -> Self:
        return super().clear().erasing(range(len(self.streams)))

    def can_remove(self, seq: int | None, p0: int, p1: int) -> bool:
        """No token can be taken out of a block. So a sequence goes whole, or loses nothing."""
        is_past_the_end = seq is not None and p0 > self.positions(seq).max(initial=-1)
        return p1 > MAX_POS and (p0 == 0 or bool(is_past_the_end))

    def seq_rm(self, seq: int | None, p0: int, p1: int) -> Self:
        seqs = range(len(self.streams)) if seq is None else [seq]
        return super().seq_rm(seq, p0, p1).erasing(seqs if p0 == 0 else ())

    def seq_cp(self, source: int, target: int, p0: int, p1: int) -> Self:
        to_erase = self.to_erase | {target} if source in self.to_erase else self.to_erase - {target}
        return replace(super().seq_cp(source, target, p0, p1), to_erase=to_erase)

    def seq_keep(self, seq: int) -> Self:
        return super().seq_keep(seq).erasing(set(range(len(self.streams))) - {seq})

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> Self:
        return self.check_unmoved(super().seq_add(seq, p0, p1, delta), seq)

    def seq_div(self, seq: int, p0: int, p1: int, divisor: int) -> Self:
        return self.check_unmoved(super().seq_div(seq, p0, p1, divisor), seq)

    def check_unmoved(self, changed: Self, seq: int) -> Self:
        if not np.array_equal(changed.cells_of(seq).pos, self.cells_of(seq).pos):
            raise InvalidArgument(
                "a compressed cache cannot shift, because its blocks are cut by position: remove "
                "the sequence and decode it again at the new positions"
            )
        return changed

    # --- The steps of a decode

    def apply_copies(self) -> tuple[Self, list[Write]]:
        cache, writes = super().apply_copies()
        for source, target, _ in self.pending_copies:
            writes += [partial(np.copyto, a[target], a[source]) for a in self.by_stream_arrays()]
        cache, erasures = cache.apply_erasures()
        return cache, writes + erasures

    def apply_erasures(self) -> tuple[Self, list[Write]]:
        arrays = [array[stream] for stream in self.to_erase for array in self.by_stream_arrays()]
        return replace(self, to_erase=frozenset()), [partial(array.fill, 0) for array in arrays]

    def by_stream_arrays(self) -> list[Bytes]:
        return [array for each in self.compressors for array in each.by_stream]

    def completed(self, window: CellPlacement, ubatch: list[Token]) -> CompressedPlacement:
        if any(a.seqs == b.seqs and a.pos == b.pos for a, b in pairwise(ubatch)):
            raise InvalidBatch("a compressed cache holds only one token at each position")
        streams = np.array([token.seqs[0] for token in ubatch], np.int32)
        positions = np.array([token.pos for token in ubatch], np.int32)
        csa = self._place_blocks(self.compressor_shapes["csa"], streams, positions)
        hca = self._place_blocks(self.compressor_shapes["hca"], streams, positions)
        visible, spans = _trimmed(window)
        return CompressedPlacement(window.slots, visible, spans, streams, positions, csa, hca)

    def _place_blocks(self, shape: CompressorShape, streams: Ints, pos: Ints) -> BlockPlacement:
        n_rows, counts = shape.n_rows(self.settings), (pos + 1) // shape.ratio
        if counts.max() > n_rows:
            raise CacheFull(
                f"position {pos.max()} lies beyond the {n_rows} blocks of {shape.ratio} that the "
                "compressed cache has for a sequence; raise n_ctx"
            )
        ends_a_block, spare = (pos + 1) % shape.ratio == 0, len(self.streams) * n_rows
        slots = np.where(ends_a_block, streams * n_rows + counts - 1, spare)

        lists, spans, offset = [], np.empty((len(pos), 2), np.int32), 0
        for stream in np.unique(streams):
            lengths = np.maximum(counts[streams == stream], 1)
            spans[streams == stream, 0], spans[streams == stream, 1] = offset, offset + lengths
            lists.append(stream * n_rows + np.arange(lengths.max(), dtype=np.int32))
            offset += lengths.max()
        return BlockPlacement(slots, pos - pos % shape.ratio, counts, np.concatenate(lists), spans)

    def backup(self, placements: Sequence[Placement]) -> list[Write]:
        writes = super().backup(placements)
        placements = cast(list[CompressedPlacement], placements)
        streams = np.concatenate([place.streams for place in placements], dtype=np.intp)
        positions = np.concatenate([place.positions for place in placements])
        for name, shape in self.compressor_shapes.items():
            written = [getattr(place, name).slots for place in placements]
            slots = np.unique(np.concatenate(written, dtype=np.intp))
            depth, _ = shape.state
            at = np.s_[:], *np.divmod(np.unique(streams * depth + positions % depth), depth)
            for each in (self.layers[layer].compressors[name] for layer in shape.layers):
                writes.append(partial(each.blocks.put, slots, each.blocks.take(slots)))
                writes.append(partial(each.states.__setitem__, at, each.states[at]))
        return writes

    # --- Inspection

    def views(self, name: str) -> Iterator[StreamView]:
        """The window's cells, and then a cell for each block, at its first position."""
        yield from super().views(name)
        for kind, shape in self.compressor_shapes.items():
            for seq in range(len(self.streams)) if shape.layers else ():
                blocks = range(self.n_blocks(seq, shape.ratio))
                cells = {i: Cell(kind, seq, i, i * shape.ratio, (seq,), None, 0) for i in blocks}
                title = f"{kind} stream {seq}" if len(self.streams) > 1 else kind
                size = shape.n_rows(self.settings)
                yield StreamView(title, size, len(blocks) % size, cells)


def _trimmed(window: CellPlacement) -> tuple[Ints, Ints]:
    """Without the cells that no token sees. Each token gets a list as long as `visible`."""
    seen = np.zeros(len(window.visible), np.bool_)
    for start, stop in window.spans.tolist():
        seen[start:stop] = True
    n_before = np.concatenate([[0], np.cumsum(seen)]).astype(np.int32)
    return window.visible[seen], n_before.take(window.spans)
