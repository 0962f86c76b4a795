"""A model's metadata, read without its "<architecture>." prefix."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.shape import AttentionShape, interleaved
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout
from refengine.memory.window import Window
from refengine.weights.gguf_file import GgufFile

from .overrides import RopeOverrides

T = TypeVar("T")

MAX_LAYERS = 4096
MAX_HEAD_DIM = 65536


class Hyperparameters:
    rms_epsilon_key = "attention.layer_norm_rms_epsilon"

    def __init__(self, file: GgufFile, overrides: RopeOverrides | None = None) -> None:
        self.overrides = overrides or RopeOverrides()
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

    def _first_n_head(self) -> int:
        """In a hybrid, the first layers may have no attention."""
        counts = (self.of_layer("attention.head_count", i, least=0) for i in self.layers)
        return next(filter(None, counts), 0) or self.n_head(0)

    def head_dim(self, part: str = "key", sliding: bool = False) -> int:
        dim = self.count(f"attention.{part}_length", self.n_embd // self._first_n_head())
        return self.count(f"attention.{part}_length_swa", dim) if sliding else dim

    def heads(self, layer: int, rope: Rope | None, sliding: bool = False) -> LayerShape:
        n_head = self.n_head(layer)
        n_head_kv = self.of_layer("attention.head_count_kv", layer, n_head)
        if n_head % n_head_kv:
            raise ModelError(f"{n_head} query heads cannot share {n_head_kv} key heads")
        key_dim, value_dim = self.head_dim("key", sliding), self.head_dim("value", sliding)
        key_scale, value_scale = self.cache_scales(layer)
        return LayerShape(n_head_kv, key_dim, value_dim, rope, "heads", key_scale, value_scale)

    def cache_scales(self, layer: int) -> tuple[float, float]:
        """What a layer's keys and values are divided by. Files made for an FP8 cache have them."""
        names = f"blk.{layer}.attn_k.k_scale", f"blk.{layer}.attn_v.v_scale"
        k, v = (float(self.file.floats(name, 1)[0]) if name in self.file else 1.0 for name in names)
        if not all(1e-30 < abs(scale) < 1e30 for scale in (k, v)):
            raise ModelError(f"the cache scales of layer {layer} are {k:g} and {v:g}")
        return k, v

    def sections(self, required: bool = True) -> tuple[int, ...]:
        """M-RoPE's. Where they are optional, a file uses them if the first two are not 0."""
        key = f"{self.architecture}.rope.dimension_sections"
        if key not in self.file.metadata and not required:
            return ()
        sections = tuple(self.file.get(key, np.ndarray).tolist())
        if len(sections) != 4 or not all(isinstance(n, int) and n >= 0 for n in sections):
            raise ModelError(f"{key} must list four whole numbers")
        return sections if required or all(sections[:2]) else ()

    def without_keys(self) -> list[int]:
        """The layers of a hybrid that have no attention."""
        return [i for i in self.layers if not self.of_layer("attention.head_count_kv", i, least=0)]

    def plain(self, rope: Rope | None, without: Collection[int] = ()) -> Layout:
        """The memory of a model whose layers see every token. Some may go `without` attention."""
        layers = {layer: self.heads(layer, rope) for layer in self.layers if layer not in without}
        return {"base": AttentionShape(layers)}

    def alike(self, rope: Rope) -> Layout:
        """The memory of a model in which all layers slide, or none does.

        Upstream gives these a plain cache. So do we, so that saved state suits both.
        """
        some_slide = self.window() and len(self.sliding_layers(period=0)) < self.n_layer
        self.refuse("a sliding window in only some layers", some_slide)
        layers = {layer: self.heads(layer, rope) for layer in self.layers}
        return {"base": AttentionShape(layers, mask_window=self.window())}

    def alternating(self, rope: Rope, sliding: list[int], window: Window) -> Layout:
        """The memory of a model whose sliding layers differ only in their RoPE."""
        own = self.as_trained(rope)
        layers = {i: self.heads(i, own if i in sliding else rope) for i in self.layers}
        return interleaved(layers, sliding, window)

    def window(self) -> Window:
        size = self.of_layer("attention.sliding_window", layer=0, default=0, least=0)
        return Window("standard", size) if size else Window()

    def sliding_layers(self, period: int | None = None) -> list[int]:
        """The file has a flag for each layer, or a period in which all but one layer slide.

        `period` is for files that have neither. The layer of full attention ends each period.
        """
        key = "attention.sliding_window_pattern"
        if (flags := self._listed(key)) is not None:
            return [layer for layer in self.layers if flags[layer]]
        n = self.of_layer(key, layer=0, default=period, least=0)  # with 0, every layer slides
        return [layer for layer in self.layers if not n or (layer + 1) % n]

    def rope(
        self,
        neox: bool,
        sliding: bool = False,
        factors: bool = False,
        sections: tuple[int, ...] = (),
        interleaved: bool = False,
    ) -> Rope:
        """`factors`: whether this architecture reads frequency factors, its own or LongRoPE's.

        `sections` and `interleaved` are M-RoPE's.
        """
        head_dim = self.head_dim("key", sliding)
        n_rot = self.count("rope.dimension_count", self.head_dim())
        n_rot = self.count("rope.dimension_count_swa", n_rot) if sliding else n_rot
        if not n_rot <= head_dim <= MAX_HEAD_DIM:
            raise ModelError(f"RoPE cannot rotate {n_rot} values of a head of {head_dim}")
        given = self.overrides
        scaling = given.rope_scaling_type or self.get("rope.scaling.type", str, "linear")
        known = "none", "linear", "yarn", "longrope"
        self.refuse(f"the RoPE scaling {scaling!r}", scaling not in known)

        base, scale = self._base_and_scale()
        scale = 1.0 if scaling == "none" else given.rope_freq_scale or scale
        trained = self.count("context_length")
        original = self.get("rope.scaling.original_context_length", int, trained)
        yarn_context = given.yarn_orig_ctx or original
        ext_factor = scaling == "yarn" if given.yarn_ext_factor is None else given.yarn_ext_factor
        if ext_factor and (not 0 < scale <= 1 or yarn_context < 1):
            raise ModelError(f"YaRN cannot stretch a context of {yarn_context} by {1 / scale:g}")
        if ext_factor and given.yarn_attn_factor not in (None, 1):
            raise ModelError("YaRN works out its own gain, so yarn_attn_factor cannot be given")
        gain = 1.0 if given.yarn_attn_factor is None else given.yarn_attn_factor

        def read(name: str) -> tuple[float, ...]:
            if not factors or f"{name}.weight" not in self.file:
                return ()
            return tuple(self.file.floats(f"{name}.weight", n_rot // 2).tolist())

        return Rope(
            n_rot,
            freq_base=given.rope_freq_base or base,
            neox=neox or bool(sections),
            freq_scale=scale,
            freq_factors=read("rope_freqs") or read("rope_factors_short"),
            long_factors=read("rope_factors_long"),
            long_above=original,
            sections=sections,
            interleaved=interleaved,
            yarn_context=yarn_context if ext_factor else 0,
            ext_factor=float(ext_factor or 1),
            beta_fast=given.yarn_beta_fast or Rope.beta_fast,
            beta_slow=given.yarn_beta_slow or Rope.beta_slow,
            attn_factor=gain * self.get("rope.scaling.attn_factor", float, 1.0),
        )

    def as_trained(self, rope: Rope) -> Rope:
        """For sliding layers, which keep the file's base and scale in spite of any overrides."""
        base, scale = self._base_and_scale()
        base = self.get("rope.freq_base_swa", float, base)
        return replace(rope, freq_base=base, freq_scale=scale)

    def _base_and_scale(self) -> tuple[float, float]:
        older_key = self.get("rope.scale_linear", float, 1.0)
        stretch = self.get("rope.scaling.factor", float, older_key) or 1.0
        return self.get("rope.freq_base", float, 10000.0), 1 / stretch
