"""The metadata of each tiny model. Stored scenarios rely on these, so they never change.

Keys lack their "<architecture>." prefix. Windows and top-k are small and RoPE's bases all
differ, or a scenario could not see a mistake in them.
"""

from dataclasses import dataclass, field, replace
from typing import Any

_COMMON = {
    "vocab_size": 48,
    "context_length": 4096,
    "block_count": 2,
    "embedding_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_LLAMA = _COMMON | {
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
}
_WIDE = _LLAMA | {"attention.key_length": 64, "attention.value_length": 64}
_SLIDING = {"attention.sliding_window": 16, "rope.freq_base": 50000.0, "rope.freq_base_swa": 700.0}
_EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 32}
_LATENT = {
    **_LLAMA,
    **_EXPERTS,
    "attention.head_count_kv": 1,
    "attention.key_length": 128,
    "attention.value_length": 96,
    "attention.key_length_mla": 64,
    "attention.value_length_mla": 32,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 96,
    "rope.dimension_count": 32,
    "leading_dense_block_count": 1,
    "expert_shared_count": 2,
}
_SPARSE = _LATENT | {
    "attention.indexer.head_count": 32,  # with few heads, many scores tie at zero
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 8,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
}
_MAMBA = _COMMON | {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16}

METADATA: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "qwen3": _WIDE,
    "gemma3": _WIDE | _SLIDING | {"attention.sliding_window_pattern": 2},
    "gemma4": {
        **_WIDE,
        **_SLIDING,
        "block_count": 4,
        "attention.head_count": 2,
        "attention.head_count_kv": [2, 1, 2, 1],
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.key_length_swa": 64,
        "attention.value_length_swa": 64,
        "rope.dimension_count_swa": 64,
        "attention.sliding_window_pattern": [True, False, True, False],
        "attention.shared_kv_layers": 2,
        "embedding_length_per_layer_input": 32,
        "final_logit_softcapping": 5.0,
    },
    "llama4": _WIDE | _EXPERTS | {"block_count": 4, "interleave_moe_layer_step": 2},
    "deepseek2": _LATENT | {"expert_weights_scale": 1.0},
    "deepseek32": _SPARSE | {"expert_group_count": 4, "expert_group_used_count": 2},
    "dots3note": {
        **_SPARSE,
        **_SLIDING,
        "attention.head_count": [4, 2],
        "attention.key_length_swa": 64,
        "attention.value_length_swa": 32,
        "attention.kv_lora_rank_swa": 32,
        "attention.key_length_mla_swa": 96,
        "attention.value_length_mla_swa": 64,
        "attention.sliding_window_pattern": [False, True],
        "attention.indexer.types": [True, False],
    },
    "mamba": _MAMBA | {"ssm.time_step_rank": 8},
    "mamba2": _MAMBA | {"ssm.time_step_rank": 4, "ssm.group_count": 2},
    "lfm2": {
        **_LLAMA,
        "block_count": 3,
        "embedding_length": 128,
        "attention.head_count": 2,
        "attention.head_count_kv": [0, 1, 0],
        "shortconv.l_cache": 3,
    },
}

# Tensors that we take as optional, and that upstream needs or real files have.
TENSORS = {
    "gemma4": ["rope_freqs.weight", "attn_v.weight", "layer_output_scale.weight"],
    "deepseek2": ["output.weight"],
    "deepseek32": ["exp_probs_b.bias"],
    "dots3note": ["exp_probs_b.bias"],
    "mamba": ["ssm_dt.bias"],
}


@dataclass(frozen=True)
class Variant:
    """A tiny model as generated scenarios use it."""

    architecture: str
    metadata: dict[str, Any] = field(default_factory=dict)
    start: int = 0  # where its positions get interesting

    def with_metadata(self, more: dict[str, Any]) -> "Variant":
        return replace(self, metadata=self.metadata | more)

    def for_a_rounded_cache(self) -> "Variant":
        """With heads of whole blocks, and no choice of experts or cells for the noise to tip."""
        steadier = {
            "llama": {"attention.key_length": 64, "attention.value_length": 64},
            "llama4": {"expert_used_count": 8},
            "deepseek2": {"leading_dense_block_count": 2},
            "deepseek32": {"leading_dense_block_count": 2, "attention.indexer.top_k": 2048},
            "dots3note": {"leading_dense_block_count": 2, "attention.indexer.top_k": 2048},
        }
        return self.with_metadata(steadier.get(self.architecture, {}))

    def recipe(self) -> dict[str, Any]:
        return {"architecture": self.architecture, "metadata": self.metadata}


VARIANTS = {name: Variant(name) for name in METADATA} | {
    "llama4": Variant("llama4", start=8180),  # its first chunk ends at 8192
    "lfm2+window": Variant("lfm2", {"attention.sliding_window": 16}),
}
