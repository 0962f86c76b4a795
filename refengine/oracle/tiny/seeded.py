"""Numbers from a seed, by a recipe that any language can follow and that will never change."""

import hashlib
import math

import ml_dtypes
import numpy as np

from refengine.kernels.formats import Format, Tensor
from refengine.kernels.jit import Bytes, Floats
from refengine.kernels.spec.kernel_set import Kernels

# For each K-quant: where d lies, what d gives values about as large as
# `seeded_floats` does, and what dmin centres them, as a multiple of d.
_K_SCALES = {
    "q2_k": (80, 2.0**-5, 1.5),
    "q3_k": (108, 2.0**-6, 0),
    "q4_k": (0, 2.0**-9, 7.5),
    "q5_k": (0, 2.0**-10, 15.5),
    "q6_k": (208, 2.0**-11, 0),
    "iq4_xs": (0, 2.0**-11, 0),
}
# The same for the types of `spec/low_bit.py`, which have no dmin.
_LOW_BIT_SCALES = {
    "iq1_s": (0, 2.0**-4),
    "iq1_m": (49, 2.0**-4),
    "iq2_xxs": (0, 2.0**-7),
    "iq2_xs": (0, 2.0**-7),
    "iq2_s": (0, 2.0**-7),
    "iq3_xxs": (0, 2.0**-8),
    "iq3_s": (0, 2.0**-8),
    "tq1_0": (52, 2.0**-1),
    "tq2_0": (64, 2.0**-1),
    "q1_0": (0, 2.0**-1),
    "q2_0": (0, 2.0**-1),
    "mxfp4": (0, 2.0**-3),
    "nvfp4": (0, 2.0**-3),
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
    """Blocks of arbitrary bytes, with d and dmin set for values of about `scale`."""
    tensor = Tensor.zeros(format, *shape)
    blocks = tensor.data.reshape(-1, format.block_bytes)
    if format.name == "f8_e4m3":
        return Tensor(format, _e4m3(seeded_floats(seed, *shape) * np.float32(scale)))
    blocks.reshape(-1)[:] = np.frombuffer(seeded_bytes(seed, blocks.size), np.uint8)
    if format.name in _LOW_BIT_SCALES:
        _set_low_bit_ds(seed, format.name, scale, blocks)
        return tensor
    at, d, centre = _K_SCALES[format.name]
    ds = (1 + seeded_floats(f"{seed} d", len(blocks), 1) / 2) * np.float32(scale * d)
    halves = (
        (ds * np.array([1, centre] if centre else [1], np.float32)).astype("<f2").view(np.uint8)
    )
    blocks[:, at : at + halves.shape[1]] = halves
    return tensor


def _set_low_bit_ds(seed: str, type: str, scale: float, blocks: Bytes) -> None:
    at, d = _LOW_BIT_SCALES[type]
    draws = seeded_floats(f"{seed} d", len(blocks), 4)
    ds = (1 + draws / 2).astype(np.float32) * np.float32(scale * d)
    if type == "mxfp4":  # the exponent of the float32
        blocks[:, at] = ds[:, 0].view(np.uint32) >> 23 & 255
    elif type == "nvfp4":
        blocks[:, at : at + 4] = _e4m3(ds)
    else:  # either sign, since two bits of arbitrary quants do not centre on zero
        halves = np.copysign(ds[:, :1], draws[:, 1:2]).astype("<f2")
        if type == "iq1_m":  # d is the top nibbles of every other byte
            nibbles = halves.view("<u2") >> np.arange(0, 16, 4) & 15
            blocks[:, at::2] = blocks[:, at::2] & 15 | nibbles << 4
        else:
            blocks[:, at : at + 2] = halves.view(np.uint8)


def _e4m3(values: Floats) -> Bytes:
    """The nearest finite 8-bit floats, ties to even."""
    return values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
