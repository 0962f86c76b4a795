"""Tiny models made from a seed, so that a scenario needs no download."""

import hashlib
import json
import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat

from refengine.errors import ModelError
from refengine.kernels.formats import FORMATS, Tensor, format_named
from refengine.kernels.spec.kernel_set import Kernels
from refengine.models.model import Model
from refengine.weights.gguf_file import GgufFile
from refengine.weights.writing import PlannedTensor, write_gguf

from .documents import Strict
from .seeded import seeded_floats

MAX_WEIGHTS = 2**25
MAX_TENSORS = 2048

# Stored scenarios rely on these, so they never change. Keys lack their "<architecture>." prefix.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {
        "vocab_size": 48,
        "context_length": 4096,
        "block_count": 2,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    },
}

_Count = Annotated[int, Field(ge=0, lt=2**31)]


class TinyModel(Strict):
    architecture: str = "llama"
    seed: int = 0
    type: str = "f32"  # of the matrices
    metadata: dict[str, bool | _Count | FiniteFloat | str] = {}  # on top of the defaults
    optional_tensors: list[str] = []  # endings of names, such as "attn_q.bias"
    sha256: str | None = None

    def write(self, path: Path) -> str:
        """Write the model as GGUF, and return the hash of its metadata and weights."""
        if self.architecture not in _DEFAULTS:
            raise ModelError(f"no tiny {self.architecture!r}; there are {', '.join(_DEFAULTS)}")
        keys = _DEFAULTS[self.architecture] | self.metadata
        metadata: dict[str, Any] = {"general.architecture": self.architecture}
        metadata["tokenizer.ggml.model"] = "no_vocab"
        metadata |= {f"{self.architecture}.{key}": value for key, value in keys.items()}
        file = _InventedFile(self, metadata)
        Model(file)

        digest, planned = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode()), []
        for name, (shape, tensor) in sorted(file.invented.items()):
            digest.update(name.encode() + tensor.data.tobytes())
            planned.append(
                PlannedTensor(name, shape, tensor.format, partial(np.asarray, tensor.data))
            )
        if self.sha256 not in (None, digest.hexdigest()):
            raise ModelError(
                f"the tiny model hashes to {digest.hexdigest()}, not {self.sha256}: if you changed "
                "it, delete its sha256 and record again"
            )
        write_gguf(path, metadata, planned)
        return digest.hexdigest()


class _InventedFile(GgufFile):
    """A file that has whatever an architecture asks of it. Upstream then confirms the shapes."""

    def __init__(self, model: TinyModel, metadata: dict[str, Any]) -> None:
        self.path, self.metadata, self.model = Path("the tiny model"), metadata, model
        self.invented: dict[str, tuple[tuple[int, ...], Tensor]] = {}
        self.n_weights = 0

    def __contains__(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for ending in self.model.optional_tensors)

    def unused_tensors(self) -> list[str]:
        return []

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.n_weights += math.prod(shape)
        if self.n_weights > MAX_WEIGHTS or len(self.invented) > MAX_TENSORS:
            raise ModelError(
                f"more than {MAX_WEIGHTS} weights or {MAX_TENSORS} tensors is not tiny"
            )
        values = seeded_floats(f"{self.model.seed} {name}", *shape)
        if len(shape) > 1:  # scaled to keep a vector's length
            values *= np.float32(math.sqrt(3 / shape[-1]))
        else:  # a norm's weights must differ from 1, or forgetting them would go unseen
            values /= 2
            values += 0 if name.endswith(".bias") else 1
        format = format_named(self.model.type) if len(shape) > 1 else FORMATS["f32"]
        self.invented[name] = shape, Kernels().quantize(values, format, runtime=False)
        return self.invented[name][1]
