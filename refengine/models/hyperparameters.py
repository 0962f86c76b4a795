"""A model's metadata, read without its "<architecture>." prefix."""

from typing import Any, TypeVar

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.attention.window import Window
from refengine.weights.gguf_file import GgufFile

T = TypeVar("T")

MAX_LAYERS = 4096
MAX_HEAD_DIM = 65536


class Hyperparameters:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.get("general.architecture", str)
        self.n_embd, self.n_blocks = self.count("embedding_length"), self.count("block_count")
        # Some files end with blocks that predict further tokens. A plain decode does not run them.
        self.n_layer = self.n_blocks - self.get("nextn_predict_layers", int, 0)
        if not 0 < self.n_layer <= self.n_blocks <= MAX_LAYERS:
            raise ModelError(f"{self.n_layer} layers of {self.n_blocks}: the limit is {MAX_LAYERS}")
        self.layers = range(self.n_layer)

    def get(self, key: str, kind: type[T], *default: T) -> T:
        return self.file.get(f"{self.architecture}.{key}", kind, *default)

    def count(self, key: str, *default: int) -> int:
        return self.file.count(f"{self.architecture}.{key}", *default)

    def refuse(self, feature: str, present: Any = True) -> None:
        if present:
            raise ModelError(f"{self.architecture} with {feature} is not implemented")

    def epsilon(self, key: str) -> float:
        """What a norm adds under its square root."""
        if (eps := self.get(key, float)) < 0:
            raise ModelError(f"{self.architecture}.{key} is {eps:g}, and cannot be negative")
        return eps

    def of_layer(self, key: str, layer: int, default: int | None = None, least: int = 1) -> int:
        """A size that is one number, or a list with one for each layer."""
        if (listed := self._listed(key)) is not None:
            value = int(listed[layer])
        else:
            value = self.get(key, int) if default is None else self.get(key, int, default)
        if not least <= value < 2**31:
            raise ModelError(f"{self.architecture}.{key} is {value}, which is no possible size")
        return value

    def _listed(self, key: str) -> np.ndarray | None:
        value = self.file.metadata.get(f"{self.architecture}.{key}")
        if not isinstance(value, np.ndarray):
            return None
        if len(value) < self.n_layer or value.dtype.kind == "f":
            raise ModelError(f"{self.architecture}.{key} must list {self.n_layer} whole numbers")
        return value

    # --- Attention

    def n_head(self, layer: int) -> int:
        return self.of_layer("attention.head_count", layer)

    def head_dim(self, part: str = "key", sliding: bool = False) -> int:
        dim = self.count(f"attention.{part}_length", self.n_embd // self.n_head(0))
        return self.count(f"attention.{part}_length_swa", dim) if sliding else dim

    def heads(self, layer: int, rope: Rope | None, sliding: bool = False) -> LayerShape:
        n_head = self.n_head(layer)
        n_head_kv = self.of_layer("attention.head_count_kv", layer, n_head)
        if n_head % n_head_kv:
            raise ModelError(f"{n_head} query heads cannot share {n_head_kv} key heads")
        dims = self.head_dim("key", sliding), self.head_dim("value", sliding)
        return LayerShape(n_head_kv, *dims, rope)

    def window(self) -> Window:
        size = self.of_layer("attention.sliding_window", layer=0, default=0, least=0)
        return Window("standard", size) if size else Window()

    def sliding_layers(self, period: int | None = None, full_first: bool = False) -> list[int]:
        """The file has a flag for each layer, or a period in which all but one layer slide.

        `period` is for files that have neither. The layer of full attention ends each period, or
        with `full_first` begins it.
        """
        key = "attention.sliding_window_pattern"
        if (flags := self._listed(key)) is not None:
            return [layer for layer in self.layers if flags[layer]]
        n = self.of_layer(key, layer=0, default=period, least=0)  # with 0, every layer slides
        return [
            layer for layer in self.layers if not n or layer % n != (0 if full_first else n - 1)
        ]

    def rope(self, neox: bool, sliding: bool = False, factors: bool = False) -> Rope:
        """`factors`: whether this architecture reads the tensor rope_freqs."""
        head_dim = self.head_dim("key", sliding)
        n_rot = self.count("rope.dimension_count", self.head_dim())
        n_rot = self.count("rope.dimension_count_swa", n_rot) if sliding else n_rot
        if not n_rot <= head_dim <= MAX_HEAD_DIM:
            raise ModelError(f"RoPE cannot rotate {n_rot} values of a head of {head_dim}")
        scaling = self.get("rope.scaling.type", str, "linear")
        self.refuse(f"the RoPE scaling {scaling!r}", scaling not in ("none", "linear", "yarn"))

        older_key = self.get("rope.scale_linear", float, 1.0)
        stretch = self.get("rope.scaling.factor", float, older_key) or 1.0
        yarn_context = 0
        if scaling == "yarn":
            trained = self.count("context_length")
            yarn_context = self.count("rope.scaling.original_context_length", trained)
            if stretch < 1:
                raise ModelError(f"YaRN stretches a context, so its factor cannot be {stretch}")
        has_factors = factors and "rope_freqs.weight" in self.file
        slowed_by = self.file.floats("rope_freqs.weight", n_rot // 2) if has_factors else ()
        return Rope(
            n_rot,
            freq_base=self.get("rope.freq_base", float, 10000.0),
            neox=neox,
            freq_scale=1.0 if scaling == "none" else 1 / stretch,
            freq_factors=tuple(map(float, slowed_by)),
            yarn_context=yarn_context,
            attn_factor=self.get("rope.scaling.attn_factor", float, 1.0),
        )
