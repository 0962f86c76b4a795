"""Each key that transformers reads from a decoder's checkpoint is read here, or does nothing."""

import dataclasses
import inspect
import json
import re

import numpy as np
import pytest
from support.checkpoints import SIZES, import_transformers, write_byte_level, write_checkpoint

from refengine import Context, Generator, Model
from refengine.text.sampling import sampler_for
from refengine.weights.convert import convert_folder
from refengine.weights.hf_families import FAMILIES
from refengine.weights.hf_generation import UNIMPLEMENTED, GenerationConfig

pytestmark = pytest.mark.upstream

# Keys of config.json that are no field of a family's class, by the reason.
OF_CONFIG = {
    "read before the fields are": "model_type rope_scaling text_config",
    "for training": "initializer_range attention_dropout attn_pdrop embd_pdrop resid_pdrop "
    "pad_token_id",
    "how the same numbers are computed or returned": "dtype torch_dtype use_cache pretraining_tp "
    "chunk_size_feed_forward reorder_and_upcast_attn return_dict output_hidden_states "
    "output_attentions attn_implementation experts_implementation",
    "where the file came from": "transformers_version name_or_path",
    "for heads that are refused": "id2label label2id num_labels problem_type classifier_dropout "
    "hidden_dropout summary_type summary_use_proj summary_activation summary_proj_to_labels "
    "summary_first_dropout summary_last_dropout",
    "for layers that are refused": "max_window_layers number_of_conv_states",
    "for images": "vision_config mm_tokens_per_image boi_token_index eoi_token_index "
    "image_token_index image_token_id",
}
OF_GENERATION = {
    "the request says how much it wants": "max_length max_new_tokens max_time num_return_sequences",
    "only at max_length": "forced_eos_token_id",
    "only with beams, which are refused": "early_stopping length_penalty num_beam_groups "
    "diversity_penalty low_memory",
    "the tokenizer's, or an encoder-decoder's": "bos_token_id pad_token_id decoder_start_token_id",
    "how the same tokens are computed or returned": "use_cache cache_implementation cache_config "
    "max_cache_len prefill_chunk_size compile_config disable_compile continuous_batching_config "
    "renormalize_logits remove_invalid_values output_attentions output_hidden_states output_scores "
    "output_logits return_dict_in_generate transformers_version",
    "speculative decoding": "use_mtp is_assistant num_assistant_tokens speculation_type "
    "num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens "
    "max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind "
    "assistant_ensemble_weight",
}


@pytest.fixture(scope="module")
def transformers():
    return import_transformers()


def unclassed(theirs, ours, others):
    known = {*ours.model_fields, *" ".join(others.values()).split()}
    for field in ours.model_fields.values():
        known |= {field.alias, *getattr(field.validation_alias, "choices", ())}
    return sorted(key for key in theirs if key not in known and not key.startswith("_"))


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"bert"}))
def test_every_key_of_config_json_is_classed(transformers, model_type):
    from transformers import cache_utils, masking_utils, modeling_rope_utils

    config = transformers.CONFIG_MAPPING[model_type]
    keys = {field.name for field in dataclasses.fields(config)}
    # Older spellings are taken from the arguments that are left over.
    for function in config.__post_init__, config.convert_rope_params_to_dict:
        keys |= set(re.findall(r'kwargs\.(?:pop|get)\("(\w+)"', inspect.getsource(function)))
    source = inspect.getsource(transformers.PreTrainedConfig.__post_init__)
    keys |= set(re.findall(r'kwargs\.(?:pop|get)\("(\w+)"', source))
    # Code can also ask a configuration for a key that its class does not have.
    modelling = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config])
    has_rope = hasattr(config, "rope_parameters") or model_type == "gemma3"
    for module in modelling, masking_utils, cache_utils, *[modeling_rope_utils] * has_rope:
        asked = r'(?:get|has)attr\((?:self\.)?\w*config, "(\w+)"'
        keys |= set(re.findall(asked, inspect.getsource(module)))
    assert {"is_causal", "tie_word_embeddings", "per_layer_config"} <= keys
    if not has_rope:
        keys -= {"rope_theta", "partial_rotary_factor"}
    assert unclassed(keys, FAMILIES[model_type], OF_CONFIG) == []


def test_every_key_of_generation_config_json_is_classed(transformers):
    keys = vars(transformers.GenerationConfig()).keys() - UNIMPLEMENTED.keys()
    assert "do_sample" in keys
    assert unclassed(keys, GenerationConfig, OF_GENERATION) == []


@pytest.fixture(scope="module")
def folder(transformers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_checkpoint(folder, "llama", SIZES, {})
    write_byte_level(folder, "gpt-2")
    return folder


PROMPT = list(range(5, 450, 5))  # longer than llama.cpp's penalties look back


def generated(transformers, folder, settings, n_tokens):
    """What transformers returns, and our model."""
    import torch

    (folder / "generation_config.json").write_text(json.dumps(settings))
    convert_folder(folder, folder / "ours.gguf", "f32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False).generate(
        torch.tensor([PROMPT]),
        max_new_tokens=n_tokens,
        return_dict_in_generate=True,
        output_scores=True,
        output_logits=True,
    )
    return theirs, Model.load(folder / "ours.gguf")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9},
        {"top_k": 64, "top_p": 0.95},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.5},
        {"temperature": 1.5, "top_k": 0, "min_p": 0.3},
        {"temperature": 0.5, "top_p": 0.9, "typical_p": 0.5},
    ],
    ids=str,
)
def test_transformers_probabilities(transformers, folder, settings):
    theirs, model = generated(transformers, folder, settings | {"do_sample": True}, 1)
    sampler = sampler_for(model.metadata, {})
    ids, shares = sampler.distribution(theirs.logits[0][0].numpy(), PROMPT)
    found = np.bincount(ids, shares, model.n_vocab)
    np.testing.assert_allclose(found, theirs.scores[0][0].softmax(0).numpy(), atol=1e-6)


def test_transformers_text_with_penalties_suppression_and_several_endings(transformers, folder):
    def both(**settings):
        settings |= {"do_sample": False, "repetition_penalty": 1.5}
        theirs, model = generated(transformers, folder, settings, 12)
        ctx = Context(model, n_ctx=256, type_k="f32", type_v="f32", n_threads=1)
        completion = Generator(ctx).complete(PROMPT, 12)
        completion.read()
        expected = theirs.sequences[0, len(PROMPT) :].tolist()
        endings = np.atleast_1d(settings["eos_token_id"])  # transformers returns the ending too
        assert completion.tokens == [id for id in expected if id not in endings]
        return expected

    usual = both(eos_token_id=2)
    assert both(eos_token_id=2, suppress_tokens=usual[2:4]) != usual
    assert both(eos_token_id=[2, 3, 4, usual[5]]) == usual[:6]
