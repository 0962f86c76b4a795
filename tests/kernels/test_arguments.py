"""The public kernels name any argument that they cannot use."""

import ml_dtypes
import numpy as np
import pytest

import refengine
from refengine.kernels import View, copy, dequantize, matmul, quantize

X, ROWS = np.ones((1, 32), np.float32), np.zeros((1, 18), np.uint8)
BUFFER = np.zeros(64, np.uint8)
FINE = View(BUFFER, "f32", (2,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize("abc", "f16"), "x must be"),
        (lambda: quantize("1.5", "f16"), "x must be"),
        (lambda: quantize(None, "f16"), "x must be"),
        (lambda: quantize([[1], [2, 3]], "f16"), "x must be"),
        (lambda: quantize([1j], "f16"), "x must be"),
        (lambda: quantize(X, 2), "unknown type 2"),
        (lambda: quantize(X, "f16", runtime="no"), "runtime must be"),
        (lambda: dequantize("abc", "f16"), "data must be"),
        (lambda: matmul("abc", "q4_0", X), "weights must be"),
        (lambda: matmul(ROWS, "q4_0", "abc"), "x must be"),
        (lambda: matmul(ROWS, "q4_0", X, n_threads="2"), "n_threads must be"),
        (lambda: matmul(ROWS, "q4_0", X, kernels=X), "kernels must be"),
        (lambda: copy(BUFFER, FINE), "source must be a View"),
        (lambda: copy(FINE, View("abc", "f32", (2,))), "target's buffer"),
        (lambda: copy(FINE, View(BUFFER, "f32", 2)), "target's shape"),
        (lambda: copy(FINE, View(BUFFER, "f32", ("2",))), "target's shape"),
        (lambda: copy(FINE, View(BUFFER, "f32", (2,), (4.0,))), "target's strides"),
        (lambda: copy(FINE, View(BUFFER, "f32", (2,), offset="4")), "target's offset"),
    ],
)
def test_a_wrong_type_is_named(call, message):
    with pytest.raises(refengine.Error, match=message):
        call()


@pytest.mark.parametrize("dtype", [bool, np.uint64, np.float16, np.float64, ml_dtypes.bfloat16])
def test_any_real_numbers_will_do(dtype):
    np.testing.assert_array_equal(quantize(X.astype(dtype), "f16"), quantize(X, "f16"))


@pytest.mark.parametrize("integer", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_numpy_integers_cannot_wrap_around_the_bounds_check(integer):
    stride = np.iinfo(integer).max // 4 * 4
    for offset in integer(4), 4:
        for strides in (integer(stride),), (stride,):
            outside = View(BUFFER, "f32", (integer(2),), strides, offset)
            for source, target in (FINE, outside), (outside, FINE):
                with pytest.raises(refengine.Error, match=f"ends at byte {stride + 8} "):
                    copy(source, target)


def test_numpy_integers_cannot_wrap_around_the_count_of_values():
    many = View(BUFFER, "f32", (np.int32(2**16), np.int32(2**16)), (0, 0))
    with pytest.raises(refengine.Error, match=f"{2**32} values"):
        copy(many, View(BUFFER, "f32", (0,)))
    too_many = View(BUFFER, "f32", (2**40, 2**40), (0, 0))
    with pytest.raises(refengine.Error, match="too many values"):
        copy(too_many, too_many)
