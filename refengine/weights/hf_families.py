"""The families that can be converted, each by what sets it apart. `FAMILIES` finds them."""

import math
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, model_validator

from refengine.errors import ModelError
from refengine.kernels.jit import Floats

from .hf_bert import Bert
from .hf_config import Config, DecoderConfig, Mapped, RopeScaling, RotaryConfig, Size, read_json

_QK_NORMS = ("self_attn.q_norm", "attn_q_norm", "head"), ("self_attn.k_norm", "attn_k_norm", "head")


class _NeighbourPairs(RotaryConfig):
    """transformers pairs value i with i + head_size/2 for RoPE; these architectures, neighbours."""

    def adapted(self, module: str, tensor: Mapped) -> Mapped:
        def interleave(values: Floats) -> Floats:
            halves = values.reshape(-1, 2, self.head_size // 2, *values.shape[1:])
            return halves.swapaxes(1, 2).reshape(values.shape)

        return tensor._replace(change=interleave) if module in ("attn_q", "attn_k") else tensor


class _FullAttention(RotaryConfig):
    """transformers can give these families a sliding window, which upstream cannot."""

    reads_window = True  # only with use_sliding_window

    use_sliding_window: Literal[False] = False


class _LlamaRope(RopeScaling):
    rope_type: Literal["default", "linear", "yarn", "llama3"] | None = None  # type: ignore[assignment]
    type: Literal["default", "linear", "yarn", "llama3"] | None = None  # type: ignore[assignment]
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0


class Llama(_NeighbourPairs):
    architecture = "llama"

    max_position_embeddings: Size = 2048
    rope_parameters: _LlamaRope | None = None
    attention_bias: bool = False
    mlp_bias: bool = False

    def has_bias(self, module: str) -> bool:
        if module in ("attn_q", "attn_k", "attn_v", "attn_output"):
            return self.attention_bias
        return self.mlp_bias and module in ("ffn_gate", "ffn_up", "ffn_down")

    def computed_tensors(self) -> dict[str, Floats]:
        """Llama 3 slows the pairs that made few rotations in training, and leaves the rest."""
        if not (rope := self.rope_parameters) or rope.kind != "llama3":
            return {}
        frequencies = self.freq_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        context = self.original_context or self.max_position_embeddings
        n_rotations = context * frequencies / (2 * math.pi)
        kept = np.interp(n_rotations, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return {"rope_freqs.weight": np.asarray(1 / ((1 - kept) / rope.factor + kept), np.float32)}


class SmolLm3(_NeighbourPairs, _FullAttention):
    architecture = "smollm3"

    num_key_value_heads: Size | None = 4
    rope_theta: PositiveFloat = 2e6
    tie_word_embeddings: bool = True
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    no_rope_layers: list[bool] | None = None  # true for a layer that has RoPE
    no_rope_layer_interval: Size = 4

    @model_validator(mode="after")
    def _has_upstreams_pattern(self) -> Self:
        pattern = self.no_rope_layers or self.layers_but_every(self.no_rope_layer_interval)
        if pattern[: self.num_hidden_layers] != self.layers_but_every(4):
            raise ValueError("no_rope_layers: smollm3 in GGUF has no RoPE in every fourth layer")
        return self

    def keys(self) -> dict[str, Any]:
        return super().keys() | {"attention.rope_pattern": self.layers_but_every(4)}


class Qwen2(_FullAttention):
    architecture = "qwen2"

    num_key_value_heads: Size | None = 32

    def has_bias(self, module: str) -> bool:
        return module in ("attn_q", "attn_k", "attn_v")


class Qwen3(_FullAttention):
    architecture = "qwen3"
    each_layer = (*Config.each_layer, *_QK_NORMS)

    num_key_value_heads: Size | None = 32
    head_dim: Size | None = 128
    attention_bias: Literal[False] = False


class _UnscaledRope(BaseModel, extra="forbid"):
    rope_type: Literal["default"] = "default"
    rope_theta: PositiveFloat | None = None


class _LinearRope(RopeScaling):
    rope_type: Literal["default", "linear"] | None = None
    type: Literal["default", "linear"] | None = None


# Of the keys that stand beside text_config, only these bear on the text model.
_OF_THE_WHOLE = (
    *("architectures", "auto_map", "quantization_config", "transformers_weights"),
    *("configuration_files", "is_encoder_decoder", "is_causal", "use_bidirectional_attention"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id"),
)


class Gemma3(RotaryConfig):
    """The text model, alone or out of a checkpoint that also reads images."""

    architecture = "gemma3"
    reads_window = True
    prefix = r"(model\.)?(language_model\.)?(model\.)?"
    unneeded = r"(vision_tower|multi_modal_projector)\..*"
    each_layer = (
        *(module for module in Config.each_layer if module[1] != "ffn_norm"),
        *_QK_NORMS,
        ("post_attention_layernorm", "post_attention_norm", "embd"),
        ("pre_feedforward_layernorm", "ffn_norm", "embd"),
        ("post_feedforward_layernorm", "post_ffw_norm", "embd"),
    )

    vocab_size: Size = 262208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_act: Any = None  # transformers reads hidden_activation instead
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False
    attn_logit_softcapping: None = None
    final_logit_softcapping: PositiveFloat | None = None
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None  # type: ignore[assignment]
    rope_theta: PositiveFloat = 1e6
    rope_parameters: _LinearRope | None = None
    rope_local_base_freq: PositiveFloat = 10000.0
    sliding_attention: _UnscaledRope = _UnscaledRope()

    @model_validator(mode="before")
    @classmethod
    def _one_rope(cls, fields: Any) -> Any:
        """Each kind of layer has its RoPE, and rope_scaling amends that of the full layers."""
        try:
            if text := fields.get("text_config"):
                whole = {key: fields[key] for key in _OF_THE_WHOLE if key in fields}
                fields = text | {key: whole[key] for key in whole if text.get(key) is None}
            ropes = fields.get("rope_parameters") or {}
            full = (ropes.get("full_attention") or {}) | (fields.get("rope_scaling") or {})
            sliding = ropes.get("sliding_attention") or {}
        except (TypeError, AttributeError):
            raise ValueError("text_config and the settings of RoPE must be objects") from None
        if unknown := sorted(ropes.keys() - {"full_attention", "sliding_attention"}):
            raise ValueError(f"rope_parameters: {unknown[0]} is not a kind of layer")
        return fields | {"rope_parameters": full, "sliding_attention": sliding}

    @model_validator(mode="after")
    def _has_a_type_for_each_layer(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each layer")
        return self

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        slides = [kind == "sliding_attention" for kind in self.layer_types or ()]
        slides = slides or self.layers_but_every(self.sliding_window_pattern)
        keys["rope.freq_base_swa"] = self.sliding_attention.rope_theta or self.rope_local_base_freq
        if self.sliding_window and any(slides):
            keys["attention.sliding_window"] = self.sliding_window
            if slides != self.layers_but_every(6):
                keys["attention.sliding_window_pattern"] = slides
        if self.final_logit_softcapping:
            keys["final_logit_softcapping"] = self.final_logit_softcapping
        return keys

    def adapted(self, module: str, tensor: Mapped) -> Mapped:
        """Gemma's norms multiply by one plus their weight.

        GGUF has no key for the scale of attention, which upstream infers from the sizes. Where
        that is not the model's, the queries' norm makes up the difference.
        """
        is_27b = self.num_hidden_layers == 62
        inferred = self.hidden_size // self.num_attention_heads if is_27b else self.head_size
        scale = math.sqrt(inferred / self.query_pre_attn_scalar) if module == "attn_q_norm" else 1
        if module.endswith("norm"):
            return tensor._replace(change=lambda weight: (weight + 1) * scale)
        return tensor


class _LongRope(RopeScaling):
    # To Phi-3, su and yarn are older names of longrope.
    rope_type: Literal["default", "longrope", "su", "yarn"] | None = None  # type: ignore[assignment]
    type: Literal["default", "longrope", "su", "yarn"] | None = None  # type: ignore[assignment]
    partial_rotary_factor: float | None = Field(None, gt=0, le=1)  # type: ignore[assignment]
    attention_factor: PositiveFloat | None = None
    long_factor: list[PositiveFloat] = []
    short_factor: list[PositiveFloat] = []

    @property
    def kind(self) -> str:
        return "default" if super().kind == "default" else "longrope"


class Phi3(RotaryConfig):
    architecture = "phi3"
    reads_window = True
    heeds_tokenizer_class = False
    known_code = (
        "configuration_phi3.Phi3Config",
        "modeling_phi3.Phi3ForCausalLM",
        "modeling_phi3.Phi3ForSequenceClassification",
        "modeling_phi3.Phi3ForTokenClassification",
    )
    each_layer = (
        ("input_layernorm", "attn_norm", "embd"),
        ("self_attn.qkv_proj", "attn_qkv", "qkv embd"),
        ("self_attn.o_proj", "attn_output", "embd q"),
        ("post_attention_layernorm", "ffn_norm", "embd"),
        ("mlp.gate_up_proj", "ffn_up", "2ff embd"),
        ("mlp.down_proj", "ffn_down", "embd ff"),
    )

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: int = Field(4096, gt=1, lt=2**31)
    rms_norm_eps: PositiveFloat = 1e-5
    rope_parameters: _LongRope | None = None
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)  # type: ignore[assignment]
    sliding_window: Size | None = None

    @property
    def rope(self) -> _LongRope:
        return self.rope_parameters or _LongRope(partial_rotary_factor=None)

    @property
    def n_rot(self) -> int:
        return int(self.head_size * (self.rope.partial_rotary_factor or self.partial_rotary_factor))

    @model_validator(mode="after")
    def _has_a_factor_for_each_pair(self) -> Self:
        if any(2 * len(factors) != self.n_rot for factors in self.computed_tensors().values()):
            raise ValueError(f"long_factor and short_factor must have {self.n_rot // 2} values")
        return self

    def keys(self) -> dict[str, Any]:
        rope, original = self.rope, self.original_max_position_embeddings
        keys = super().keys() | {"rope.scaling.original_context_length": original}
        keys["attention.sliding_window"] = self.sliding_window or 0
        if rope.kind == "longrope":
            is_given = "factor" in rope.model_fields_set
            stretch = max(1, rope.factor if is_given else self.max_position_embeddings / original)
            usual = math.sqrt(1 + math.log(stretch) / math.log(original))
            keys["rope.scaling.attn_factor"] = rope.attention_factor or usual
        return keys

    def computed_tensors(self) -> dict[str, Floats]:
        if self.rope.kind != "longrope":
            return {}
        return {
            "rope_factors_long.weight": np.array(self.rope.long_factor, np.float32),
            "rope_factors_short.weight": np.array(self.rope.short_factor, np.float32),
        }


_ALSO_IN_GPT2 = "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"


class Gpt2(DecoderConfig):
    architecture = "gpt2"
    prefix = r"transformer\."
    unneeded = r"h\.\d+\.attn\.(masked_)?bias"  # the causal mask
    layers = "h"
    first = ("wte", "token_embd", "vocab embd"), ("wpe", "position_embd", "context embd")
    each_layer = (
        ("ln_1", "attn_norm", "embd"),
        ("attn.c_attn", "attn_qkv", "qkv embd"),
        ("attn.c_proj", "attn_output", "embd q"),
        ("ln_2", "ffn_norm", "embd"),
        ("mlp.c_fc", "ffn_up", "ff embd"),
        ("mlp.c_proj", "ffn_down", "embd ff"),
    )
    last = (("ln_f", "output_norm", "embd"),)

    hidden_size: Size = Field(alias="n_embd")
    intermediate_size: Size = Field(alias="n_inner")
    num_hidden_layers: int = Field(alias="n_layer", gt=0, le=1024)
    num_attention_heads: Size = Field(alias="n_head")
    max_position_embeddings: Size = Field(1024, alias="n_positions")
    tie_word_embeddings: bool = True
    layer_norm_epsilon: PositiveFloat = 1e-5
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _in_its_own_words(cls, fields: Any) -> Any:
        """In transformers, the names that other families use replace GPT-2's, if both are given."""
        for name in _ALSO_IN_GPT2:
            if name in fields:
                fields = fields | {cls.model_fields[name].alias: fields[name]}
        if isinstance(fields.get("n_embd"), int) and fields.get("n_inner") is None:
            return fields | {"n_inner": 4 * fields["n_embd"]}
        return fields

    def keys(self) -> dict[str, Any]:
        return super().keys() | {"attention.layer_norm_epsilon": self.layer_norm_epsilon}

    def has_bias(self, module: str) -> bool:
        return not module.endswith("_embd")

    def adapted(self, module: str, tensor: Mapped) -> Mapped:
        """transformers' Conv1D keeps its matrix with a row for each input."""
        return tensor._replace(transposed=not module.endswith("_embd"))


# By config.json's model_type.
FAMILIES: dict[str, type[Config]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "phi3": Phi3,
    "smollm3": SmolLm3,
    "gpt2": Gpt2,
    "bert": Bert,
}


class _Typed(BaseModel):
    model_type: str


def read_config(path: Path) -> Config:
    name = read_json(path, _Typed).model_type
    if name not in FAMILIES:
        raise ModelError(
            f"{path}: the model_type {name!r} cannot be converted (these can: "
            f"{', '.join(FAMILIES)}). A GGUF file of it may still run"
        )
    return read_json(path, FAMILIES[name])
