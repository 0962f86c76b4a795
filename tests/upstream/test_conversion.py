"""Each family's conversion, against transformers, upstream and upstream's converter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.checkpoints import (
    SIZES,
    TEXT,
    import_transformers,
    write_byte_level,
    write_checkpoint,
    write_sentencepiece,
)

from refengine import Context, Model, Tokenizer
from refengine.oracle.compare.verdicts import nmse
from refengine.weights.convert import convert_folder
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hf_families import FAMILIES

pytestmark = pytest.mark.upstream

TOKENS = list(range(5, 450, 9))
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = SIZES | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA |= {"num_hidden_layers": 6}
OLDER_GEMMA = {"rope_parameters": None, "rope_scaling": LINEAR, "layer_types": None}
OLDER_GEMMA |= {"rope_theta": 5e4, "rope_local_base_freq": 300.0, "sliding_window_pattern": 3}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
LONG = {"type": "longrope", "long_factor": [2, 3, 4, 5, 6, 7], "short_factor": [1, 1, 2, 2, 3, 3]}
PHI = SIZES | {"original_max_position_embeddings": 512, "partial_rotary_factor": 0.75}
GPT2 = {"vocab_size": 512, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}

# The model_type, the tokenizer, the configuration, and later edits to config.json.
USUAL = {
    "llama": ("llama", "llama-bpe", SIZES | {"rope_parameters": LLAMA3}, {}),
    "llama 2": ("llama", "tokenizer.model", SIZES, {}),
    "qwen2": ("qwen2", "qwen2", SIZES | {"rope_parameters": YARN}, {}),
    "qwen3": ("qwen3", "qwen2", SIZES | {"head_dim": 32, "tie_word_embeddings": True}, {}),
    "gemma3": ("gemma3_text", "no space", GEMMA | {"final_logit_softcapping": 3.0}, {}),
    "gemma3 with vision": (
        "gemma3",
        "no space",
        {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4},
        {},
    ),
    "phi3": ("phi3", "tokenizer.model", SIZES, {}),
    "phi3 longrope": ("phi3", "tokenizer.model", PHI | {"rope_parameters": LONG}, {}),
    "smollm3": ("smollm3", "llama-bpe", SIZES, {}),
    "gpt2": ("gpt2", "gpt-2", GPT2, {"n_ctx": 512}),
}
# Upstream's converter refuses these, or does not write what transformers computes.
UNUSUAL = {
    "both kinds of rope": ("llama", "gpt-2", SIZES | {"rope_theta": 500}, {"rope_scaling": LINEAR}),
    "tied, with another head": ("llama", "gpt-2", SIZES, {"tie_word_embeddings": True}),
    "tokenizer.json alone": ("llama", "tokenizer.json", SIZES | {"mlp_bias": True}, {}),
    "older gemma3": ("gemma3_text", "no space", GEMMA | {"query_pre_attn_scalar": 9}, OLDER_GEMMA),
    "gpt2 in llama's words": ("gpt2", "gpt-2", GPT2, {"num_attention_heads": 2}),
    "gemma3 with keys beside its text_config": (
        "gemma3",
        "no space",
        {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4},
        {"rope_scaling": LINEAR},
    ),
    "narrow gpt2": ("gpt2", "gpt-2", GPT2 | {"n_inner": 96, "tie_word_embeddings": False}, {}),
}
CASES = USUAL | UNUSUAL


@pytest.fixture(scope="module")
def transformers():
    return import_transformers()


@pytest.fixture(scope="module")
def converted(tmp_path_factory, transformers):
    """Gives a case's folder, which holds our conversion as ours.gguf."""
    root = tmp_path_factory.mktemp("checkpoints")

    def make(case):
        model_type, tokenizer, settings, edits = CASES[case]
        if not (folder := root / str(list(CASES).index(case))).exists():
            write_checkpoint(folder, model_type, settings, edits)
            if tokenizer in ("gpt-2", "qwen2", "llama-bpe"):
                write_byte_level(folder, tokenizer)
            else:
                write_sentencepiece(folder, adds_space=tokenizer != "no space")
            if tokenizer == "tokenizer.json":
                transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
                (folder / "tokenizer.model").unlink()
            convert_folder(folder, folder / "ours.gguf", "f32")
        return folder

    return make


