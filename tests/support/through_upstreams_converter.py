"""Make random checkpoints with transformers, and convert each with upstream's own converter.

through_upstreams_converter.py LLAMA_CPP_SOURCE FOLDER [NAME...] leaves NAME.gguf and NAME.npy,
transformers' logits for TOKENS. It is a program of its own, since the converter needs upstream's
copy of the gguf package.
"""

import json
import multiprocessing
import runpy
import sys
import traceback
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest import mock

TOKENS = [(7 * i * i + 3 * i) % 120 + 3 for i in range(40)]

_COMMON = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HEAD = {"head_dim": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_ROUTED |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 4.0}
_GRANITE |= {"attention_multiplier": 0.07}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_n_groups": 1}
_LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4, "num_hidden_layers": 4}
_SHARED = {"shared_expert_intermediate_size": 32}
_LATENT = _ROUTED | {
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "v_head_dim": 32,
}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "num_nextn_predict_layers": 0}
_VISION = {"hidden_size": 16, "intermediate_size": 16}
_WITH_VISION = {  # transformers has these only together with an image encoder
    "qwen3_vl": _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 128},
    "minimax_m3_vl": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1},
}
_LFM2 = {"layer_types": ["conv", "full_attention"]}

# Our name for the case -> transformers' model type, and its config on top of the common one.
CASES = {
    "llama": ("llama", {}),
    "llama-experts": ("mixtral", _LOCAL | _HEAD),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", _HEAD),
    "qwen3moe": ("qwen3_moe", _HEAD | _EXPERTS | {"norm_topk_prob": True}),
    "qwen3next": ("qwen3_next", _HEAD | _EXPERTS | _LINEAR | _SHARED),
    "qwen35": ("qwen3_5_text", {"head_dim": 256} | _LINEAR),
    "qwen35moe": ("qwen3_5_moe_text", {"head_dim": 256} | _EXPERTS | _LINEAR | _SHARED),
    "qwen4exp": (
        "qwen4_exp_text",
        {"head_dim": 256, "hc_lowrank": 8, "ple_layer_ids": [2], "ple_embed_dim": 128}
        | {"heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 2}
        | {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25}}
        | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 128}
        | {"indexer_budget": 12, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
        | _EXPERTS
        | _LINEAR
        | _SHARED,
    ),
    "gpt2": ("gpt2", {"n_ctx": 256, "num_key_value_heads": 2}),
    "phi3": ("phi3", {"original_max_position_embeddings": 256}),
    "gemma2": ("gemma2", _HEAD | {"query_pre_attn_scalar": 64, "sliding_window": 16}),
    "gemma3": (
        "gemma3_text",
        _HEAD | {"query_pre_attn_scalar": 64, "sliding_window": 16, "num_hidden_layers": 6},
    ),
    "mistral3": ("ministral3", _HEAD | {"max_position_embeddings": 262144}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _LOCAL),
    "granitehybrid": (
        "granitemoehybrid",
        _GRANITE | _LOCAL | _MAMBA | {"layer_types": ["mamba", "attention"]},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "olmo2": ("olmo2", {}),
    "glm4": ("glm4", _HEAD),
    "glm4moe": ("glm4_moe", _HEAD | _ROUTED | {"num_nextn_predict_layers": 0}),
    "gpt-oss": ("gpt_oss", _HEAD | _LOCAL | {"sliding_window": 16}),
    "lfm2": ("lfm2", _LFM2 | {"block_auto_adjust_ff_dim": False}),
    "lfm2moe": ("lfm2_moe", _LFM2 | _EXPERTS | {"num_dense_layers": 1}),
    "falcon-h1": ("falcon_h1", _HEAD | _MAMBA | {"mamba_d_ssm": 256}),
    "nemotron_h_moe": (
        "nemotron_h",
        _HEAD
        | _ROUTED
        | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "n_groups": 1}
        | {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 16}
        | {"moe_shared_expert_intermediate_size": 64},
    ),
    "mamba": ("mamba", {"intermediate_size": 256}),
    "deepseek2": ("deepseek_v3", _LATENT),
    "deepseek32": (
        "deepseek_v32",
        _LATENT | {"index_topk": 8, "index_head_dim": 64, "index_n_heads": 32},
    ),
    "mamba2": (
        "mamba2",
        {"num_heads": 4, "head_dim": 64, "state_size": 16, "n_groups": 1, "intermediate_size": 256},
    ),
    "gemma4": (
        "gemma4_text",
        _HEAD
        | {
            "global_head_dim": 128,
            "num_hidden_layers": 6,
            "sliding_window": 16,
            "final_logit_softcapping": 30.0,
        }
        | {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 32},
    ),
    "llama4": (
        "llama4_text",
        _HEAD | {"num_hidden_layers": 4, "intermediate_size_mlp": 96, "num_local_experts": 4},
    ),
    "qwen3vl": (
        "qwen3_vl",
        {"head_dim": 128, "rope_parameters": {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}},
    ),
    "minimax-m3": (
        "minimax_m3_vl",
        _HEAD
        | _LOCAL
        | {"dense_intermediate_size": 96, "shared_intermediate_size": 96, "rotary_dim": 32}
        | {"rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 0.5}}
        | {"index_n_heads": 1, "index_head_dim": 64, "index_block_size": 4, "index_topk_blocks": 3}
        | {
            "mlp_layer_types": ["dense", "sparse"],
            "layer_types": ["full_attention", "minimax_m3_sparse"],
        },
    ),
}

# The converter reads config.json as the published models have it, and transformers writes some keys
# differently.
AS_PUBLISHED = {
    "granitehybrid": {"layer_types": ["mamba", "attention"]},
    "qwen4exp": {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "deepseek2": {"scoring_func": "sigmoid"},
    "deepseek32": {"scoring_func": "sigmoid"},
    "llama4": {"architectures": ["Llama4ForConditionalGeneration"]},
    "minimax-m3": {
        "scoring_func": "sigmoid",
        "n_shared_experts": 1,
        "moe_layer_freq": [0, 1],
        "sparse_attention_config": {"sparse_num_index_heads": 1, "sparse_index_dim": 64}
        | {"sparse_topk_blocks": 3, "sparse_block_size": 4, "sparse_local_block": 1}
        | {"sparse_attention_freq": [0, 1]},
    },
}
WITHOUT_PREDICTION_LAYERS = "qwen3next", "qwen35", "qwen35moe", "qwen4exp"


def make_checkpoint(name, folder):
    import numpy as np
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    model_type, options = CASES[name]
    options, maker = _COMMON | options, AutoModelForCausalLM
    if model_type in _WITH_VISION:
        options, maker = (
            {"text_config": options, "vision_config": _WITH_VISION[model_type]},
            AutoModelForImageTextToText,
        )
    config = AutoConfig.for_model(model_type, **options)
    model = maker.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():  # so that every tensor and the context matter
            if weight.ndim < 2 or "A_log" in key:
                weight += torch.randn_like(weight) / 5
            else:
                weight.normal_(0, max(weight.shape[-2:]) ** -0.5)
        np.save(folder / f"{name}.npy", model(torch.tensor([TOKENS])).logits[0].numpy())
    model.save_pretrained(folder / name)

    saved = json.loads((folder / name / "config.json").read_text())
    saved.get("text_config", saved).update(AS_PUBLISHED.get(name, {}))
    (folder / name / "config.json").write_text(json.dumps(saved))
    vocabulary = {"model": {"vocab": list(range(_COMMON["vocab_size"]))}, "added_tokens": []}
    (folder / name / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's counts them


def convert(source, name, folder):
    from conversion import load_all_models
    from conversion.base import ModelBase

    load_all_models()
    for each in [c for kind in ModelBase._model_classes.values() for c in kind.values()]:
        each.set_vocab = _no_vocabulary  # a random checkpoint has no tokenizer
    sys.argv = ["", str(folder / name), "--outtype=f32", f"--outfile={folder / name}.gguf"]
    sys.argv += ["--no-mtp"] * (name in WITHOUT_PREDICTION_LAYERS)
    # It reads config.json through transformers, which renames qwen4exp's layer types again.
    as_saved = json.loads((folder / name / "config.json").read_text())
    as_is = mock.patch.object(ModelBase, "load_hparams", return_value=as_saved)
    with as_is if name == "qwen4exp" else nullcontext():
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def _no_vocabulary(model):
    model.gguf_writer.add_tokenizer_model("no_vocab")
    model.gguf_writer.add_vocab_size(_COMMON["vocab_size"])


def run(source, name, folder):
    try:
        make_checkpoint(name, folder)
        convert(source, name, folder)
    except (Exception, SystemExit):
        (folder / f"{name}.txt").write_text(traceback.format_exc())


if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:3])
    sys.path[:0] = str(source), str(source / "gguf-py")
    import_module("conversion.base")  # with torch, which is slow, so once for all
    for name in sys.argv[3:] or CASES:
        # A process for each, since the converter keeps one model's names for the next.
        child = multiprocessing.get_context("fork").Process(target=run, args=(source, name, folder))
        child.start()
        child.join()
