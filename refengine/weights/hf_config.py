"""What the config.json of every family has in common, as GGUF metadata and a list of tensors."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    BaseModel,
    Field,
    PositiveFloat,
    ValidationError,
    field_validator,
    model_validator,
)

from refengine.errors import ModelError
from refengine.kernels.jit import Floats
from refengine.system.files import first_problem

Parsed = TypeVar("Parsed", bound=BaseModel)
Size = Annotated[int, Field(gt=0, lt=2**31)]


def read_json(path: Path, shape: type[Parsed]) -> Parsed:
    try:
        return shape.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except ValidationError as error:
        raise ModelError(f"{path}: {first_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path}: not JSON: {error}") from None


def read_optional(path: Path, shape: type[Parsed]) -> Parsed:
    return read_json(path, shape) if path.exists() else shape()


class RopeScaling(BaseModel, extra="forbid"):  # an option we ignored would change the model
    rope_type: Literal["default", "linear", "yarn"] | None = None
    type: Literal["default", "linear", "yarn"] | None = None  # its older name
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: Size | None = None
    beta_fast: Literal[32] = 32
    beta_slow: Literal[1] = 1
    partial_rotary_factor: Literal[1] | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class Mapped(NamedTuple):
    """One tensor of a checkpoint."""

    theirs: str
    ours: str
    shape: tuple[int, ...]  # in GGUF
    change: Callable[[Floats], Floats] | None = None
    transposed: bool = False  # in the checkpoint


# A module's name in transformers, its name in GGUF, and its weight's shape as names of sizes.
Module = tuple[str, str, str]


class Config(BaseModel):
    """Llama's layout, without biases. A family overrides what differs, and transformers' defaults.

    A field that admits one value refuses by name a setting that GGUF cannot express.
    """

    architecture: ClassVar[str]
    is_encoder: ClassVar[bool] = False
    # What a checkpoint may put before the names below, and tensors of it that text does not need.
    prefix: ClassVar[str] = r"model\."
    unneeded: ClassVar[str] = r".*rotary_emb\.inv_freq"
    layers: ClassVar[str] = "layers"
    first: ClassVar[tuple[Module, ...]] = (("embed_tokens", "token_embd", "vocab embd"),)
    each_layer: ClassVar[tuple[Module, ...]] = (
        ("input_layernorm", "attn_norm", "embd"),
        ("self_attn.q_proj", "attn_q", "q embd"),
        ("self_attn.k_proj", "attn_k", "kv embd"),
        ("self_attn.v_proj", "attn_v", "kv embd"),
        ("self_attn.o_proj", "attn_output", "embd q"),
        ("post_attention_layernorm", "ffn_norm", "embd"),
        ("mlp.gate_proj", "ffn_gate", "ff embd"),
        ("mlp.up_proj", "ffn_up", "ff embd"),
        ("mlp.down_proj", "ffn_down", "embd ff"),
    )
    last: ClassVar[tuple[Module, ...]] = (("norm", "output_norm", "embd"),)
    heeds_tokenizer_class: ClassVar[bool] = True  # whether transformers does, for this family

    quantization_config: None = None
    configuration_files: None = None  # other files, to be read in place of this one
    transformers_weights: None = None  # another name for the file of weights
    per_layer_config: Annotated[dict[Any, Any], Field(max_length=0)] | None = None
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def n_head_kv(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def layers_but_every(self, interval: int) -> list[bool]:
        return [(i + 1) % interval != 0 for i in range(self.num_hidden_layers)]

    def keys(self) -> dict[str, Any]:
        """The metadata, without the architecture's name in front."""
        return {
            "vocab_size": self.vocab_size,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "block_count": self.num_hidden_layers,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.n_head_kv,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
        }

    def has_bias(self, module: str) -> bool:
        return False

    def adapted(self, module: str, tensor: Mapped) -> Mapped:
        """Where a family says how GGUF holds a tensor otherwise than transformers does."""
        return tensor

    def computed_tensors(self) -> dict[str, Floats]:
        return {}

    def usual_name(self, stored: str) -> str:
        """A checkpoint's name for a tensor, as the tables above spell it."""
        return re.sub(f"^{self.prefix}", "", stored)

    def sizes(self) -> dict[str, int]:
        q, kv = self.num_attention_heads * self.head_size, self.n_head_kv * self.head_size
        sizes = {"q": q, "kv": kv, "qkv": q + 2 * kv, "head": self.head_size}
        sizes |= {"ff": self.intermediate_size, "2ff": 2 * self.intermediate_size}
        sizes |= {"vocab": self.vocab_size, "embd": self.hidden_size}
        return sizes | {"context": self.max_position_embeddings}

    def tensors(self) -> Iterator[Mapped]:
        """All but the output matrix, which a checkpoint may or may not have."""
        sizes, layers = self.sizes(), range(self.num_hidden_layers)
        stack = [(f"{self.layers}.{i}.", f"blk.{i}.", self.each_layer) for i in layers]
        for their_prefix, our_prefix, modules in ("", "", self.first), *stack, ("", "", self.last):
            for theirs, ours, dimensions in modules:
                shape = tuple(sizes[name] for name in dimensions.split())
                parts = {"weight": shape} | ({"bias": shape[:1]} if self.has_bias(ours) else {})
                for part, shape in parts.items():
                    yield self.adapted(
                        ours,
                        Mapped(
                            f"{their_prefix}{theirs}.{part}", f"{our_prefix}{ours}.{part}", shape
                        ),
                    )


