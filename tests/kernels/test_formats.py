import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from support.checks import assert_same_bits

import refengine
from refengine.kernels import dequantize, matmul, quantize
from refengine.kernels.api import kernel_set
from refengine.kernels.formats import FORMATS
from refengine.oracle.tiny.seeded import seeded_blocks

X = np.random.default_rng(0).normal(size=(300, 96)).astype(np.float32)
READ_ONLY = [name for name, format in FORMATS.items() if not format.writable]
NOT_IN_GGUF = "q1_0", "q2_0", "f8_e4m3"  # the package cannot read these


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "bf16"])
def test_the_gguf_package_agrees_byte_for_byte(name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    data = quantize(X, name)
    np.testing.assert_array_equal(data, gguf.quantize(X, kind))
    np.testing.assert_array_equal(dequantize(data, name), gguf.dequantize(data, kind))


def test_q8_1_holds_the_values_of_q8_0():
    as_q8_0 = dequantize(quantize(X, "q8_0"), "q8_0")
    np.testing.assert_array_equal(dequantize(quantize(X, "q8_1"), "q8_1"), as_q8_0)


@pytest.mark.parametrize("name", [name for name in READ_ONLY if name not in NOT_IN_GGUF])
def test_the_gguf_package_reads_arbitrary_blocks_as_we_do(name):
    data = np.random.default_rng(0).integers(0, 256, (4000, FORMATS[name].block_bytes), np.uint8)
    with np.errstate(all="ignore"):  # some d are infinite, or not numbers
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType[name.upper()])
    values = dequantize(data, name)
    np.testing.assert_array_equal(values, expected)
    assert_same_bits(values[~np.isnan(values)], expected[~np.isnan(values)])


def test_ml_dtypes_reads_every_8_bit_float_as_we_do():
    data = np.arange(256, dtype=np.uint8)
    expected = data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(dequantize(data, "f8_e4m3"), expected)


@pytest.mark.parametrize("name", READ_ONLY)
def test_seeded_blocks_are_looked_up_and_multiplied_as_their_values(name):
    table, ops = seeded_blocks("any", FORMATS[name], 1.0, 40, 512), kernel_set("spec")
    values = dequantize(table.data, name)
    assert 0.2 < values.std() < 1 and abs(values.mean()) < 0.05
    assert_same_bits(ops.get_rows(table, np.int32([7, 0, 39])), values[[7, 0, 39]])
    x = np.random.default_rng(0).normal(size=(3, 512)).astype(np.float32)
    rounded = ops.as_activation(x, table.format)
    np.testing.assert_allclose(ops.matmul(x, (table,))[0], rounded @ values.T, atol=1e-4)


@pytest.mark.parametrize("name", READ_ONLY)
def test_a_read_only_type_is_not_written(name):
    with pytest.raises(refengine.Error, match=f"{name} can be read but not written"):
        quantize(np.ones(256), name)


@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name].writable])
def test_zeros_stay_zeros(name):
    for runtime in False, True:
        assert not dequantize(quantize(np.zeros(256), name, runtime=runtime), name).any()


@pytest.mark.parametrize("kernels", ["spec", "fast"])
@pytest.mark.parametrize("name", ["q4_1", "q5_1"])
def test_a_block_sum_beyond_f16_stays_finite(name, kernels):
    weights = quantize(X[:5, :32], name)
    found = matmul(weights, name, np.full((1, 32), 3000), kernels=kernels)
    np.testing.assert_allclose(found[0], 3000 * dequantize(weights, name).sum(axis=1), rtol=2e-3)


@pytest.mark.parametrize("kernels", ["spec", "fast"])
def test_a_nan_activation_is_not_hidden(kernels):
    x = X[:2].copy()
    x[0, 40] = np.nan
    found = matmul(quantize(X, "q4_0"), "q4_0", x, kernels=kernels)
    assert np.isnan(found[0]).all() and np.isfinite(found[1]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(X, "q3_x"), "unknown type 'q3_x'"),
        (lambda: quantize(X[:, :40], "q4_0"), "40 values cuts a q4_0 block"),
        (lambda: dequantize(np.zeros(19, np.uint8), "q4_0"), "19 bytes cuts a q4_0 block"),
        (lambda: matmul(np.zeros((1, 292), "u1"), "q8_k", np.ones((1, 256))), "not for weights"),
        (lambda: dequantize(X, "f32"), "uint8"),
        (
            lambda: matmul(quantize(X, "q8_0"), "q8_0", X[:, :64]),
            "64 values cannot meet rows of 96",
        ),
        (lambda: matmul(quantize(X, "q8_0"), "q8_0", X[0]), "two axes"),
    ],
)
def test_bad_operands_are_named(call, message):
    with pytest.raises(refengine.Error, match=message):
        call()


def test_a_bare_import_of_kernels_is_refused():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", "import kernels"], cwd=root, capture_output=True)
    assert b"import refengine.kernels, not kernels" in done.stderr
