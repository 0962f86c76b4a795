"""LoRA adapters and overrides. tests/upstream has the comparison with llama.cpp."""

import json

import numpy as np
import pytest
from support.adapters import factors, write_adapter, write_tensors

from refengine import Context, InvalidArgument, Model, ModelError
from refengine.oracle.compare.verdicts import nmse

TOKENS = [3, 9, 27, 5, 15, 7, 21, 1, 2]
ADAPTED = ["blk.0.attn_q.weight", "blk.1.attn_v.weight", "blk.1.ffn_down.weight"]


def logits(model, n_ubatch=512):
    return Context(model, n_ubatch=n_ubatch, type_k="f32", type_v="f32").decode(
        TOKENS, logits="all"
    )


def test_an_adapter_is_its_product_added_to_the_weights(model, tmp_path):
    file, tensors = model.file, factors(model, ADAPTED)
    merged = {name: file.floats(name, *file.shape(name)) for name in file.tensor_names()}
    for name in ADAPTED:  # the scale, times alpha over the rank
        product = tensors[f"{name}.lora_b"] @ tensors[f"{name}.lora_a"]
        merged[name] = merged[name] + 0.5 * 6 / 4 * product
    expected = logits(Model.load(write_tensors(tmp_path / "merged", file.metadata, merged)))
    adapted = Model.load(model.path, lora=[(write_adapter(tmp_path / "a", model, tensors), 0.5)])
    assert nmse(logits(adapted), expected) < 1e-10 < 1e-3 < nmse(logits(model), expected)
    assert np.array_equal(logits(adapted), logits(adapted, n_ubatch=1))


@pytest.mark.parametrize(
    ("change", "metadata", "cause"),
    [
        (dict, {"general.architecture": "gpt2"}, "an adapter for 'gpt2'"),
        (dict, {"general.type": "model"}, "not a LoRA adapter"),
        (lambda t: {name: x[:-1] for name, x in t.items()}, {}, "lora_"),
        (lambda t: dict(list(t.items())[1:]), {}, "lora_a"),
        (lambda t: {f"x{name}": x for name, x in t.items()}, {}, "fits no matrix"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model, tmp_path, change, metadata, cause):
    path = write_adapter(tmp_path / "a", model, change(factors(model, ADAPTED)), metadata=metadata)
    with pytest.raises(ModelError, match=cause):
        Model.load(model.path, lora=path)


def test_an_override_is_as_if_the_file_had_said_so(tiny, model):
    expected = logits(tiny(metadata={"rope.freq_base": 500.0}))
    assert not np.array_equal(logits(model), expected)
    for how in {"rope_freq_base": 500}, {"kv_overrides": {"llama.rope.freq_base": 500.0}}:
        assert np.array_equal(logits(Model.load(model.path, **how)), expected)
    with pytest.raises(InvalidArgument, match="rope_freq_scale must be"):
        Model.load(model.path, rope_freq_scale=float("nan"))


def test_the_flags_reach_the_model(cli, talking_model, tmp_path):
    model = Model.load(talking_model)
    path = write_adapter(tmp_path / "a:b.gguf", model, factors(model, ADAPTED))

    def scores(*flags):
        fixed = "-p", "one two", "-n", 2, "--temp", 0, "--ignore-eos", "--json", "--n-probs", 1
        return json.loads(cli("run", talking_model, *fixed, *flags)[1])["logprobs"]

    assert scores("--lora", path) == scores("--lora-scaled", f"{path}:1") != scores()
    assert scores("--rope-scale", 4) == scores("--rope-freq-scale", 0.25) != scores()
