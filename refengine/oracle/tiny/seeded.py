"""Numbers from a seed, by a recipe that any language can follow and that will never change."""

import hashlib
import math

import numpy as np

from refengine.kernels.formats import Format, Tensor
from refengine.kernels.jit import Floats
from refengine.kernels.spec.kernel_set import Kernels

# For each type that we cannot write: where d lies, what d gives values about as large as
# `seeded_floats` does, and what dmin centres them, as a multiple of d.
_K_SCALES = {
    "q2_k": (80, 2.0**-5, 1.5),
    "q3_k": (108, 2.0**-6, 0),
    "q4_k": (0, 2.0**-9, 7.5),
    "q5_k": (0, 2.0**-10, 15.5),
    "q6_k": (208, 2.0**-11, 0),
    "iq4_xs": (0, 2.0**-11, 0),
}


def seeded_bytes(seed: str, n: int) -> bytes:
    return hashlib.shake_256(seed.encode()).digest(n)


def seeded_floats(seed: str, *shape: int) -> Floats:
    """Uniform in [-1, 1): SHAKE-256 of the seed, read as little-endian int32, top 24 bits."""
    words = np.frombuffer(seeded_bytes(seed, 4 * math.prod(shape)), "<i4")
    return ((words >> 8) / 2**23).astype(np.float32).reshape(shape)


def stored(values: Floats, format: Format) -> Tensor:
    """Values quantized as for a file or, if we cannot write the type, blocks seeded by them."""
    if format.writable:
        return Kernels().quantize(values, format, runtime=False)
    seed = hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()
    return seeded_blocks(seed, format, float(abs(values).max()), *values.shape)


def seeded_blocks(seed: str, format: Format, scale: float, *shape: int) -> Tensor:
    """K-quant blocks of arbitrary bytes, with d and dmin set for values of about `scale`."""
    tensor = Tensor.zeros(format, *shape)
    blocks = tensor.data.reshape(-1, format.block_bytes)
    blocks.reshape(-1)[:] = np.frombuffer(seeded_bytes(seed, blocks.size), np.uint8)
    at, d, centre = _K_SCALES[format.name]
    ds = (1 + seeded_floats(f"{seed} d", len(blocks), 1) / 2) * np.float32(scale * d)
    halves = (
        (ds * np.array([1, centre] if centre else [1], np.float32)).astype("<f2").view(np.uint8)
    )
    blocks[:, at : at + halves.shape[1]] = halves
    return tensor
