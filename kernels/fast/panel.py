"""PANEL rows of weights, interleaved so that one vector load gives the same few weights of 16 rows.

Each lane then works out its own output in the order that `spec/` defines, and nothing is ever
summed across lanes.

A block is cut into 32-bit words and, if two bytes are left over, one half. In a panel each of
these is PANEL times as wide. So what lies at byte `n` of a block lies at `n * PANEL`, and the
weights take no more room than their blocks did.
"""

import numpy as np

from ..jit import Bytes, helper
from .lowerings import TILE_COLS
from .tiles import LANES, Tile, load, store

PANEL = LANES * TILE_COLS
CACHE_LINE = 64
PREFETCH_BYTES = 8192  # how far ahead to ask for memory, so that it has arrived when it is read


@helper
def words_at(panel: Bytes, block: int, offset: int) -> Tile:
    """For each row of a panel, the four bytes at `offset` in one of its blocks."""
    return load(np.int32, panel, (block, offset * PANEL), 1, TILE_COLS)


@helper
def halves_at(panel: Bytes, block: int, offset: int) -> Tile:
    return load(np.uint16, panel, (block, offset * PANEL), 1, TILE_COLS)


@helper
def signed_bytes_at(panel: Bytes, block: int, offset: int) -> Tile:
    return load(np.int8, panel, (block, offset * PANEL), 1, TILE_COLS)


@helper
def put_words(panel: Bytes, block: int, offset: int, words: Tile) -> None:
    store(np.int32, panel, (block, offset * PANEL), words)
