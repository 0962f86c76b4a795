"""What a file or a user says and upstream passes over is honoured, or refused."""

import numpy as np
import pytest

from refengine import Context, Error, Model, ModelError, tiny_model
from refengine.oracle.compare import suite
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.formats import goldens
from refengine.oracle.formats.scenario import decoding
from refengine.oracle.search.diff import first_divergence
from refengine.oracle.tiny.model import TinyModel

TOKENS = list(range(1, 13))


def windowed(architecture, size):
    return tiny_model(architecture, {"attention.sliding_window": size})


def logits(model, **options):
    return Context(model, n_threads=1, **options).decode(TOKENS, logits="all")


@pytest.mark.parametrize("architecture", ["phi3", "llama", "mistral3"])
def test_a_window_of_8_first_hides_a_token_from_position_8(architecture):
    plain, model = logits(tiny_model(architecture)), windowed(architecture, 8)
    assert (logits(model) == plain).all(axis=1).tolist() == [True] * 8 + [False] * 4
    assert np.array_equal(logits(model, quirks="window-ignored"), plain)
    for size in 0, 12, 262144:
        assert np.array_equal(logits(windowed(architecture, size)), plain)


@pytest.mark.parametrize("seq", [0, None])
def test_the_cache_keeps_and_saves_the_cells_that_the_window_hides(seq):
    ctx, plain = (
        Context(model, swa_full=False, n_threads=1)
        for model in (windowed("phi3", 4), tiny_model("phi3"))
    )
    expected = ctx.decode(TOKENS, logits="all")[5:6]
    plain.load_state(state := ctx.save_state(seq), seq)
    assert plain.save_state(seq) == state and plain.memory.seq_pos_min(0) == 0
    assert ctx.memory.seq_rm(0, 5, -1)
    assert np.array_equal(ctx.decode(TOKENS[5]), expected)


class Port:
    def __init__(self, quirks):
        engine = OurEngine(quirks=quirks)
        self.ask, self.capabilities, self.n_threads = engine.ask, engine.capabilities, 1


@pytest.mark.parametrize("quirks", [(), ("window-ignored",)])
def test_the_oracle_names_an_ignored_window_unasked(quirks):
    found = first_divergence(decoding(TOKENS), Port(quirks), windowed("phi3", 8))
    assert (found.step, found.defects) == (None, quirks)

    scenario = goldens.load(goldens.BUILT_IN / "defects" / "window-ignored.json")
    scenario.quirks = []
    check = suite.Check("", None, scenario)
    assert suite.run(check, OurEngine()).status == "passed"
    result = suite.run(check, Port(quirks))
    assert (result.status, result.defects) == ("defect" if quirks else "passed", quirks)


def test_a_window_in_some_layers_is_refused():
    with pytest.raises(ModelError, match="window in only some layers"):
        tiny_model("llama", {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2})


@pytest.mark.parametrize(
    ("architecture", "bias"), [("falcon-h1", "attn_output.bias"), ("qwen4exp", "attn_k.bias")]
)
def test_a_bias_that_upstream_drops_is_refused(architecture, bias):
    seeded = TinyModel(architecture=architecture, optional_tensors=[bias]).load()[0]
    with pytest.raises(ModelError, match=f"the bias blk.*{bias}"):
        Model.load(seeded.path)


def test_a_state_is_not_copied_as_that_of_an_earlier_token():
    ctx = Context(tiny_model("mamba"), n_seq_max=2)
    ctx.decode(range(8))
    with pytest.raises(Error, match="cannot end before 7"):
        ctx.memory.seq_cp(0, 1, 0, 4)
    assert ctx.memory.seq_pos_max(1) == -1
    ctx.memory.seq_cp(0, 1, 0, 8)
    assert (ctx.decode(9, seq=1) == ctx.decode(9)).all()


def test_a_gain_beside_yarns_own_is_refused():
    with pytest.raises(ModelError, match="yarn_attn_factor"):
        Model.load(tiny_model("llama").path, rope_scaling_type="yarn", yarn_attn_factor=1.2)
