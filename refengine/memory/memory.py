"""`ctx.memory`: llama.h's `llama_memory_*` calls, over one or more named caches."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from refengine.errors import InvalidArgument, InvalidBatch
from refengine.kernels.jit import Floats

from .attention_cache import AttentionCache, Draft
from .batch import MAX_POS, Token, split_equally, split_in_order
from .interrupts import uninterrupted
from .storage import Placement


@dataclass(frozen=True)
class Cell:
    cache: str
    stream: int
    index: int
    pos: int
    seqs: tuple[int, ...]
    token: int | None
    shift: int  # how far the next decode will turn its keys


@dataclass(frozen=True)
class Plan:
    ubatches: list[list[Token]]
    drafts: dict[str, Draft]  # one for each cache

    def placements(self, ubatch: int) -> tuple[Placement, ...]:
        return tuple(draft.placements[ubatch] for draft in self.drafts.values())


class Step:
    """The memory as a model sees it during one micro-batch."""

    def __init__(self, memory: "Memory", placements: tuple[Placement, ...]) -> None:
        self._layers = {
            layer: (storage, placement)
            for leaf, placement in zip(memory._leaves.values(), placements, strict=True)
            for layer, storage in leaf.layers.items()
        }

    def attend(self, layer: int, q: Floats, k: Floats, v: Floats, scale: float) -> Floats:
        storage, placement = self._layers[layer]
        return storage.attend(placement, q, k, v, scale)


class Memory:
    """Ranges are p0 <= position < p1. A negative p0 is the start, and a negative p1 the end."""

    def __init__(self, leaves: Mapping[str, AttentionCache], n_seq_max: int, unified: bool) -> None:
        self._leaves, self._n_seq_max = leaves, n_seq_max
        self._one_stream = unified or n_seq_max == 1

    def clear(self, data: bool = False) -> None:
        """Free every cell. With `data`, zero the keys and values too."""
        for leaf in self._leaves.values():
            leaf.clear(data)

    def seq_rm(self, seq: int, p0: int = -1, p1: int = -1) -> bool:
        """Remove a range from a sequence, or from all if `seq` is negative. True if it was done."""
        which, span = None if _integer(seq, "seq") < 0 else self._seq(seq), _span(p0, p1)
        for leaf in self._leaves.values():
            leaf.seq_rm(which, *span)
        return True

    def seq_cp(self, seq_src: int, seq_dst: int, p0: int = -1, p1: int = -1) -> None:
        """Give a range of one sequence to another as well.

        In a unified cache they then share the cells. Between streams the range must cover the
        whole source, and it replaces the destination.
        """
        arguments = self._seq(seq_src), self._seq(seq_dst), *_span(p0, p1)
        for leaf in self._leaves.values():
            leaf.seq_cp(*arguments)

    def seq_keep(self, seq: int) -> None:
        """Remove every other sequence."""
        seq = self._seq(seq)
        for leaf in self._leaves.values():
            leaf.seq_keep(seq)

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        """Add `delta` to a range's positions. A cell whose position falls below 0 is freed."""
        arguments = self._seq(seq), *_span(p0, p1), _integer(delta, "delta")
        for leaf in self._leaves.values():
            leaf.seq_add(*arguments)

    def seq_div(self, seq: int, p0: int, p1: int, d: int) -> None:
        """Divide a range's positions by `d`, rounding down."""
        arguments = self._seq(seq), *_span(p0, p1), _integer(d, "d")
        if d < 1:
            raise InvalidArgument(f"seq_div needs a divisor of at least 1, not {d}")
        for leaf in self._leaves.values():
            leaf.seq_div(*arguments)

    def seq_pos_min(self, seq: int) -> int:
        """A sequence's first position, or -1 if it is empty."""
        return self._pos_range(self._seq(seq))[0]

    def seq_pos_max(self, seq: int) -> int:
        """A sequence's last position, or -1 if it is empty."""
        return self._pos_range(self._seq(seq))[1]

    def can_shift(self) -> bool:
        """Whether `seq_add` and `seq_div` can turn the cached keys to their new positions."""
        return len({leaf.size for leaf in self._leaves.values()}) == 1

    def cells(self) -> list[Cell]:
        """One record for each used cell, by cache, stream and index."""
        return [
            Cell(
                name,
                stream,
                i,
                int(cells.pos[i]),
                cells.seqs_in(i),
                int(cells.token[i]),
                int(cells.shift[i]),
            )
            for name, leaf in self._leaves.items()
            for stream, cells in enumerate(leaf.streams)
            for i in np.flatnonzero(cells.used()).tolist()
        ]

    def keys(self, layer: int = 0, seq: int = 0) -> Floats:
        """[n_tokens, n_head_kv, head_dim] in position order, after RoPE and any pending shift."""
        return self._leaf_of(layer).keys(layer, self._seq(seq))

    def values(self, layer: int = 0, seq: int = 0) -> Floats:
        """[n_tokens, n_head_kv, head_dim] in position order."""
        return self._leaf_of(layer).values(layer, self._seq(seq))

    def check_invariants(self) -> None:
        """Raise AssertionError if the bookkeeping contradicts itself, which would be our bug."""
        for leaf in self._leaves.values():
            for cells in leaf.streams:
                cells.check_invariants()

    # --- For the context

    def _plan(self, tokens: list[Token], n_ubatch: int) -> Plan:
        if not self._one_stream and any(len(token.seqs) > 1 for token in tokens):
            raise InvalidBatch("sequences can share a token only with kv_unified=True")
        ubatches = (split_in_order if self._one_stream else split_equally)(tokens, n_ubatch)
        return Plan(ubatches, {name: leaf.plan(ubatches) for name, leaf in self._leaves.items()})

    def _catch_up(self) -> None:
        if any(leaf.is_behind() for leaf in self._leaves.values()):
            with uninterrupted():  # keys turned in some layers only could never be mended
                for leaf in self._leaves.values():
                    leaf.catch_up()

    def _commit(self, plan: Plan) -> None:
        for name, leaf in self._leaves.items():
            leaf.commit(plan.drafts[name])

    def _pos_range(self, seq: int) -> tuple[int, int]:
        """The positions that every cache still holds."""
        firsts, lasts = zip(*(leaf.pos_range(seq) for leaf in self._leaves.values()), strict=True)
        return max(firsts), min(lasts)

    def _leaf_of(self, layer: int) -> AttentionCache:
        for leaf in self._leaves.values():
            if layer in leaf.layers:
                return leaf
        raise InvalidArgument(f"the model has no layer {layer!r} with a cache")

    def _seq(self, seq: int) -> int:
        if not 0 <= (seq := _integer(seq, "seq")) < self._n_seq_max:
            raise InvalidArgument(
                f"sequence id {seq} is out of range: n_seq_max is {self._n_seq_max}"
            )
        return seq


def _span(p0: int, p1: int) -> tuple[int, int]:
    p0, p1 = _integer(p0, "p0"), _integer(p1, "p1")
    return max(p0, 0), MAX_POS + 1 if p1 < 0 else p1


def _integer(value: int, name: str) -> int:
    try:
        if -(2**31) <= operator.index(value) < 2**31:
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidArgument(f"{name} must be a 32-bit whole number, not {value!r}")
