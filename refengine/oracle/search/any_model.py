"""A GGUF file that other engines are to run, of an architecture that we may well lack."""

from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any

from refengine.models.model import Model, count_tokens
from refengine.weights.gguf_file import GgufFile


class AnyModel(Model):
    """It has what `play` and the bounds need, and a tokenizer. It cannot be given to a Context."""

    def __init__(self, path: Path) -> None:
        self.file = file = GgufFile(path)
        self.path, self.metadata = file.path, MappingProxyType(file.metadata)
        self.has_vocabulary = "tokenizer.ggml.tokens" in file.metadata
        file.join_shards()
        with file.blamed():
            self.architecture = file.get("general.architecture", str)
            self.n_vocab = count_tokens(file, self.architecture)
        # Any graph may use upstream's table for GELU, which is in F16.
        network: Any = SimpleNamespace(layout={}, rounds_to=("f16",))
        self.network = network
