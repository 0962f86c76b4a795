"""The leaves that a model needs, and how large they come out. Nothing here allocates."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from refengine.errors import InvalidArgument
from refengine.kernels.formats import Format
from refengine.kernels.spec.rope import Rope

from .window import Window


@dataclass(frozen=True)
class Settings:
    """A context's options, checked."""

    n_ctx_seq: int  # the cells in a full-size stream
    n_seq_max: int
    n_ubatch: int
    kv_unified: bool
    swa_full: bool
    type_k: Format
    type_v: Format
    flash_attn: bool
    quirks: frozenset[str]

    @property
    def n_streams(self) -> int:
        return 1 if self.kv_unified else self.n_seq_max


@dataclass(frozen=True)
class LayerShape:
    """What one layer keeps for a token.

    heads    a key and a value for each head
    latent   one row that is the key, and whose first `value_dim` values are the value (MLA)
    indexer  one small key and no value (DSA)
    """

    n_head_kv: int
    key_dim: int
    value_dim: int
    rope: Rope | None  # how the keys were turned, which a shift must continue
    kind: Literal["heads", "latent", "indexer"] = "heads"

    def row_bytes(self, settings: Settings) -> tuple[int, int]:
        """Of one cell's keys, and of its values."""
        value_type = settings.type_v if self.kind == "heads" else settings.type_k
        for option, format, dim in (
            ("type_k", settings.type_k, self.key_dim),
            ("type_v" if self.kind == "heads" else "type_k", value_type, self.value_dim),
        ):
            if dim % format.block_size:
                raise InvalidArgument(
                    f"{option} {format.name} needs heads of a multiple of {format.block_size} "
                    f"values, and this model's have {dim}"
                )
        n_value_heads = self.n_head_kv if self.kind == "heads" else 0
        key_bytes = self.n_head_kv * settings.type_k.row_bytes(self.key_dim)
        return key_bytes, n_value_heads * value_type.row_bytes(self.value_dim)


@dataclass(frozen=True)
class AttentionShape:
    layers: Mapping[int, LayerShape]  # only those that keep something here
    window: Window = field(default_factory=Window)
    reuse: Mapping[int, int] = field(default_factory=dict)  # a layer -> the one whose rows it reads

    def n_cells(self, settings: Settings) -> int:
        """In each stream. A window needs room for itself and for one micro-batch."""
        if not self.window or settings.swa_full:
            return settings.n_ctx_seq
        n_windows = settings.n_seq_max // settings.n_streams
        return padded(min(settings.n_ctx_seq, n_windows * self.window.size + settings.n_ubatch))

    def n_bytes(self, settings: Settings) -> int:
        per_cell = sum(sum(layer.row_bytes(settings)) for layer in self.layers.values())
        return settings.n_streams * self.n_cells(settings) * per_cell

    def hadamard_sizes(self, settings: Settings) -> tuple[int, int]:
        """The runs in which upstream says that it rotates keys, and values. 0 is not at all."""
        layers = self.layers.values()
        key_dims = {layer.key_dim for layer in layers}
        value_dims = {layer.value_dim for layer in layers if layer.kind == "heads"}

        def rotated(dims: set[int], wanted: bool) -> bool:
            return wanted and len(dims) == 1 and min(dims) % 64 == 0

        is_indexer = any(layer.kind == "indexer" for layer in layers)
        keys = rotated(key_dims, settings.type_k.quantized or is_indexer)
        largest_power_of_two = min(key_dims) & -min(key_dims) if keys else 0
        return largest_power_of_two, 64 * rotated(value_dims, settings.type_v.quantized)


@dataclass(frozen=True)
class RecurrentShape:
    """Each layer keeps two float32 arrays for a sequence, both [depth, n_channels]."""

    layers: Collection[int]
    n_model_layers: int  # saved state records this
    recent: tuple[int, int]  # the last few inputs, for a convolution
    summary: tuple[int, int] = (0, 0)  # all that is left of the rest

    def n_bytes(self, settings: Settings) -> int:
        per_layer = 4 * (math.prod(self.recent) + math.prod(self.summary))
        return settings.n_seq_max * len(self.layers) * per_layer


Layout = dict[str, AttentionShape | RecurrentShape]  # in the order of saved state


def interleaved(
    layers: Mapping[int, LayerShape],
    sliding: Collection[int],
    window: Window,
    reuse: Mapping[int, int] | None = None,
) -> Layout:
    """The dense layers in one leaf and, if there is a window, the sliding layers in another."""

    def leaf(wanted: bool, window: Window) -> AttentionShape:
        own = {layer: shape for layer, shape in layers.items() if (layer in sliding) == wanted}
        return AttentionShape(own, window, {a: b for a, b in (reuse or {}).items() if b in own})

    if not window:
        return {"base": AttentionShape(layers, reuse=reuse or {})}
    return {"base": leaf(False, Window()), "swa": leaf(True, window)}


def padded(n_cells: int) -> int:
    return n_cells + -n_cells % 256
