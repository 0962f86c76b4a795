"""Numbers from a seed, by a recipe that any language can follow and that will never change."""

import hashlib
import math

import numpy as np

from refengine.kernels.jit import Floats


def seeded_bytes(seed: str, n: int) -> bytes:
    return hashlib.shake_256(seed.encode()).digest(n)


def seeded_floats(seed: str, *shape: int) -> Floats:
    """Uniform in [-1, 1): SHAKE-256 of the seed, read as little-endian int32, top 24 bits."""
    words = np.frombuffer(seeded_bytes(seed, 4 * math.prod(shape)), "<i4")
    return ((words >> 8) / 2**23).astype(np.float32).reshape(shape)
