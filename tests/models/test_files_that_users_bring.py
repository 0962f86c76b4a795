"""Keys and tensors that only some files have are honoured, or refused by name."""

import numpy as np
import pytest
from support.checks import assert_same_bits

from refengine import Context, Generator, InvalidArgument, InvalidBatch, Model, ModelError
from refengine.models.obstacles import obstacle_to_text, obstacles
from refengine.oracle.tiny.model import TinyModel
from refengine.weights.gguf_file import GgufFile


def file_of(architecture="llama", **options):
    return GgufFile(TinyModel(architecture=architecture, **options).load()[0].path)


def test_weights_folded_with_a_hadamard_transform_are_refused():
    file = file_of()
    file.metadata["prism.hadamard.version"] = 1
    with pytest.raises(ModelError, match=r"prism\.hadamard"):
        Model(file)


def test_gemma4_caps_its_logits_at_30_if_the_file_names_no_cap():
    without, capped = file_of("gemma4"), file_of("gemma4")
    del without.metadata["gemma4.final_logit_softcapping"]
    capped.metadata["gemma4.final_logit_softcapping"] = 30.0
    assert_same_bits(*(Context(Model(file)).decode([1, 2]) for file in (without, capped)))


def test_every_obstacle_is_listed_at_once():
    file = file_of(optional_tensors=["attn_q.bias"])
    assert obstacles(file) == []
    file = GgufFile(file.path)
    file.metadata |= {"prism.hadamard.version": 1, "llama.rope.scaling.type": "novel"}
    file.metadata |= {"tokenizer.ggml.model": "morse"}
    for layer in range(2):
        file.entries[f"blk.{layer}.novel.weight"] = file.entries["output_norm.weight"]._replace(
            kind=99
        )
    words = "NUMBER 99", "prism.hadamard", "'novel'", "blk.N.novel.weight"
    assert "morse" in obstacle_to_text(file)
    found = obstacles(file)
    assert len(found) == len(words)
    assert all(word in line for word, line in zip(words, found, strict=True))


def test_gpt2_ends_at_its_last_position():
    model = TinyModel(architecture="gpt2", metadata={"context_length": 32}).load()[0]
    ctx = Context(model)
    ctx.decode([1], pos=31)
    with pytest.raises(InvalidBatch, match="position 32 is out of range"):
        ctx.decode([1])
    completion = Generator(ctx, context_shift=True).complete([1] * 20, 30, seed=0)
    completion.read()
    assert len(completion.tokens) == 30


def test_m_rope_positions_may_skip_and_cannot_move():
    ctx = Context(TinyModel(architecture="qwen3vl").load()[0])
    ctx.decode([1, 2], pos=[0, 9])
    assert not ctx.memory.can_shift()
    with pytest.raises(InvalidArgument, match="M-RoPE"):
        ctx.memory.seq_add(0, 0, -1, 1)
    with pytest.raises(InvalidArgument, match="M-RoPE"):
        ctx.memory.seq_div(0, 0, -1, 2)
    ctx.load_state(ctx.save_state())
    assert [(cell.pos, cell.token) for cell in ctx.memory.cells()] == [(0, 1), (9, 2)]


def test_cache_scales_do_not_show_in_the_keys_that_are_read_back():
    scales = ["attn_k.k_scale", "attn_v.v_scale"]
    plain, scaled = (
        Context(TinyModel(optional_tensors=tensors).load()[0], type_k="f32", type_v="f32")
        for tensors in ([], scales)
    )
    np.testing.assert_allclose(scaled.decode([1, 2]), plain.decode([1, 2]), atol=1e-5)
    np.testing.assert_allclose(scaled.memory.keys(), plain.memory.keys(), atol=1e-5)
    np.testing.assert_allclose(scaled.memory.values(), plain.memory.values(), atol=1e-5)
    assert scaled.save_state() != plain.save_state()


def test_nemotron_files_may_give_the_epsilon_under_layer_norms_key():
    newer, older = file_of("nemotron_h"), file_of("nemotron_h")
    del newer.metadata["nemotron_h.attention.layer_norm_rms_epsilon"]
    assert_same_bits(*(Context(Model(file)).decode([1, 2]) for file in (newer, older)))
