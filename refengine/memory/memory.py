"""`ctx.memory`: llama.h's `llama_memory_*` calls, over one or more named leaves.

This is the only composite. A sliding window, sparse attention and the hybrids differ in their
leaves alone: each call is put to all of them, after all have agreed to it.
"""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from refengine import quirks
from refengine.drawing.cell_map import Spell, StreamView, cell_map
from refengine.drawing.panels import Strip
from refengine.errors import CacheFull, InvalidArgument, InvalidBatch
from refengine.kernels.jit import Floats
from refengine.system.interrupts import uninterrupted

from .attention_cache import AttentionCache
from .batch import MAX_POS, Token, split_equally, split_in_order
from .cells import Cell
from .layout import Settings
from .recurrent_cache import RecurrentCache

Leaf = AttentionCache | RecurrentCache


@dataclass(frozen=True)
class Plan:
    ubatches: list[list[Token]]
    drafts: dict[str, Any]  # each leaf's own

    def placements(self, ubatch: int) -> tuple[Any, ...]:
        return tuple(draft.placements[ubatch] for draft in self.drafts.values())


class Memory:
    """Ranges are p0 <= position < p1. A negative p0 is the start, and a negative p1 the end."""

    def __init__(self, leaves: Mapping[str, Leaf], settings: Settings, spell: Spell = str) -> None:
        self._leaves, self._settings, self._spell = leaves, settings, spell
        self._layout = {name: leaf.shape for name, leaf in leaves.items()}
        self._attention = [leaf for leaf in leaves.values() if isinstance(leaf, AttentionCache)]
        self._recurrent = [leaf for leaf in leaves.values() if isinstance(leaf, RecurrentCache)]
        self._windowed = [leaf for leaf in self._attention if leaf.window]

    def clear(self, data: bool = False) -> None:
        """Free every cell. With `data`, zero the tensors too."""
        for leaf in self._leaves.values():
            leaf.clear(data)

    def seq_rm(self, seq: int, p0: int = -1, p1: int = -1) -> bool:
        """Remove a range from a sequence, or from all if `seq` is negative.

        Returns False, and changes nothing, if that would cut the tail off a recurrent state.
        """
        arguments = None if _integer(seq, "seq") < 0 else self._seq(seq), *_span(p0, p1)
        if not all(leaf.can_remove(*arguments) for leaf in self._leaves.values()):
            return False
        for leaf in self._leaves.values():
            leaf.seq_rm(*arguments)
        return True

    def seq_cp(self, seq_src: int, seq_dst: int, p0: int = -1, p1: int = -1) -> None:
        """Give a range of one sequence to another as well.

        In a unified cache they then share the cells. Between streams the range must cover the
        whole source, and it replaces the destination. Recurrent state always does.
        """
        source, target, (p0, p1) = self._seq(seq_src), self._seq(seq_dst), _span(p0, p1)
        for cache in self._attention:
            held, crosses = cache.positions(source), source != target and len(cache.streams) > 1
            if crosses and ((held < p0) | (held >= p1)).any():
                raise InvalidArgument(
                    "between streams seq_cp copies a whole sequence: copy it all and seq_rm the "
                    "rest, or use kv_unified=True"
                )
        for leaf in self._leaves.values():
            leaf.seq_cp(source, target, p0, p1)

    def seq_keep(self, seq: int) -> None:
        """Remove every other sequence."""
        seq = self._seq(seq)
        for leaf in self._leaves.values():
            leaf.seq_keep(seq)

    def seq_add(self, seq: int, p0: int, p1: int, delta: int) -> None:
        """Add `delta` to a range's positions. A cell whose position falls below 0 is freed."""
        seq, (p0, p1), delta = self._seq(seq), _span(p0, p1), _integer(delta, "delta")
        for leaf in self._leaves.values():
            held = leaf.positions(seq)
            if ((held >= p0) & (held < p1) & (held > MAX_POS - delta)).any():
                raise InvalidArgument(f"adding {delta} would take a position beyond {MAX_POS}")
        for leaf in self._leaves.values():
            leaf.seq_add(seq, p0, p1, delta)

    def seq_div(self, seq: int, p0: int, p1: int, d: int) -> None:
        """Divide a range's positions by `d`, rounding down."""
        arguments = self._seq(seq), *_span(p0, p1), _integer(d, "d")
        if d < 1:
            raise InvalidArgument(f"seq_div needs a divisor of at least 1, not {d}")
        for leaf in self._leaves.values():
            leaf.seq_div(*arguments)

    def seq_pos_min(self, seq: int) -> int:
        """The first position that every leaf still holds, or -1 if the sequence is empty."""
        return self._pos_range(self._seq(seq))[0]

    def seq_pos_max(self, seq: int) -> int:
        """The last position that every leaf holds, or -1 if the sequence is empty."""
        return self._pos_range(self._seq(seq))[1]

    def can_shift(self) -> bool:
        """False if a window's leaf is smaller than the others: a shift could bring back into the
        window positions that it has dropped.
        """
        return len({leaf.size for leaf in self._attention}) <= 1

    def can_continue(self, seq: int) -> bool:
        """False if `seq_rm` has gone back to where a window or a state can no longer follow."""
        try:
            self._check_nothing_lost(self._seq(seq))
        except InvalidBatch:
            return False
        return True

    # --- Looking

    def cells(self) -> list[Cell]:
        """One record for each used cell, by leaf, stream and index."""
        return [cell for view in self._views() for cell in view.cells.values()]

    def nbytes(self) -> dict[str, int]:
        """The size of each leaf's tensors."""
        return {name: leaf.shape.n_bytes(self._settings) for name, leaf in self._leaves.items()}

    def keys(self, layer: int = 0, seq: int = 0, cache: str | None = None) -> Floats:
        """[n_tokens, n_head_kv, head_dim] in position order, after RoPE and any pending shift.

        With MLA these are the latent rows. `cache="indexer"` gives the indexer's keys.
        """
        return self._leaf_of(layer, cache).keys(layer, self._seq(seq))

    def values(self, layer: int = 0, seq: int = 0) -> Floats:
        """[n_tokens, n_head_kv, head_dim] in position order."""
        return self._leaf_of(layer, None).values(layer, self._seq(seq))

    def recurrent_state(self, layer: int = 0, seq: int = 0) -> tuple[Floats, Floats]:
        """The last inputs [n_channels, kernel - 1] and scan state [n_channels, state_size]."""
        for leaf in self._recurrent:
            if layer in leaf.layers:
                row = leaf.states.of(self._seq(seq)).row
                recent, summary = leaf.layers[layer]
                return recent[row].T.copy(), summary[row].T.copy()
        raise InvalidArgument(f"the model has no layer {layer!r} with recurrent state")

    def check_invariants(self) -> None:
        """Raise AssertionError if the bookkeeping contradicts itself, which would be our bug."""
        for leaf in self._leaves.values():
            leaf.check_invariants()

    def __str__(self) -> str:
        """A map of the cells. A notebook draws it."""
        from refengine.drawing.as_text import panels_text

        return panels_text(self._maps(), width=100)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from refengine.drawing.as_html import panels_html

        return panels_html(self._maps())

    def _maps(self) -> list[Strip]:
        views = self._views()
        views = [view for view in views if view.cells] or views[:1]
        return [cell_map(view, self._spell, fold_above=32, before=None) for view in views]

    def _views(self) -> list[StreamView]:
        return [view for name, leaf in self._leaves.items() for view in leaf.views(name)]

    # --- For the context

    def _pos_range(self, seq: int) -> tuple[int, int]:
        """The tightest of the leaves' ranges. A window's is within any other attention's."""
        leaves: list[Leaf] = [*(self._windowed or self._attention[:1]), *self._recurrent]
        held = [leaf.positions(seq) for leaf in leaves]
        first = max(int(each.min()) if len(each) else -1 for each in held)
        return first, min(int(each.max(initial=-1)) for each in held)

    def _check_nothing_lost(self, seq: int) -> None:
        """A window or a state that has moved on cannot go back, though the other leaves can."""
        if quirks.LOST_WINDOW in self._settings.quirks or not self._attention:
            return
        forgetful: list[Leaf] = [*self._windowed, *self._recurrent]
        for leaf in forgetful:
            name = next(name for name in self._leaves if self._leaves[name] is leaf)
            complete, kept = self._attention[0].positions(seq), leaf.positions(seq)
            last, its_last = int(complete.max(initial=-1)), int(kept.max(initial=-1))
            if isinstance(leaf, AttentionCache):
                first = leaf.window.span(last + 1)[0]
                needed, kept = complete[complete >= first], kept[kept >= first]
                if len(needed) > len(kept):
                    lost = np.setdiff1d(needed, kept) if len(set(needed) - set(kept)) else needed
                    raise InvalidBatch(
                        f"sequence {seq} cannot go on at {last + 1}: the sliding window has lost "
                        f"positions {lost.min()} to {lost.max()}; {_REMEDY}"
                    )
            if last != its_last and (isinstance(leaf, RecurrentCache) or its_last >= 0):
                raise InvalidBatch(
                    f"sequence {seq} holds positions up to {last}, but its {name} cache up to "
                    f"{its_last}; seq_rm the difference, or {_REMEDY}"
                )

    def _plan(self, tokens: list[Token]) -> Plan:
        """Find room in every leaf, touching none."""
        *preferred, last_resort = self._splits()
        for split in preferred:
            try:
                return self._plan_split(tokens, split)
            except CacheFull:
                pass
        return self._plan_split(tokens, last_resort)

    def _splits(self) -> list[str]:
        """Upstream's ways to cut a batch into micro-batches, in the order that it tries them."""
        if self._settings.n_streams > 1 or not self._attention:
            return ["consecutive"]
        if self._recurrent:
            return ["equal"]
        # One long sequence can overrun a small window leaf where taking turns does not.
        return (
            ["in order", "equal"] if self._windowed and self._settings.kv_unified else ["in order"]
        )

    def _plan_split(self, tokens: list[Token], split: str) -> Plan:
        if split == "in order":
            ubatches = split_in_order(tokens, self._settings.n_ubatch)
        else:
            ubatches = split_equally(tokens, self._settings.n_ubatch, split == "consecutive")
        return Plan(ubatches, {name: leaf.plan(ubatches) for name, leaf in self._leaves.items()})

    def _catch_up(self) -> None:
        if any(leaf.is_behind() for leaf in self._attention):
            with uninterrupted():  # keys turned in some layers only could never be mended
                for leaf in self._attention:
                    leaf.catch_up()

    @contextmanager
    def _carrying_out(self, plan: Plan) -> Iterator[None]:
        """The forward pass runs inside this. The plan is adopted only if it finishes."""
        self._catch_up()
        drafts: list[tuple[Any, Any]] = [(self._leaves[n], d) for n, d in plan.drafts.items()]
        undos = [leaf.undo_for(draft) for leaf, draft in drafts]
        try:
            yield
        except BaseException:
            for undo in undos:
                undo()
            raise
        with uninterrupted():
            for leaf, draft in drafts:
                leaf.commit(draft)

    def _leaf_of(self, layer: int, name: str | None) -> AttentionCache:
        for leaf in self._attention:
            if layer in leaf.readers and (name is None or self._leaves.get(name) is leaf):
                return leaf
        raise InvalidArgument(f"the model has no layer {layer!r} in {name or 'an attention'} cache")

    def _seq(self, seq: int) -> int:
        seq, n_seq_max = _integer(seq, "seq"), self._settings.n_seq_max
        if not 0 <= seq < n_seq_max:
            raise InvalidArgument(f"sequence id {seq} is out of range: n_seq_max is {n_seq_max}")
        return seq


_REMEDY = "load a checkpoint (a partial state), or remove the sequence and decode it again"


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
