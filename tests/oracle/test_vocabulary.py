"""A tiny model with a vocabulary is the same model, in a file that more loaders accept."""

import gguf
import numpy as np
import pytest

from refengine import Context
from refengine.errors import ModelError
from refengine.models.architectures import architectures
from refengine.oracle.matrix.table import goldens_of
from refengine.oracle.tiny.model import TinyModel
from refengine.oracle.tiny.vocabulary import SMALLEST


def logits(tiny):
    return Context(tiny.load()[0], n_threads=1, kernels="spec").decode(range(20, 48))


def of_size(n_vocab):
    return TinyModel(metadata={"vocab_size": n_vocab}, vocabulary=True).load()[0]


@pytest.mark.parametrize("architecture", architectures())
def test_a_vocabulary_changes_no_logit(architecture):
    tiny = TinyModel(architecture=architecture)
    assert tiny.with_vocabulary().load()[0].tokenizer.encode("the end")
    assert np.array_equal(logits(tiny.with_vocabulary()), logits(tiny))


@pytest.mark.parametrize("n_vocab", [SMALLEST, 37, 48, 200, 300])
def test_every_size_spells_plain_english(n_vocab):
    model, text = of_size(n_vocab), "the quick brown fox, jumping over the lazy dogs.\n"
    tokens = model.tokenizer.encode(text)
    assert len(set(model.metadata["tokenizer.ggml.tokens"])) == n_vocab
    assert len(tokens) < len(text) and model.tokenizer.decode(tokens) == text


def test_with_room_for_every_byte_it_spells_anything():
    tokenizer = of_size(300).tokenizer
    assert tokenizer.decode(tokenizer.encode("Ünï 字 42\t")) == "Ünï 字 42\t"


def test_too_few_tokens_are_refused():
    with pytest.raises(ModelError, match=f"has {SMALLEST} to .* tokens, not 8"):
        of_size(8)


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {"rope.freq_base": 1e4, "rope.dimension_count": 16, "attention.key_length": 16}),
        ("gemma3", {"rope.freq_base": 5e4, "final_logit_softcapping": None}),
        ("gpt2", {"rope.freq_base": None}),
        ("mamba", {"attention.head_count": 0}),
    ],
)
def test_the_file_states_what_a_converted_one_does(architecture, keys):
    metadata = TinyModel(architecture=architecture, vocabulary=True).load()[0].metadata
    assert {key: metadata.get(f"{architecture}.{key}") for key in keys} == keys


def test_a_key_that_a_recipe_unsets_is_left_out():
    tiny = goldens_of("deepseek2")["deepseek2/unsplit-kv-b"].model
    assert "deepseek2.attention.key_length_mla" not in tiny.with_vocabulary().load()[0].metadata
    assert np.array_equal(logits(tiny.with_vocabulary()), logits(tiny))


def test_a_matrix_of_one_row_is_written_as_a_vector():
    path = TinyModel(architecture="qwen3next", vocabulary=True).load()[0].path
    shapes = {tensor.name: tensor.shape.tolist() for tensor in gguf.GGUFReader(path).tensors}
    assert shapes["blk.0.ffn_gate_inp_shexp.weight"] == [64]


def test_adding_a_vocabulary_does_not_hide_a_changed_model():
    with pytest.raises(ModelError, match="hashes to"):
        TinyModel(seed=1, sha256=TinyModel().load()[1]).with_vocabulary()
