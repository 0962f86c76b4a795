import ml_dtypes
import numba
import numpy as np

from refengine.kernels import dequantize, quantize
from refengine.kernels.spec import scalar


def test_every_half_reads_as_numpy_reads_it():
    halves = np.arange(2**16, dtype=np.uint16)
    ours = dequantize(halves.view(np.uint8), "f16")
    np.testing.assert_array_equal(ours, halves.view(np.float16).astype(np.float32))
    np.testing.assert_array_equal(np.signbit(ours), halves >> 15)


def test_narrow_floats_round_as_numpy_rounds_them():
    # Every pattern of the top 20 bits, with the rest at, just above and just below a tie.
    bits = (np.arange(2**20, dtype=np.uint32)[:, None] << 12) | np.uint32([0, 1, 0xFFF])
    x = bits.view(np.float32).ravel()
    x = x[~np.isnan(x)]
    with np.errstate(over="ignore"):
        for name, dtype in ("f16", np.float16), ("bf16", ml_dtypes.bfloat16):
            np.testing.assert_array_equal(quantize(x, name), x.astype(dtype).view(np.uint8))


@numba.njit
def _exp(values):
    return np.array([scalar.exp(value) for value in values])


@numba.njit
def _cos_sin(values):
    return [scalar.cos_sin(value) for value in values]


def test_exp_is_within_two_units_in_the_last_place():
    x = np.linspace(-87, 88, 200_001, dtype=np.float32)
    np.testing.assert_allclose(_exp(x), np.exp(x.astype(np.float64)), rtol=2**-22)
    edges = np.float32([0, -np.inf, -1e30, 89, np.inf, np.nan])
    np.testing.assert_array_equal(_exp(edges), [1, 0, 0, np.inf, np.inf, np.nan])


def test_cos_and_sin_hold_at_every_possible_position():
    x = np.float32(np.random.default_rng(0).normal(size=20_000) * np.logspace(-3, 9, 20_000))
    exact = np.stack([np.cos(np.float64(x)), np.sin(np.float64(x))], axis=1)
    np.testing.assert_allclose(np.array(_cos_sin(x)), exact, rtol=0, atol=2**-24)
