"""A Hugging Face model's config.json, as GGUF metadata."""

import json
import math
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from refengine.errors import ModelError
from refengine.kernels.jit import Floats
from refengine.system.files import first_problem

Parsed = TypeVar("Parsed", bound=BaseModel)


def read_json(path: Path, shape: type[Parsed]) -> Parsed:
    try:
        return shape.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except ValidationError as error:
        raise ModelError(f"{path}: {first_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path}: not JSON: {error}") from None


class RopeScaling(BaseModel, extra="forbid"):  # an option we ignored would change the model
    rope_type: Literal["default", "linear", "yarn", "llama3"] | None = None
    type: Literal["default", "linear", "yarn", "llama3"] | None = None  # its older name
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: Literal[32] = 32
    beta_slow: Literal[1] = 1

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class LlamaConfig(BaseModel):
    model_type: Literal["llama"]
    hidden_act: Literal["silu"] = "silu"
    quantization_config: None = None
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: int = Field(2048, gt=0, lt=2**31)
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope: RopeScaling | None = Field(
        None, validation_alias=AliasChoices("rope_parameters", "rope_scaling")
    )
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def n_head_kv(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def freq_base(self) -> float:
        return (self.rope and self.rope.rope_theta) or self.rope_theta

    def metadata(self) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "vocab_size": self.vocab_size,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "block_count": self.num_hidden_layers,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.n_head_kv,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.freq_base,
        }
        if self.rope and self.rope.kind in ("linear", "yarn"):
            keys["rope.scaling.type"] = self.rope.kind
            keys["rope.scaling.factor"] = self.rope.factor
            if original := self.rope.original_max_position_embeddings:
                keys["rope.scaling.original_context_length"] = original
        return {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in keys.items()}

    def freq_factors(self) -> Floats | None:
        """Llama 3 slows the pairs that made few rotations in training, and leaves the rest."""
        if not self.rope or self.rope.kind != "llama3":
            return None
        rope = self.rope
        frequencies = self.freq_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        n_turns = (rope.original_max_position_embeddings or 8192) * frequencies / (2 * math.pi)
        kept = np.interp(n_turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(1 / ((1 - kept) / rope.factor + kept), np.float32)
