"""Printing the memory, and exporting it."""

import pytest
from support.checks import assert_same_bits

from refengine import Batch, Context, InvalidArgument, Model


def test_printing_shows_the_cells_and_changes_nothing(talking_model):
    model = Model.load(talking_model)
    ctx = Context(model, 512)
    ctx.decode(model.tokenizer.encode("hello w1"))
    ctx.memory.seq_rm(0, 1, 2)
    ctx.memory.seq_add(0, 2, -1, -1)
    before = ctx.memory.cells()
    assert str(ctx.memory).splitlines() == [
        "base: 2 of 512 cells used",
        "  cell   0      1     2   3-511",
        "  token  hello  free  1   free",
        "  pos    0            1",
        "  seqs   0            0",
        "  shift               -1",
        "         ^head",
    ]
    assert ">hello<" in ctx.memory._repr_html_() and ctx.memory.cells() == before


def test_tokens_that_share_a_character_are_named_after_it(talking_model):
    model = Model.load(talking_model)
    ctx, (a, b, c) = Context(model, n_seq_max=2, kv_unified=True), model.tokenizer.encode("猫")
    ctx.decode([a], seq=1)
    ctx.decode([a, b], seq=0)
    ctx.memory.seq_rm(1)
    ctx.decode([c], seq=0)  # which lands before the others
    ctx.decode([c], seq=1)
    names = str(ctx.memory).splitlines()[2].split()
    assert names == ["token", "猫[3/3]", "猫[1/3]", "猫[2/3]", "\ufffd", "free"]


def test_a_large_cache_still_has_a_small_map(model):
    ctx = Context(model, n_ctx=4096, n_seq_max=2, kv_unified=True)
    ctx.decode([1] * 2000)
    assert "3-1997" in str(ctx.memory) and len(str(ctx.memory).splitlines()) == 6
    scattered = Batch()
    for i in range(2000):
        scattered.add(1, seq=i % 2, logits="none")
    ctx.decode(scattered)
    assert "not drawn" in str(ctx.memory) and len(str(ctx.memory)) < 15_000


def test_every_kind_of_memory_prints_and_exports_or_says_why_not(each_kind):
    ctx = Context(each_kind.load()[0])
    ctx.decode([5, 6, 7])
    assert all(f"{cache}: " in str(ctx.memory) for cache in ctx.memory.nbytes())
    if ctx.memory.nbytes().keys() - {"base", "swa"}:
        with pytest.raises(InvalidArgument, match="a key and a value for each head"):
            ctx.past_key_values()
        return
    keys, values = ctx.past_key_values()[1]
    assert_same_bits(values[0].swapaxes(0, 1).copy(), ctx.memory.values(layer=1))
    ours = ctx.memory.keys(layer=1)
    second = ours[..., 2 if ctx.model.architecture == "llama" else 1]
    assert_same_bits(keys[0, :, :, 1].T.copy(), second.copy())
