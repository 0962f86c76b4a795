"""A loaded model: weights that any number of contexts can share."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from refengine.errors import Error, ModelError
from refengine.vocab.tokenizer import Tokenizer
from refengine.weights.adapters import Adapters, open_adapters
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hub import Source, find_gguf

from .architectures import architecture_of
from .decoder import Decoder
from .hyperparameters import Hyperparameters
from .overrides import RopeOverrides, Value, override_metadata


class Model:
    """Make one with `Model.load`."""

    def __init__(
        self,
        file: GgufFile,
        lora: Adapters | None = None,
        rope: RopeOverrides | None = None,
        kv_overrides: Mapping[str, Value] | None = None,
    ) -> None:
        rope = rope or RopeOverrides()
        if kv_overrides is not None:
            override_metadata(file, kv_overrides)
        self.file, self._overrides = file, (rope, sorted((kv_overrides or {}).items()))
        self.path: Path = file.path
        self.metadata: Mapping[str, Any] = MappingProxyType(file.metadata)
        self.has_vocabulary = "tokenizer.ggml.tokens" in file.metadata
        file.join_shards()
        with file.blamed():
            self.architecture: str = file.get("general.architecture", str)
            if file.metadata.get("general.type") == "adapter":
                raise ModelError("this is an adapter: load its model, and give it as lora (--lora)")
        file.adapters = open_adapters(lora, self.architecture)
        with file.blamed():
            network = architecture_of(file)
            self.n_ctx_train: int = file.count(f"{self.architecture}.context_length")
            self.n_vocab: int = count_tokens(file, self.architecture)
            self.loaded = network(Hyperparameters(file, rope), self.n_vocab)
            self.is_encoder: bool = not isinstance(self.loaded, Decoder)
            # Ignoring a tensor would give fluent, wrong answers.
            for name in file.unused_tensors():
                raise ModelError(f"the tensor {name} belongs to a feature that is not implemented")
        skipped = tuple(f".{name}.weight.lora_a" for name in network.without_lora)
        for adapter, _ in file.adapters:
            with adapter.blamed():
                for name in adapter.unused_tensors():
                    raise ModelError(f"the tensor {name} fits no matrix that LoRA can change here")
                for name in (n for n in adapter.tensor_names() if f".{n}".endswith(skipped)):
                    raise ModelError(f"llama.cpp would ignore the tensor {name} in {network.name}")

    @classmethod
    def load(
        cls,
        source: Source,
        quantize: str | None = None,
        *,
        lora: Adapters | None = None,
        kv_overrides: Mapping[str, Value] | None = None,
        rope_scaling_type: str | None = None,
        rope_freq_base: float | None = None,
        rope_freq_scale: float | None = None,
        yarn_ext_factor: float | None = None,
        yarn_attn_factor: float | None = None,
        yarn_beta_fast: float | None = None,
        yarn_beta_slow: float | None = None,
        yarn_orig_ctx: int | None = None,
    ) -> "Model":
        """Load a GGUF file, a Hugging Face folder or a Hugging Face id.

        The last two are converted to the type `quantize` (f16 if None), and the result is kept.

        lora: a LoRA adapter's GGUF file, or a list of such files and (file, scale) pairs.
        kv_overrides: metadata to use in place of the file's.
        rope_scaling_type: "none", "linear" or "yarn". This and the rest have llama.h's meanings.
            None leaves the file's setting, and so does llama.h's default of 0 or -1.
        """
        rope = RopeOverrides(
            rope_scaling_type,
            rope_freq_base=rope_freq_base,
            rope_freq_scale=rope_freq_scale,
            yarn_ext_factor=yarn_ext_factor,
            yarn_attn_factor=yarn_attn_factor,
            yarn_beta_fast=yarn_beta_fast,
            yarn_beta_slow=yarn_beta_slow,
            yarn_orig_ctx=yarn_orig_ctx,
        )
        model = cls(GgufFile(find_gguf(source, quantize)), lora, rope, kv_overrides)
        model._refuse_dropped_biases()  # the oracle's seeded models may have them, as upstream's do
        return model

    def _refuse_dropped_biases(self) -> None:
        file = self.file
        endings = tuple(f".{matrix}.bias" for matrix in self.loaded.without_bias)
        with file.blamed():
            for name in (name for name in file.tensor_names() if name.endswith(endings)):
                if file.floats(name, *file.shape(name)).any():
                    raise ModelError(f"the bias {name} is not implemented")

    @cached_property
    def n_embd(self) -> int:
        return self.file.count(f"{self.architecture}.embedding_length")

    @cached_property
    def identity(self) -> bytes:
        """A SHA-256 of the files, the adapters and the overrides."""
        adapters = [(adapter.digests(), scale) for adapter, scale in self.file.adapters]
        facts = self.file.digests(), adapters, self._overrides
        return hashlib.sha256(repr(facts).encode()).digest()

    @cached_property
    def network(self) -> Decoder:
        """For all that needs a cache or logits."""
        if not isinstance(self.loaded, Decoder):
            raise ModelError(
                f"{self.path}: {self.architecture} is an encoder, which has no cache and writes no "
                "text. It gives embeddings: use Embedder, or `refengine embed`"
            )
        return self.loaded

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Raises ModelError if the file has no vocabulary."""
        return Tokenizer(self.file)

    def piece(self, token: int) -> bytes:
        """A token's bytes or, without a vocabulary that we can read, its id."""
        try:
            return self.tokenizer.piece(token, special=True)
        except Error:
            return f"id{token}".encode()

    def __repr__(self) -> str:
        return f"<Model {self.architecture} from {str(self.path)!r}>"


def count_tokens(file: GgufFile, architecture: str) -> int:
    tokens: list[str] = file.get("tokenizer.ggml.tokens", list, [])
    return len(tokens) or file.count(f"{architecture}.vocab_size")


def token_cost(model: Model, n_attended: float) -> float:
    """Roughly, with 1 for the weights. Attending to 1.5 * n_embd tokens costs as much again."""
    return 1 + n_attended / (1.5 * model.n_embd)
