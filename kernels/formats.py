"""The storage types of ggml, and an array held in one of them.

A quantized row is a run of blocks. Each block holds 32 small integers, its *quants*, and
stands for the values `d * quant + m`. `d` and `m` are half-precision floats.

    type     bytes   layout                               quant
    q4_0     18      d, 32 nibbles                        nibble - 8
    q4_1     20      d, m, 32 nibbles                     nibble
    q5_0     22      d, 32 fifth bits, 32 nibbles         five bits - 16
    q5_1     24      d, m, 32 fifth bits, 32 nibbles      five bits
    q8_0     34      d, 32 signed bytes                   byte
    q8_1     36      d, d * sum(quants), 32 signed bytes  byte
    iq4_nl   18      d, 32 nibbles                        IQ4_QUANTS[nibble]

Byte i of the nibbles holds value i in its low half and value i + 16 in its high half.
The K-quants and IQ4_XS have blocks of 256, which `spec/k_quants.py` lays out.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refengine.errors import InvalidArgument

from .jit import Bytes, Floats

# ggml's own numbers. Compiled code takes one of these as `kind`.
F32, F16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, IQ4_NL, BF16 = 0, 1, 2, 3, 6, 7, 8, 9, 20, 30
Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_XS = 10, 11, 12, 13, 14, 15, 23

BLOCK, K_BLOCK = 32, 256

UNKNOWN_KIND = "this kernel has no code for this tensor type"  # compiled code's error message

# Spaced more closely near zero, where most weights lie.
IQ4_QUANTS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    kind: int
    block_size: int  # values in a block
    block_bytes: int
    activation: str  # the type that x is rounded to in a matmul with such weights; "" if never

    @property
    def quantized(self) -> bool:
        return self.block_size > 1

    @property
    def is_k(self) -> bool:
        return self.block_size == K_BLOCK

    @property
    def writable(self) -> bool:
        """Choosing a K-quant's scales is a search, which we leave to `llama-quantize`."""
        return not self.is_k or self.kind == Q8_K

    def row_bytes(self, n_values: int) -> int:
        if n_values % self.block_size:
            raise InvalidArgument(
                f"a row of {n_values} values cuts a {self.name} block of {self.block_size}"
            )
        return n_values // self.block_size * self.block_bytes


FORMATS = {
    format.name: format
    for format in (
        Format("f32", F32, 1, 4, activation="f32"),
        Format("f16", F16, 1, 2, activation="f32"),
        Format("bf16", BF16, 1, 2, activation="bf16"),
        Format("q4_0", Q4_0, BLOCK, 18, activation="q8_0"),
        Format("q4_1", Q4_1, BLOCK, 20, activation="q8_1"),
        Format("q5_0", Q5_0, BLOCK, 22, activation="q8_0"),
        Format("q5_1", Q5_1, BLOCK, 24, activation="q8_1"),
        Format("q8_0", Q8_0, BLOCK, 34, activation="q8_0"),
        Format("q8_1", Q8_1, BLOCK, 36, activation="q8_1"),
        Format("iq4_nl", IQ4_NL, BLOCK, 18, activation="q8_0"),
        Format("q2_k", Q2_K, K_BLOCK, 84, activation="q8_k"),
        Format("q3_k", Q3_K, K_BLOCK, 110, activation="q8_k"),
        Format("q4_k", Q4_K, K_BLOCK, 144, activation="q8_k"),
        Format("q5_k", Q5_K, K_BLOCK, 176, activation="q8_k"),
        Format("q6_k", Q6_K, K_BLOCK, 210, activation="q8_k"),
        Format("q8_k", Q8_K, K_BLOCK, 292, activation=""),
        Format("iq4_xs", IQ4_XS, K_BLOCK, 136, activation="q8_k"),
    )
}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise InvalidArgument(f"unknown type {name!r}; the types are {', '.join(FORMATS)}")
    return FORMATS[name.lower()]


@dataclass(eq=False)
class Tensor:
    """Rows of values in some format."""

    format: Format
    data: Bytes  # [..., row_bytes], C-contiguous
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)  # a kernel set's own layouts

    @classmethod
    def zeros(cls, format: Format, *shape: int) -> "Tensor":
        return cls(format, np.zeros((*shape[:-1], format.row_bytes(shape[-1])), np.uint8))

    @classmethod
    def of(cls, values: Floats) -> "Tensor":
        return cls(FORMATS["f32"], np.ascontiguousarray(values).view(np.uint8))

    @property
    def row_length(self) -> int:
        return int(self.data.shape[-1]) // self.format.block_bytes * self.format.block_size
