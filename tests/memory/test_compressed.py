"""The compressed cache, where the goldens cannot speak: same bits, refusals and inspection."""

import numpy as np
import pytest
from support.checks import assert_same_bits, snapshot

from refengine import Batch, CacheFull, Context, InvalidArgument, InvalidBatch, StateError
from refengine.oracle.tiny.model import TinyModel
from refengine.oracle.tiny.variants import VARIANTS

TOKENS = np.random.default_rng(0).integers(0, 48, 300).tolist()


@pytest.fixture(scope="module")
def model():
    return TinyModel(architecture="deepseek4").load()[0]


@pytest.mark.parametrize("type", ["f16", "q4_0"])
def test_blocks_have_the_same_bits_however_they_were_filled(type):
    wide = VARIANTS["deepseek4"].for_cache("q8_0").with_metadata({"attention.indexer.top_k": 3})
    model = wide.load()[0]

    def logits(step=300, neighbour=False, **options):
        options = {"n_ctx": 2048, "n_seq_max": 2, "n_threads": 1, "type_k": type} | options
        ctx, rows = Context(model, **options), []
        for i in range(0, 300, step):
            batch = Batch().add(TOKENS[: 7 * neighbour], seq=0, logits="none")
            rows.append(ctx.decode(batch.add(TOKENS[i : i + step], seq=1, logits="all")))
        return np.concatenate(rows)

    expected = logits()
    for options in (
        {"step": 1},
        {"n_ubatch": 127, "swa_full": False},
        {"step": 50, "n_threads": 3},
        {"kernels": "spec"},
        {"step": 5, "neighbour": True, "kv_unified": True},
    ):
        assert_same_bits(logits(**options), expected)


def test_a_copy_outlives_its_original_even_in_a_state(model):
    ctx, loaded = Context(model, n_seq_max=2), Context(model, n_seq_max=2)
    ctx.decode(TOKENS[:130])
    ctx.memory.seq_cp(0, 1)
    ctx.memory.seq_rm(0)
    loaded.load_state(ctx.save_state())
    expected = Context(model).decode(TOKENS[:140])
    for each in ctx, loaded:
        assert_same_bits(each.decode(TOKENS[130:140], seq=1), expected)
        assert_same_bits(each.decode([1], pos=200), Context(model).decode([1], pos=200))


def test_a_shared_token_goes_into_each_stream(model):
    ctx = Context(model, n_seq_max=3, kv_unified=True)
    shared = ctx.decode(TOKENS[:10], seq=[0, 2])
    assert_same_bits(shared, Context(model).decode(TOKENS[:10]))
    for seq in 0, 2:
        assert_same_bits(ctx.decode(TOKENS[10:20], seq=seq), Context(model).decode(TOKENS[:20]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ctx: ctx.memory.seq_add(0, 4, -1, 4), InvalidArgument, "cannot shift"),
        (lambda ctx: ctx.memory.seq_div(0, 0, -1, 2), InvalidArgument, "cannot shift"),
        (lambda ctx: ctx.memory.seq_cp(0, 1, 0, 4), InvalidArgument, "copies a whole sequence"),
        (lambda ctx: ctx.decode([1, 2], pos=[9, 9]), InvalidBatch, "one token at each position"),
        (lambda ctx: ctx.decode([1], pos=1027, seq=1), CacheFull, "256 blocks of 4.*raise n_ctx"),
        (lambda ctx: ctx.load_state(ctx.save_state(0, True)), StateError, "partial=True"),
    ],
)
def test_a_refusal_changes_nothing(model, call, error, message):
    ctx = Context(model, 512, n_seq_max=2)
    ctx.decode(TOKENS[:9])
    before = snapshot(ctx)
    with pytest.raises(error, match=message):
        call(ctx)
    assert snapshot(ctx) == before


def test_a_failed_decode_takes_back_the_blocks_that_it_ended(model):
    def fail_in_the_last_layer(name, layer, _):
        if (name, layer) == ("l_out", 2):
            raise KeyboardInterrupt

    ctx = Context(model)
    ctx.decode(TOKENS[:126])
    before = ctx.save_state()
    with pytest.raises(KeyboardInterrupt):
        ctx.evaluate(Batch().add([7] * 140), fail_in_the_last_layer)
    assert ctx.save_state() == before
    assert_same_bits(ctx.decode(TOKENS[126:]), Context(model).decode(TOKENS))


def test_blocks_that_do_not_fit_are_not_loaded(model):
    source, ctx = Context(model, n_ctx=2048), Context(model, 512)
    source.decode([1], pos=1500)
    with pytest.raises(StateError, match="375 layer 1 csa rows, with room for 256"):
        ctx.load_state(source.save_state(0))
    assert not ctx.memory.cells()


def test_each_sequence_has_all_of_a_unified_context(model):
    """The counts are those in upstream's log: cells, rows, and each state's depth and width."""
    ctx = Context(model, n_ctx=4096, n_seq_max=3, kv_unified=True, swa_full=False)
    halves = 3 * 768 * 32 + 1024 * 32 + 256 * 32 + 1024 * 64
    floats = 2 * (8 * 64 + 128 * 32 + 8 * 128)
    assert ctx.memory.nbytes() == {"base": 0, "compressed": 3 * (2 * halves + 4 * floats)}
    assert ctx.n_ctx == ctx.n_ctx_seq == 4096


def test_cells_list_the_blocks_that_have_ended(model):
    ctx = Context(model, n_seq_max=2)
    ctx.decode(TOKENS[:135], seq=1)
    held = {name: [] for name in ("base", "compressed", "csa", "hca", "lid")}
    for cell in ctx.memory.cells():
        assert (cell.stream, cell.seqs) == (1, (1,))
        held[cell.cache].append(cell.pos)
    assert held["base"] == held["compressed"] == list(range(135))
    assert held["csa"] == held["lid"] == list(range(0, 132, 4)) and held["hca"] == [0]