class DecoderConfig(Config):
    """With the keys that transformers reads for any decoder, even if its own class lacks them."""

    # Classes that checkpoints bring with them, and that compute what transformers' own do.
    known_code: ClassVar[tuple[str, ...]] = ()
    reads_window: ClassVar[bool] = False  # whether the family has a rule for sliding_window

    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    is_encoder_decoder: Literal[False] = False
    is_causal: Literal[True] = True
    use_bidirectional_attention: Literal[False] | None = False
    layer_types: list[Literal["full_attention"]] | None = None
    sliding_window: int | None = None
    attention_chunk_size: None = None
    kv_sharing_modes: None = None

    @field_validator("architectures")
    @classmethod
    def _is_a_language_model(cls, names: list[str] | None) -> list[str] | None:
        usual = f"{cls.architecture}(ForCausalLM|ForConditionalGeneration|(Text|LMHead)?Model)"
        for name in names or ():
            if not re.fullmatch(usual, name, re.IGNORECASE):
                raise ValueError(f"{name} is not {cls.architecture}'s language model")
        return names

    @field_validator("auto_map")
    @classmethod
    def _has_no_code(cls, classes: dict[str, Any] | None) -> dict[str, Any] | None:
        for role, code in (classes or {}).items():
            if re.match("Auto(Config|Model)", role) and not str(code).endswith(cls.known_code):
                raise ValueError(
                    f"the model is defined by its own code, {code}. If that computes what "
                    f"transformers' {cls.architecture} does, remove this key"
                )
        return classes

    @model_validator(mode="after")
    def _has_no_stray_window(self) -> Self:
        """transformers' cache would forget what lies beyond it."""
        if not self.reads_window and 0 < (self.sliding_window or 0) < self.max_position_embeddings:
            raise ValueError(f"sliding_window: {self.architecture} in GGUF has none")
        return self


class RotaryConfig(DecoderConfig):
    """With RMS norms, a gated feed-forward and RoPE."""

    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_parameters: RopeScaling | None = None
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: Literal[1] | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_rope(cls, fields: Any) -> Any:
        """In transformers the older rope_scaling, if set, replaces all of rope_parameters."""
        if isinstance(fields, dict) and fields.get("rope_scaling"):
            return fields | {"rope_parameters": fields["rope_scaling"]}
        return fields

    @model_validator(mode="after")
    def _has_pairs(self) -> Self:
        if self.n_rot % 2 or not self.n_rot:
            raise ValueError(f"RoPE cannot pair up a head of {self.n_rot} values")
        return self

    @property
    def rope(self) -> RopeScaling:
        return self.rope_parameters or RopeScaling()

    @property
    def n_rot(self) -> int:
        return self.head_size

    @property
    def freq_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def original_context(self) -> int | None:
        return self.original_max_position_embeddings or self.rope.original_max_position_embeddings

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | {
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.n_rot,
            "rope.freq_base": self.freq_base,
        }
        if self.rope.kind in ("linear", "yarn"):
            keys["rope.scaling.type"] = self.rope.kind
            keys["rope.scaling.factor"] = self.rope.factor
            if self.original_context:
                keys["rope.scaling.original_context_length"] = self.original_context
        return keys
