"""What shifts and self-extend cost a real model. The table in the docs must say the same."""

from pathlib import Path

import numpy as np
import pytest
from support.models import SMOLLM

from refengine import Context, Model
from refengine.text.sampling import log_softmax
from refengine.text.self_extend import ExtendedSlot

pytestmark = pytest.mark.real_model

MANUAL = Path(__file__).parents[2] / "docs" / "generation.md"
TEXT = (Path(__file__).parent / "gettysburg.txt").read_text()
N_BEFORE = 192


@pytest.fixture(scope="module")
def smol():
    return Model.load(SMOLLM, "f16")


def assert_documented(label, following, approximate, exact):
    """Both contexts score the tokens that follow."""
    a, b = (
        np.array([log_softmax(row) for row in ctx.decode(following[:-1], logits="all")])
        for ctx in (approximate, exact)
    )
    kl = (np.exp(b) * (b - a)).sum(axis=1).mean()
    ours, theirs = (np.exp(-each[range(len(a)), following[1:]].mean()) for each in (a, b))
    assert f"| {label} | {kl:.3f} | {ours:.1f} | {theirs:.1f} |" in MANUAL.read_text()


@pytest.mark.parametrize(
    ("label", "start", "n", "type_k"),
    [
        ("Chunk reuse: 16 tokens cut out", 64, 16, "f16"),
        ("Context shift: 96 dropped", 1, 96, "f16"),
        ("The same, with Q8_0 keys", 1, 96, "q8_0"),
        ("The same, with Q4_0 keys", 1, 96, "q4_0"),
    ],
)
def test_a_shift_against_recomputing(smol, label, start, n, type_k):
    tokens = smol.tokenizer.encode(TEXT)
    shifted, fresh = Context(smol, type_k=type_k), Context(smol, type_k=type_k)
    shifted.decode(tokens[:N_BEFORE])
    shifted.memory.seq_rm(0, start, start + n)
    shifted.memory.seq_add(0, start + n, -1, -n)
    fresh.decode(tokens[:start] + tokens[start + n : N_BEFORE])
    assert_documented(label, tokens[N_BEFORE:], shifted, fresh)


@pytest.mark.parametrize("factor", [2, 4])
def test_self_extend_against_true_positions(smol, factor):
    tokens, extended, plain = smol.tokenizer.encode(TEXT), Context(smol), Context(smol)
    slot = ExtendedSlot(extended, 0, factor, N_BEFORE)
    for ctx in extended, plain:
        ctx.decode(tokens[:N_BEFORE])
    slot.pause(wanted=())
    assert_documented(f"Self-extend by {factor}", tokens[N_BEFORE:], extended, plain)
