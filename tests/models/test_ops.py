"""A model computes only through `ops`, so replaying its captured graph gives its plain pass."""

import numpy as np
import pytest
from support.checks import assert_same_bits

from refengine import Batch, Context
from refengine.models.arch.llama import Llama
from refengine.models.ops import Ops

NUMPY_LINES = {
    "ufunc": lambda x: np.multiply(x, 2, out=x),
    "function": lambda x: np.clip(x, -1, 1),
    "array": lambda x: np.asarray(x),
    "operator": lambda x: x * 2,
    "array operator": lambda x: np.ones(64, "f4") + x,
    "assignment": lambda x: x.__setitem__(0, 0),
    "gather": lambda x: x[[0]],
    "gather by itself": lambda x: np.arange(9)[x[0, 0]],
    "branch": lambda x: 1 if x[0, 0] else 0,
    "comparison": lambda x: x == 0,
    "number": lambda x: float(x[0, 0]),
    "passed off as a kernel": lambda x: Ops(None).call(lambda kernels, array: array * 2, x),
}


@pytest.mark.parametrize("line", NUMPY_LINES)
def test_a_planted_line_of_numpy_fails_on_the_first_token(model, monkeypatch, line):
    def embed(network, ops):
        x = network.embedding(ops, ops.token_ids)
        NUMPY_LINES[line](x)
        return x

    ctx = Context(model)
    monkeypatch.setattr(Llama, "embed", embed)
    with pytest.raises(TypeError, match="must compute through `ops`"):
        ctx.decode([1])
    assert not ctx.memory.cells()


def test_a_reshape_that_would_copy_is_refused(model, monkeypatch):
    def embed(network, ops):
        return network.embedding(ops, ops.token_ids).swapaxes(0, 1).reshape(2, -1)

    monkeypatch.setattr(Llama, "embed", embed)
    with pytest.raises(ValueError, match="copy"):
        Context(model).decode([1, 2])


@pytest.mark.parametrize("n_tokens", [1, 3])
def test_replay_is_the_plain_pass(each_architecture, n_tokens, monkeypatch):
    model, start = each_architecture.load()[0], each_architecture.recipe.start
    replayed, plain = (Context(model, n_seq_max=2, n_threads=1) for _ in range(2))
    passes, forward = [], replayed._forward
    monkeypatch.setattr(replayed, "_forward", lambda *inputs: passes.append(1) or forward(*inputs))
    rng, n_steps = np.random.default_rng(0), 48
    for step in range(n_steps):
        pos = start + step // 2 * n_tokens
        batch = Batch().add(rng.integers(0, 48, n_tokens), pos, seq=step % 2, logits="all")
        # An observer needs the model's own Python to run.
        assert_same_bits(replayed.decode(batch), plain.evaluate(batch, lambda *_: None)[0])
    assert len(passes) < n_steps // 4
