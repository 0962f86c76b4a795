"""The gated delta rule against its formula, and the SIMD kernel against the definition."""

import numpy as np
import pytest
from support.checks import assert_same_bits

from refengine import InvalidArgument
from refengine.kernels.api import kernel_set
from refengine.kernels.spec.delta_rule import run_delta_rule

KEY_HEADS = np.array([0, 1, 1], np.int32)
# A run that stays in one row, one that leaves snapshots, and one from the first run's old state.
ROWS = np.array([[0, 1, 1, 2, 3, 0], [1, 1, 1, 3, 4, 5]], np.int32)


def operands(depth):
    rng = np.random.default_rng(0)
    shapes = [(6, 2, depth)] * 2 + [(6, 3 * depth), (6, 3), (6, 3), (3,), (6, depth, 3 * depth)]
    q, k, v, alpha, beta, a, states = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return (q, k / depth**0.5, v), KEY_HEADS, (alpha, beta, -abs(a)), states, tuple(ROWS)


@pytest.mark.parametrize("depth", [5, 64])
def test_both_kernels_follow_the_formula(depth):
    (q, k, v), _, (alpha, beta, a), expected, _ = operands(depth)
    out = np.empty_like(v)
    for t, (source, target) in enumerate(ROWS.T):
        for head, key_head in enumerate(KEY_HEADS):
            its, key = slice(head * depth, (head + 1) * depth), k[t, key_head]
            state = expected[source, :, its] * np.exp(a[head] * np.logaddexp(0, alpha[t, head]))
            state += np.outer(key, v[t, its] - key @ state) / (1 + np.exp(-beta[t, head]))
            expected[target, :, its], out[t, its] = state, q[t, key_head] @ state

    spec, fast = operands(depth), operands(depth)
    found = run_delta_rule(kernel_set("spec"), *spec)
    np.testing.assert_allclose(found, out, atol=1e-4)
    np.testing.assert_allclose(spec[3], expected, atol=1e-5)
    assert_same_bits(run_delta_rule(kernel_set("fast", 3), *fast), found)
    assert_same_bits(fast[3], spec[3])


@pytest.mark.parametrize("last_row", [1, 2])
def test_a_prompt_is_worked_on_a_copy_to_the_same_bits(last_row):
    rows = np.int32([0, 1, 1, 1, 1, 1]), np.int32([1, 1, 1, 1, 1, last_row])
    spec, fast = operands(64)[:-1], operands(64)[:-1]
    found = run_delta_rule(kernel_set("fast", 3), *fast, rows)
    assert_same_bits(found, run_delta_rule(kernel_set("spec"), *spec, rows))
    assert_same_bits(fast[3], spec[3])


def test_a_key_head_that_does_not_exist_is_refused():
    qkv, _, *rest = operands(5)
    with pytest.raises(InvalidArgument, match="key head"):
        run_delta_rule(kernel_set("spec"), qkv, KEY_HEADS + 1, *rest)
