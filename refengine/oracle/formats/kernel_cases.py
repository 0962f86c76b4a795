"""Kernel goldens: the inputs of single ggml operations, and what upstream made of them."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from refengine.kernels.formats import format_named
from refengine.kernels.jit import Bytes, Floats
from refengine.oracle.documents import Base64, Provenance, Strict
from refengine.oracle.tiny.seeded import seeded_bytes, seeded_floats

MAX_VALUES = 2**20


class Array(Strict):
    """Floats of a shape: `values`, repeated to fill it, or else seeded ones up to `scale`."""

    shape: Annotated[list[PositiveInt], Field(min_length=1, max_length=4)]
    seed: int = 0
    scale: float = 1.0
    values: list[float | Literal["inf", "-inf", "nan"]] | None = None

    @model_validator(mode="after")
    def _small(self) -> "Array":
        if math.prod(self.shape) > MAX_VALUES:
            raise ValueError(f"an array may hold {MAX_VALUES} values")
        return self

    def floats(self) -> Floats:
        if self.values is None:
            return seeded_floats(str(self.seed), *self.shape) * np.float32(self.scale)
        return np.resize(np.array([float(v) for v in self.values], np.float32), self.shape)


class _Case(Strict):
    name: str
    inputs: dict[str, Base64] | None = None  # the operands' bytes: only in requests and exports
    expect: Base64 | None = None  # the result's bytes


class Quantize(_Case):
    """Gives bytes: a model file's, or with `runtime` those of activations and cache rows."""

    kernel: Literal["quantize"]
    type: str
    runtime: bool = False
    x: Array


class Dequantize(_Case):
    """x, like any typed operand, is first quantized as for a file, or seeds read-only blocks."""

    kernel: Literal["dequantize"]
    type: str
    x: Array


class BufferView(Strict):
    """A view of a buffer that holds `size` values. The rest is as in `refengine.kernels.View`."""

    type: str
    size: Annotated[int, Field(gt=0, le=MAX_VALUES)]
    shape: Annotated[list[PositiveInt], Field(min_length=4, max_length=4)]
    strides: Annotated[list[NonNegativeInt], Field(min_length=4, max_length=4)]
    offset: NonNegativeInt = 0

    def values(self) -> Floats:
        return seeded_floats("source", self.size)

    def filler(self) -> Bytes:
        n_bytes = format_named(self.type).row_bytes(self.size)
        return np.frombuffer(seeded_bytes("target", n_bytes), np.uint8).copy()


class Copy(_Case):
    """Gives the target's whole buffer, so that a stray write shows."""

    kernel: Literal["copy"]
    source: BufferView
    target: BufferView


class Matmul(_Case):
    kernel: Literal["matmul"]
    type: str
    weights: Array  # [n_rows, row_length]
    x: Array  # [n_tokens, row_length]
    repacked: bool = False  # ask for upstream's interleaved weights, which it sums in our order


class Rotate(_Case):
    kernel: Literal["rope"]
    x: Array  # [n_tokens, n_head, head_dim]
    positions: list[Annotated[int, Field(ge=-(2**31), lt=2**31)]]
    n_rot: Annotated[int, Field(gt=0, le=4096)]
    neox: bool = False
    freq_base: float = 10000.0
    freq_scale: float = 1.0
    freq_factors: list[float] = []
    yarn_context: NonNegativeInt = 0
    attn_factor: float = 1.0


class Attend(_Case):
    """Query t of n sees the cells up to the (n - t)th from the end."""

    kernel: Literal["attention"]
    type: str
    q: Array  # [n_tokens, n_head, key_dim]
    k: Array  # [n_head_kv, n_cells, key_dim]
    v: Array  # [n_head_kv, n_cells, value_dim]
    scale: float


class Hadamard(_Case):
    kernel: Literal["hadamard"]
    x: Array  # [n, size]


class RmsNorm(_Case):
    kernel: Literal["rms_norm"]
    x: Array
    weight: Array
    eps: float


class Swiglu(_Case):
    kernel: Literal["swiglu"]
    gate: Array
    up: Array


Case = Quantize | Dequantize | Copy | Matmul | Rotate | Attend | Hadamard | RmsNorm | Swiglu


class KernelCases(Strict):
    format: Literal["refengine-kernels"]
    version: Literal[1]
    about: str = ""
    cases: Annotated[list[Annotated[Case, Field(discriminator="kernel")]], Field(min_length=1)]
    recorded: Provenance | None = None
