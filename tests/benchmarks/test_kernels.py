"""Each hot kernel alone, on two threads. The rates are in each result's `extra_info`."""

import numpy as np
import pytest

from refengine.kernels import View, copy
from refengine.kernels.api import kernel_set
from refengine.kernels.formats import FORMATS, Tensor
from refengine.kernels.spec.rope import Rope
from refengine.oracle.tiny.seeded import seeded_floats, stored

pytestmark = pytest.mark.benchmark

WEIGHTS = [name for name, format in FORMATS.items() if format.activation and name != "q8_1"]


@pytest.fixture(scope="module")
def ops():
    return kernel_set("fast", 2)


def rows(type, *shape):
    return stored(seeded_floats("rows", *shape), FORMATS[type])


@pytest.fixture
def rate(benchmark):
    def measure(unit, amount, function, *arguments):
        result = benchmark.pedantic(function, arguments, rounds=20, warmup_rounds=2)
        benchmark.extra_info[unit] = amount / 1e9 / benchmark.stats["median"]
        return result

    return measure


@pytest.mark.parametrize("n_tokens", [1, 8, 512])
@pytest.mark.parametrize("type", WEIGHTS)
def test_matmul(rate, ops, type, n_tokens):
    x, weights = seeded_floats("x", n_tokens, 2048), (rows(type, 2048, 2048),)
    assert rate("GOP/s", 2 * x.size * 2048, ops.matmul, x, weights)[0].any()


@pytest.mark.parametrize("n_tokens", [1, 512])
def test_experts(rate, ops, n_tokens):
    experts = [(Tensor(FORMATS["q4_0"], data),) for data in rows("q4_0", 16, 768, 2048).data]
    x, which = seeded_floats("x", 4 * n_tokens, 2048), np.arange(4 * n_tokens, dtype=np.int32) % 16
    assert rate("GOP/s", 2 * x.size * 768, ops.matmul_each, x, experts, which)[0].any()


@pytest.mark.parametrize("n_tokens", [1, 512])
@pytest.mark.parametrize("type", ["f16", "q8_0"])
def test_attention(rate, ops, type, n_tokens):
    q, cache = seeded_floats("q", n_tokens, 32, 64), rows(type, 8, 4096, 64)
    sight = np.arange(4096, dtype=np.int32), np.int32([[0, 4096]] * n_tokens)
    assert rate("GFLOP/s", 4 * q.size * 4096, ops.attention, q, cache, cache, *sight, 0.1).any()


@pytest.mark.parametrize("n_tokens", [1, 512])
@pytest.mark.parametrize(("depth", "n_decays"), [(16, 16), (128, 1)], ids=["mamba", "mamba2"])
def test_scan(rate, ops, depth, n_decays, n_tokens):
    x, a = seeded_floats("x", n_tokens, 1536), -abs(seeded_floats("a", n_decays, 1536))
    b, states = seeded_floats("b", n_tokens, 1, depth), np.zeros((2, depth, 1536), np.float32)
    where = (np.ones(n_tokens, np.int32),) * 2
    assert rate("G updates/s", x.size * depth, ops.scan, x, x, a, b, b, states, where).any()


@pytest.mark.parametrize(("type", "hadamard_size"), [("f16", 1), ("q8_0", 64)])
def test_shift(rate, ops, type, hadamard_size):
    keys, cells = rows(type, 8, 4096, 64), np.arange(4096, dtype=np.int32)
    before, how = keys.data.copy(), (np.ones_like(cells), Rope(64), hadamard_size)
    rate("GB/s", keys.data.size, ops.prepare_shift(keys, cells, *how))
    assert (keys.data != before).any()


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "by rows"])
def test_copy(rate, step):
    source, target = np.ones((2 * 4096, 4352), np.uint8), np.zeros((4096, 4352), np.uint8)
    read = View(source.ravel(), "q8_0", (4096, 4096), (step * 4352, 34))
    rate("GB/s", target.size, copy, read, View(target.ravel(), "q8_0", (4096, 4096)))
    assert target.all()
