"""Embeddings of n-grams, which a hash finds in one large table (Qwen's PLE)."""

import numpy as np
from numpy.typing import NDArray

from ..jit import Floats, Ints, kernel
from .activations import interleaved_sum
from .checks import check_shapes
from .kernel_set import Kernels
from .scalar import f32, sigmoid


@kernel
def hash_ngrams(
    ids: Ints,  # [n_tokens, n]: a token, then those before it; negative where there is none
    eos: int,
    multipliers: NDArray[np.uint64],  # [n]
    offsets: Ints,  # [n - 1, n_heads]: where each head's part of the table starts
    sizes: Ints,  # [n - 1, n_heads]
    rows: Ints,  # [n_tokens, n - 1, n_heads]: for the 2-gram, the 3-gram and so on
) -> None:
    """An n-gram does not reach into an earlier text: all before an EOS counts as EOS too."""
    for token in range(len(ids)):
        mixed, has_ended = np.uint64(ids[token, 0]) * multipliers[0], False
        for age in range(1, ids.shape[1]):
            has_ended |= ids[token, age] < 0 or ids[token, age] == eos
            mixed ^= np.uint64(eos if has_ended else ids[token, age]) * multipliers[age]
            for head in range(sizes.shape[1]):
                row = np.int64(mixed % np.uint64(sizes[age - 1, head]))
                rows[token, age - 1, head] = offsets[age - 1, head] + row


@kernel
def ngram_gates(products: Floats, out: Floats) -> None:
    """From key * query [n, width], how much of an embedding to let in [n].

    The root keeps a large score from saturating the sigmoid.
    """
    for row in range(len(products)):
        score = interleaved_sum(products[row]) / np.sqrt(f32(products.shape[1]))
        out[row] = sigmoid(np.sign(score) * np.sqrt(max(abs(score), f32(1e-6))))


def find_rows(
    kernels: Kernels,
    ids: Ints,
    eos: int,
    multipliers: NDArray[np.uint64],
    offsets: Ints,
    sizes: Ints,
) -> Ints:
    """Call `hash_ngrams`."""
    n = len(multipliers)
    check_shapes((ids, (len(ids), n)), (sizes, (n - 1, sizes.shape[1])), (offsets, sizes.shape))
    rows = kernels.empty((len(ids), *sizes.shape), np.int32)
    kernels.call(hash_ngrams, ids, eos, multipliers, offsets, sizes, rows)
    return rows


def gates_of(kernels: Kernels, products: Floats) -> Floats:
    """Call `ngram_gates`: [..., width] -> [..., 1]"""
    out = kernels.empty((*products.shape[:-1], 1))
    kernels.call(ngram_gates, products.reshape(-1, products.shape[-1], copy=False), out.reshape(-1))
    return out
