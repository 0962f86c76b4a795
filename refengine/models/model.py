"""A loaded model: weights that any number of contexts can share."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from refengine.errors import Error, ModelError
from refengine.vocab.tokenizer import Tokenizer
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hub import Source, find_gguf

from .architectures import architecture_of
from .decoder import Decoder
from .hyperparameters import Hyperparameters


class Model:
    """Make one with `Model.load`."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.path: Path = file.path
        self.metadata: Mapping[str, Any] = MappingProxyType(file.metadata)
        self._has_vocabulary = "tokenizer.ggml.tokens" in file.metadata
        file.join_shards()
        with file.blamed():
            self.architecture: str = file.get("general.architecture", str)
            network = architecture_of(file)
            self.n_ctx_train: int = file.count(f"{self.architecture}.context_length")
            self.n_vocab: int = count_tokens(file, self.architecture)
            self._loaded = network(Hyperparameters(file), self.n_vocab)
            self.is_encoder: bool = not isinstance(self._loaded, Decoder)
            # Ignoring a tensor would give fluent, wrong answers.
            for name in file.unused_tensors():
                raise ModelError(f"the tensor {name} belongs to a feature that is not implemented")

    @classmethod
    def load(cls, source: Source, quantize: str | None = None) -> "Model":
        """Load a GGUF file, a Hugging Face folder or a Hugging Face id.

        The last two are converted to the type `quantize` (f16 if None), and the result is kept.
        """
        return cls(GgufFile(find_gguf(source, quantize)))

    @cached_property
    def _network(self) -> Decoder:
        """For all that needs a cache or logits."""
        if not isinstance(self._loaded, Decoder):
            raise ModelError(
                f"{self.path}: {self.architecture} is an encoder, which has no cache and writes no "
                "text. It gives embeddings: use Embedder, or `refengine embed`"
            )
        return self._loaded

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Raises ModelError if the file has no vocabulary."""
        return Tokenizer(self._file)

    def _spell(self, token: int) -> str:
        """A token's text for a picture or, without a vocabulary that we can read, its id."""
        try:
            return self.tokenizer.piece(token, special=True).decode(errors="backslashreplace")
        except Error:
            return f"id{token}"

    def __repr__(self) -> str:
        return f"<Model {self.architecture} from {str(self.path)!r}>"


def count_tokens(file: GgufFile, architecture: str) -> int:
    tokens: list[str] = file.get("tokenizer.ggml.tokens", list, [])
    return len(tokens) or file.count(f"{architecture}.vocab_size")
