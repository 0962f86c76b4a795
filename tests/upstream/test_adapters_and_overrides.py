"""LoRA adapters and RoPE's overrides, against the running library."""

import re

import numpy as np
import pytest
from support.adapters import factors, matrices, write_adapter

from refengine import Context, Model, ModelError
from refengine.oracle.compare.bounds import BOUNDS, logit_bound
from refengine.oracle.compare.verdicts import nmse
from refengine.oracle.engines.upstream import UpstreamError
from refengine.oracle.formats.scenario import Options
from refengine.oracle.tiny.variants import VARIANTS

pytestmark = pytest.mark.upstream

TOKENS = [(5 * i * i + 3 * i) % 37 for i in range(41)]
OPTIONS = {"n_ctx": 256, "type_k": "f32", "type_v": "f32", "flash_attn": False, "swa_full": True}
FAR = 3000  # a position at which RoPE's scaling shows

YARN = {"rope_scaling_type": "yarn", "rope_freq_scale": 0.125}
OVERRIDES = {
    "base": {"rope_freq_base": 31000.5},
    "scale": {"rope_freq_scale": 0.3},
    "squeezed": {"rope_scaling_type": "linear", "rope_freq_scale": 2.0},
    "none": {"rope_scaling_type": "none", "rope_freq_scale": 0.5},
    "linear": {"rope_scaling_type": "linear"},
    "yarn alone": {"rope_scaling_type": "yarn"},
    "yarn": YARN,
    "yarn's ramp": YARN | {"yarn_orig_ctx": 700, "yarn_beta_fast": 9.0, "yarn_beta_slow": 3.0},
    "half of yarn": {"rope_freq_scale": 0.25, "yarn_ext_factor": 0.5},
    "yarn turned off": YARN | {"yarn_ext_factor": 0.0, "yarn_attn_factor": 0.9},
    "gain": {"yarn_attn_factor": 1.2},
}


def ours(path, start=0, lora=(), rope=(), shift=0):
    ctx = Context(Model.load(path, lora=list(lora), **dict(rope)), **OPTIONS, quirks="upstream")
    logits = ctx.decode(TOKENS[:-1], pos=start, logits="all")
    if shift:
        ctx.memory.seq_add(0, -1, -1, shift)
    return np.concatenate([logits, ctx.decode(TOKENS[-1:], logits="all")])


@pytest.fixture
def theirs(upstream):
    def logits(path, start=0, lora=(), rope=(), shift=0):
        arguments = path, OPTIONS, TOKENS, start, lora, rope, shift
        return upstream.call("support.in_child:adapted_logits", *arguments)

    return logits


def bound_of(model):
    return logit_bound(model, Options(**OPTIONS))


def tiny_model(name, feature=None, **more):
    model = VARIANTS[name]
    if feature:
        model = model.with_feature(model.recipe.features[feature])
    return model.changed(**more)


def every_model():
    """Each architecture, alone and with each feature that only some of its files have."""
    for name, variant in VARIANTS.items():
        yield name, None
        if name == variant.architecture:
            yield from ((name, feature) for feature in variant.recipe.features)


@pytest.mark.parametrize(
    ("name", "base", "type", "rank"),
    [
        ("llama", "f32", "f32", 1),
        ("llama", "f32", "f32", 7),
        ("llama", "f16", "f16", 8),
        ("llama", "f32", "bf16", 16),
        ("llama", "q4_0", "f16", 8),
        ("llama", "q8_0", "q8_0", 32),
        ("phi3", "f32", "f32", 4),  # several matrices in one tensor
        ("qwen3moe", "f32", "f32", 4),
        ("qwen3moe", "q8_0", "f32", 4),
        ("gpt-oss", "f32", "f32", 4),  # experts with biases
    ],
)
def test_two_adapters_on_every_matrix(theirs, tmp_path, name, base, type, rank):
    recipe = tiny_model(name, type=base, optional_tensors=["output.weight"])
    if base != "f32" and recipe.chooses():  # rounding could tip a choice of experts
        recipe = recipe.model_copy(update={"metadata": {"expert_used_count": 8}})
    model, lora = recipe.load()[0], []
    for seed, (scale, alpha) in enumerate([(0.7, 1.5 * rank), (-0.4, 0.0)]):
        tensors = factors(model, matrices(model), rank, seed)
        path = tmp_path / f"{seed}.gguf"
        lora += [(write_adapter(path, model, tensors, type, {"adapter.lora.alpha": alpha}), scale)]
    bound = max(bound_of(model), BOUNDS.get(type, BOUNDS["quantized"]))
    expected = theirs(model.path, lora=lora)
    assert nmse(ours(model.path, lora=lora), expected) <= bound
    assert nmse(ours(model.path, lora=lora[:1]), expected) > 5 * bound


@pytest.mark.witness
@pytest.mark.parametrize(("name", "feature"), list(every_model()))
def test_each_matrix_of_each_architecture(theirs, tmp_path, name, feature):
    """We refuse only what upstream refuses, ignores or aborts on. The rest agrees."""
    model, kinds, wrong = tiny_model(name, feature).load()[0], {}, []
    for matrix in matrices(model):
        kinds.setdefault(re.sub(r"\d+\.", "", matrix), []).append(matrix)
    plain = theirs(model.path)
    for kind, names in kinds.items():
        lora = [(write_adapter(tmp_path / "lora.gguf", model, factors(model, names)), 1.0)]
        try:
            expected = theirs(model.path, lora=lora)
        except UpstreamError:
            expected = None
        try:
            found = ours(model.path, lora=lora)
        except ModelError:
            if expected is not None and not np.array_equal(expected, plain):
                wrong.append(f"{kind} is refused")
        else:
            if expected is None:
                # Upstream aborts where the embeddings that it adapts are the output matrix too.
                if kind != "token_embd.weight" or "output.weight" in model.file:
                    wrong.append(f"{kind} is taken")
            elif (error := nmse(found, expected)) > bound_of(model):
                wrong.append(f"{kind}: {error}")
    assert not wrong


def disagreements(theirs, recipe):
    model, wrong = recipe.load()[0], {}
    goes_far = recipe.can_move_positions() and model.network.n_positions > FAR
    start, shift = (FAR, -100) if goes_far else (0, 0)
    for name, rope in OVERRIDES.items():
        how = {"start": start, "rope": rope, "shift": shift}
        expected = theirs(model.path, **how)
        try:
            error = nmse(ours(model.path, **how), expected)
        except ModelError:  # which is right only where upstream ignores the factor
            others = {key: value for key, value in rope.items() if key != "yarn_attn_factor"}
            assert others != rope
            error = nmse(theirs(model.path, **how | {"rope": others}), expected)
        if error > bound_of(model):
            wrong[name] = error
    return wrong


@pytest.mark.parametrize(
    ("name", "feature"),
    [("llama", None), ("llama", "rope-yarn"), ("gemma2", None), ("deepseek2", "yarn")],
)
def test_rope_overrides(theirs, name, feature):
    assert disagreements(theirs, tiny_model(name, feature)) == {}


@pytest.mark.witness
@pytest.mark.parametrize(("name", "feature"), list(every_model()))
def test_rope_overrides_on_each_architecture(theirs, name, feature):
    assert disagreements(theirs, tiny_model(name, feature)) == {}
