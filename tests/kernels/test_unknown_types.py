"""A type that is listed in FORMATS, but that no kernel has code for, must be refused."""

import numpy as np
import pytest

import refengine
from refengine.kernels import View, copy, dequantize, matmul, quantize
from refengine.kernels.api import kernel_set
from refengine.kernels.fast import kernel_set as fast
from refengine.kernels.formats import FORMATS, Format, Tensor
from refengine.kernels.spec import attention, k_quants, low_bit
from refengine.kernels.spec.dequantize import dequantize_rows
from refengine.kernels.spec.matmul import matmul_quantized
from refengine.kernels.spec.quantize import quantize_rows
from refengine.kernels.spec.rope import Rope

X, ZERO, SPANS = np.ones((1, 256), np.float32), np.int32([0]), np.int32([[0, 1]])
MADE_UP = 99


@pytest.fixture(params=[(1, 2, "f32"), (32, 18, "q8_0"), (64, 34, "q8_0"), (256, 144, "q8_k")])
def format(request, monkeypatch):
    monkeypatch.setitem(FORMATS, "made_up", Format("made_up", MADE_UP, *request.param))
    return FORMATS["made_up"]


@pytest.mark.parametrize("kernels", ["spec", "fast"])
def test_every_operation_names_the_type(format, kernels):
    ops, matrix = kernel_set(kernels, 1), Tensor.zeros(format, 1, 256)
    cache, plain = Tensor.zeros(format, 1, 1, 256), Tensor.zeros(FORMATS["f16"], 1, 1, 256)
    stored = View(matrix.data.ravel(), "made_up", (256,))
    floats = View(np.zeros(1024, np.uint8), "f32", (256,))
    for call in (
        lambda: quantize(X, "made_up"),
        lambda: dequantize(matrix.data, "made_up"),
        lambda: matmul(matrix.data, "made_up", X, kernels=kernels),
        lambda: copy(stored, floats),
        lambda: copy(floats, stored),
        lambda: ops.get_rows(matrix, ZERO),
        lambda: ops.matmul_each(X, [(matrix,)], ZERO),
        lambda: ops.set_rows(cache, ZERO, X[None]),
        lambda: ops.attention(X[None], cache, plain, ZERO, SPANS, 1.0),
        lambda: ops.attention(X[None], plain, cache, ZERO, SPANS, 1.0),
        lambda: ops.select_cells(X[None], X[:, :1], cache, ZERO, SPANS, 1),
        lambda: ops.prepare_shift(cache, ZERO, ZERO, Rope(32), 1),
    ):
        with pytest.raises(refengine.Error, match="made_up"):
            call()
    assert not matrix.derived  # nor was it packed


def test_the_compiled_definitions_refuse_it_themselves():
    row, out = np.zeros((1, 144), np.uint8), np.empty_like(X)
    blocks, activations = row.reshape(1, 8, 18), np.zeros((1, 8, 34), np.uint8)
    grid = np.empty((0, 8), np.int32)
    for call in (
        lambda: low_bit.dequantize_blocks(MADE_UP, grid, row, out),
        lambda: low_bit.matmul_low_bit(MADE_UP, grid, blocks, activations, out),
        lambda: dequantize_rows(MADE_UP, row, out),
        lambda: quantize_rows(MADE_UP, X, row, True),
        lambda: k_quants.dequantize_blocks(MADE_UP, row, out),
        lambda: k_quants.matmul_k(MADE_UP, row[None], np.zeros((1, 1, 292), np.uint8), out),
        lambda: matmul_quantized(MADE_UP, blocks, activations, out),
    ):
        with pytest.raises(refengine.Error, match="no code for this tensor type"):
            call()


def test_attention_uses_its_definition_for_a_type_that_only_that_reads():
    assert fast._simd_kernel_for(attention.attention, (X, MADE_UP, None, MADE_UP, None)) is None
