"""A tile of products for the blocks of `code_layout.py`, and the activations that it reads.

The activations are those of `k_tile.py` for blocks of 256, and of `block_tile.py` for the rest.
Only the words after their scale differ: each starts a group's sum, and cancels the weights' bias.
"""

import numpy as np

from ..formats import BLOCK, K_BLOCK, MXFP4, NVFP4, Q4_0, Q4_K
from ..jit import Bytes, Floats, Ints, helper
from ..spec.i_quants import unit
from ..spec.scalar import f32
from . import block_tile, k_tile
from .code_layout import QUANTS, biased_quants, codes, layout_of
from .k_layout import ONES
from .lowerings import (
    NARROW_SUMS,
    PREFETCH_FOR_FEW,
    TILE_COLS,
    add_scaled,
    dot_bytes,
    half_to_float,
)
from .panel import CACHE_LINE, PANEL, halves_at, words_at
from .pool import share
from .tiles import Tile, first_lane, fma, from_bits, keep_order, prefetch, splat, to_float, zeros

i32 = np.int32

# The kinds that this file handles, and the bits of a weight in `dot_bytes`. Quants up to 15 count
# as 4 bits, since their sums fit 16 bits once the bias is taken off.
BITS = {kind: 4 if max(quants) <= 15 else 7 for kind, quants in QUANTS.items()}


@helper
def code_tile(
    kind: int, bits: int, panel: Bytes, ahead: tuple[int, int], x: Ints, token: int, n_tokens: int
) -> Tile:
    layout = layout_of(kind)
    n_runs = layout.block_size // 32
    total, none = zeros(f32, n_tokens, TILE_COLS), zeros(i32, n_tokens, TILE_COLS)
    prefetches = PREFETCH_FOR_FEW or len(x) > 1
    for b in range(len(panel)):
        dot, line = none, ahead[0]
        if n_tokens == 1:  # fetch d and the scales now, so that memory is read in address order
            for offset in range(0, layout.codes_at * PANEL, CACHE_LINE):
                keep_order()
                prefetch(panel, (b, offset))
        for run in range(n_runs):
            while prefetches and (line - ahead[0]) * n_runs < (ahead[1] - ahead[0]) * (run + 1):
                prefetch(panel, (b, line))
                line += CACHE_LINE
            dot, total = _add_group(dot, total, kind, bits, panel, b, run, 0, x, token, n_tokens)
            if layout.group_size == 16:
                dot, total = _add_group(
                    dot, total, kind, bits, panel, b, run, 4, x, token, n_tokens
                )
        if layout.block_size == K_BLOCK:
            dx = splat(f32, x, (token, b * k_tile.WORDS + k_tile.SCALE), n_tokens)
            total = fma(to_float(dot), _d(kind, panel, b, 0) * dx, total)
    return total


@helper
def _add_group(
    dot: Tile,
    total: Tile,
    kind: int,
    bits: int,
    panel: Bytes,
    b: int,
    run: int,
    first: int,  # the group's first word, of the eight in its run of 32 values
    x: Ints,
    token: int,
    n_tokens: int,
) -> tuple[Tile, Tile]:
    """A block of 256 is one exact `dot`. In the others, each group goes straight to `total`."""
    layout, none = layout_of(kind), zeros(i32, n_tokens, TILE_COLS)
    is_k, n_runs = layout.block_size == K_BLOCK, layout.block_size // 32
    group = run if layout.group_size == 32 else 2 * run + first // 4
    quants_at, dx_at, starts_at = _places(is_k, layout.group_size, b * n_runs + run)

    partial = none + splat(i32, x, (token, starts_at + first // 4), n_tokens)
    for pair in range(layout.group_size // 8):  # by twos, so that a nibble's shift is a constant
        for w in range(first + 2 * pair, first + 2 * pair + 2):
            if n_tokens == 1:
                keep_order()  # as in `block_tile._next_words`
            weights = biased_quants(codes(layout, panel, b, run, w), kind)
            quants = splat(i32, x, (token, quants_at + w), n_tokens)
            partial = dot_bytes(partial, weights, quants, bits)

    scale = zeros(i32, 1, TILE_COLS) + 1
    if layout.codes_at > layout.scales_at:
        scale = words_at(panel, b, layout.scales_at + (group & ~3)) << 24 - 8 * (group & 3) >> 24
    if is_k:
        return add_scaled(dot, partial, scale, bits), total
    exact, dx = add_scaled(none, partial, scale, bits), splat(f32, x, (token, dx_at), n_tokens)
    return dot, fma(to_float(exact), _d(kind, panel, b, group) * dx, total)


@helper
def _d(kind: int, panel: Bytes, b: int, group: int) -> Tile:
    if kind == MXFP4:
        return from_bits(halves_at(panel, b, 0) << 16)
    if kind == NVFP4:
        return half_to_float(words_at(panel, b, 2 * (group & 2)) >> 16 * (group & 1))
    return half_to_float(halves_at(panel, b, 0)) * unit(kind)


@helper
def _places(is_k: bool, group_size: int, run: int) -> tuple[int, int, int]:
    """For a run of 32 activations: the words with its quants, its d and its groups' starts."""
    if is_k:
        at, within = (run >> 3) * k_tile.WORDS, run & 7
        return at + 8 * within, at + k_tile.SCALE, at + k_tile.SCALE + 1 + within * 32 // group_size
    at = run * block_tile.WORDS
    return at, at + block_tile.SCALE, at + block_tile.SCALE + 1


@helper
def n_words(kind: int, row_length: int) -> int:
    if layout_of(kind).block_size == K_BLOCK:
        return row_length // K_BLOCK * k_tile.WORDS
    return row_length // BLOCK * block_tile.WORDS


@helper
def quantize(
    thread: int, index: int, n_tasks: int, kind: int, bits: int, x: Floats, out: Ints
) -> None:
    """Quantize x as Q8_K or Q8_0, into the words that `code_tile` reads."""
    layout, none = layout_of(kind), zeros(i32, 1, 1)
    is_k, words_per_group = layout.block_size == K_BLOCK, layout.group_size // 4
    if is_k:
        k_tile.quantize(thread, index, n_tasks, Q4_K, 4, x, out)
    else:
        block_tile.quantize(thread, index, n_tasks, Q4_0, x, out)

    for token in range(*share(len(x), n_tasks, index)):
        for run in range(x.shape[1] // 32):
            quants_at, _, starts_at = _places(is_k, layout.group_size, run)
            for group in range(8 // words_per_group):
                sums = none
                for w in range(words_per_group):
                    quants = splat(i32, out, (token, quants_at + group * words_per_group + w), 1)
                    sums = dot_bytes(sums, none + layout.bias * ONES, quants, bits)
                excess = first_lane(sums)
                if NARROW_SUMS and bits == 4:  # the word is two sums, and each is negated
                    out[token, starts_at + group] = -(excess >> 16) << 16 | -excess & 0xFFFF
                else:
                    out[token, starts_at + group] = -excess
