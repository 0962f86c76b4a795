"""Make random checkpoints with transformers, and convert each with upstream's own converter.

through_upstreams_converter.py LLAMA_CPP_SOURCE FOLDER [NAME...] leaves NAME.gguf and NAME.npy,
transformers' logits for TOKENS. It is a program of its own, since the converter needs upstream's
copy of the gguf package.
"""

import runpy
import sys
import traceback
from pathlib import Path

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
    "nemotron_h": (
        "nemotron_h",
        _HEAD
        | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "n_groups": 1}
        | {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 16},
    ),
    "mamba": ("mamba", {"intermediate_size": 256}),
    "deepseek2": (
        "deepseek_v3",
        _ROUTED
        | {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 64, "v_head_dim": 32}
        | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "num_nextn_predict_layers": 0},
    ),
}


def make_checkpoint(name, folder):
    import numpy as np
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model_type, options = CASES[name]
    config = AutoConfig.for_model(model_type, **_COMMON | options)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():  # so that every tensor and the context matter
            if weight.ndim < 2 or "A_log" in key:
                weight += torch.randn_like(weight) / 5
            else:
                weight.normal_(0, max(weight.shape[-2:]) ** -0.5)
        np.save(folder / f"{name}.npy", model(torch.tensor([TOKENS])).logits[0].numpy())
    model.save_pretrained(folder / name)


def convert(source, name, folder):
    from conversion import load_all_models
    from conversion.base import ModelBase

    load_all_models()
    for each in [c for kind in ModelBase._model_classes.values() for c in kind.values()]:
        each.set_vocab = _no_vocabulary  # a random checkpoint has no tokenizer
    sys.argv = ["", str(folder / name), "--outtype=f32", f"--outfile={folder / name}.gguf"]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def _no_vocabulary(model):
    model.gguf_writer.add_tokenizer_model("no_vocab")
    model.gguf_writer.add_vocab_size(_COMMON["vocab_size"])


if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:3])
    sys.path[:0] = str(source), str(source / "gguf-py")
    for name in sys.argv[3:] or CASES:
        try:
            make_checkpoint(name, folder)
            convert(source, name, folder)
        except (Exception, SystemExit):
            (folder / f"{name}.txt").write_text(traceback.format_exc())
