"""The sizes of the benchmark's seeded models: real models' layers, but fewer of them."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    architecture: str
    metadata: dict[str, Any]
    type: str = "q4_k_m"  # the one that people use


def _sizes(n_layer: int, n_embd: int, n_vocab: int = 32000) -> dict[str, Any]:
    sizes = {"block_count": n_layer, "embedding_length": n_embd, "vocab_size": n_vocab}
    return sizes | {"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-5}


def _transformer(n_head: int, n_head_kv: Any, head_dim: int, n_ff: int) -> dict[str, Any]:
    heads = {"head_count": n_head, "head_count_kv": n_head_kv}
    heads |= {"key_length": head_dim, "value_length": head_dim}
    return {f"attention.{key}": n for key, n in heads.items()} | {"feed_forward_length": n_ff}


def _experts(n_used: int, n: int, n_ff: int) -> dict[str, Any]:
    return {"expert_used_count": n_used, "expert_count": n, "expert_feed_forward_length": n_ff}


def _ssm(n_heads: int, n_groups: int) -> dict[str, Any]:
    sizes = {"time_step_rank": n_heads, "group_count": n_groups}
    sizes |= {"conv_kernel": 4, "state_size": 128, "inner_size": 2048}
    return {f"ssm.{key}": n for key, n in sizes.items()}


_LLAMA = _transformer(32, 8, 64, 8192) | {"rope.freq_base": 500000.0}
_LATENT = {
    "attention.key_length": 576,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.q_lora_rank": 768,
    "attention.kv_lora_rank": 512,
    "rope.dimension_count": 64,
    "leading_dense_block_count": 1,
    "expert_shared_count": 2,
    "expert_weights_scale": 1.0,
}
_WINDOW = "attention.sliding_window"

SHAPES = {
    # Llama 3.2 1B, whole. Its rows are whole K-quant blocks, and its weights fit no CPU's cache.
    "1B": Shape("llama", _sizes(16, 2048, 128256) | _LLAMA),
    "250M": Shape("llama", _sizes(4, 2048, 4096) | _LLAMA),  # quick enough to time in every type
    "qwen3": Shape("qwen3", _sizes(10, 1024) | _transformer(16, 8, 128, 3072)),
    "gemma3": Shape("gemma3", _sizes(6, 1152) | _transformer(4, 1, 256, 6912) | {_WINDOW: 512}),
    "lfm2": Shape(
        "lfm2",
        _sizes(9, 1024) | _transformer(16, [0, 0, 8] * 3, 64, 4608) | {"shortconv.l_cache": 3},
    ),
    "mamba2": Shape("mamba2", _sizes(16, 1024) | _ssm(32, 1)),
    "qwen35": Shape(
        "qwen35",
        _sizes(8, 1024)
        | _transformer(8, 2, 256, 3584)
        | _ssm(16, 16)
        | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]},
    ),
    "deepseek2": Shape(
        "deepseek2",
        _sizes(3, 2048) | _transformer(16, 1, 512, 8192) | _LATENT | _experts(6, 32, 1280),
    ),
    "qwen3moe": Shape(
        "qwen3moe", _sizes(2, 2048) | _transformer(32, 4, 128, 6144) | _experts(8, 64, 768)
    ),
    "gpt-oss": Shape(
        "gpt-oss",
        _sizes(2, 2880) | _transformer(64, 8, 64, 2880) | _experts(4, 32, 2880) | {_WINDOW: 128},
        type="mxfp4_moe",
    ),
}