def logits_of(transformers, folder):
    import torch

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", use_kernels=False
    )
    return model(torch.tensor([TOKENS])).logits[0].detach().numpy()


def our_logits(path):
    context = Context(Model.load(path), n_ctx=512, type_k="f32", type_v="f32")
    return context.decode(TOKENS, logits="all")


def test_every_family_has_a_case():
    decoders = set(FAMILIES) - {"bert"}  # which has no logits; test_embeddings.py converts it
    assert {model_type for model_type, *_ in USUAL.values()} == decoders


@pytest.mark.parametrize("case", CASES)
def test_transformers_logits_here(transformers, converted, case):
    folder = converted(case)
    assert nmse(our_logits(folder / "ours.gguf"), logits_of(transformers, folder)) <= 1e-5


@pytest.mark.parametrize("case", CASES)
def test_transformers_logits_in_upstream(transformers, upstream, converted, case):
    folder = converted(case)
    logits = upstream.call("support.in_child:all_logits", folder / "ours.gguf", TOKENS, "f32")
    assert nmse(logits, logits_of(transformers, folder)) <= 1e-5


def test_a_tied_checkpoint_that_kept_only_its_head(transformers, tmp_path):
    write_checkpoint(tmp_path, "llama", SIZES | {"tie_word_embeddings": True}, {})
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    convert_folder(tmp_path, tmp_path / "ours.gguf", "f32")
    assert nmse(our_logits(tmp_path / "ours.gguf"), logits_of(transformers, tmp_path)) <= 1e-5


@pytest.mark.parametrize("case", CASES)
def test_transformers_token_ids(transformers, upstream, converted, case):
    folder = converted(case)
    texts = [TEXT, "In 1863,  we\n\nmet: naïve 日本語 🦙 ", "It's 20245<|user|>"]
    expected = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    ours = Tokenizer.load(folder / "ours.gguf")
    assert [ours.encode(text, parse_special=True) for text in texts] == expected
    assert upstream.call("support.in_child:tokenize", folder / "ours.gguf", texts, True) == expected


# It knows a pre-tokenizer by a hash of a published vocabulary, so it is told the names of ours.
UPSTREAMS_CONVERTER = """
import sys
import convert_hf_to_gguf, conversion.base
arguments = sys.argv[1:]
for folder, pre in zip(arguments[::2], arguments[1::2]):
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: pre
    sys.argv[1:] = folder, "--outtype", "f32", "--outfile", folder + "/theirs.gguf"
    convert_hf_to_gguf.main()
"""
# Keys that describe a file, or name tokens that neither engine puts in or stops at.
DESCRIPTIVE = {"general.type", "general.name", "general.size_label", "general.version"}
DESCRIPTIVE |= {f"tokenizer.ggml.{role}_token_id" for role in ("unknown", "padding")}


@pytest.fixture(scope="module")
def converted_by_both(converted):
    source = Path(os.environ.get("LLAMA_CPP_VOCABS", ".")).resolve().parent
    if not (source / "convert_hf_to_gguf.py").exists():
        pytest.skip("set LLAMA_CPP_VOCABS to llama.cpp's models folder")
    arguments = [each for case in USUAL for each in (converted(case), USUAL[case][1])]
    command = [sys.executable, "-B", "-c", UPSTREAMS_CONVERTER, *arguments]
    done = subprocess.run(command, cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return lambda case: [GgufFile(converted(case) / f"{who}.gguf") for who in ("ours", "theirs")]


@pytest.mark.parametrize("case", USUAL)
def test_what_upstreams_converter_writes(converted_by_both, case):
    ours, theirs = converted_by_both(case)
    assert sorted(ours.tensor_names()) == sorted(theirs.tensor_names())
    for name in theirs.tensor_names():
        mine, expected = (file.floats(name, *theirs.shape(name)) for file in (ours, theirs))
        if name == "rope_freqs.weight":  # it computes these in float32, and we in float64
            np.testing.assert_allclose(mine, expected, rtol=1e-6)
        else:
            np.testing.assert_array_equal(mine, expected, name)

    keys = theirs.metadata.keys() - DESCRIPTIVE
    different = [
        (key, ours.metadata.get(key), theirs.metadata[key])
        for key in sorted(keys)
        if not np.array_equal(ours.metadata.get(key, False), theirs.metadata[key])
    ]
    assert not different, str(different)[:900]
