"""Qwen's per-layer embedding (PLE): the latest few tokens look up what is added to the streams."""

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.spec.ngrams import gates_of

from ..hyperparameters import Hyperparameters
from ..ops import Activation, UbatchOps
from ..ops.pooled import NgramTable, embed_ngrams
from .basic import Linears, read_taps
from .hyper_streams import StreamNorm, count_streams


def ngram_size(hp: Hyperparameters) -> int:
    if not 2 <= (n := hp.count("ple.ngram_size")) <= 8:
        raise ModelError(f"{hp.architecture}.ple.ngram_size is {n}, and must be from 2 to 8")
    return n


def ple_conv_shape(hp: Hyperparameters) -> tuple[int, int]:
    """Of its conv state. The convolution's taps lie an n-gram apart."""
    return (hp.count("ple.conv_kernel") - 1) * ngram_size(hp), count_streams(hp) * hp.n_embd


def _numbers(hp: Hyperparameters, key: str, n: int) -> np.ndarray:
    values = hp.get(key, np.ndarray)
    if len(values) < n or values.dtype.kind not in "iu" or (values < 0).any():
        raise ModelError(f"{hp.architecture}.{key} must list {n} whole numbers")
    return values[:n].astype(np.uint64)


def _read_table(hp: Hyperparameters) -> NgramTable:
    n, n_heads = ngram_size(hp), hp.count("ple.heads_per_ngram")
    offsets, sizes = (
        _numbers(hp, f"ple.head_{key}", (n - 1) * n_heads).reshape(n - 1, n_heads)
        for key in ("offsets", "vocab_sizes")
    )
    n_rows = int((offsets.astype(object) + sizes.astype(object)).max())
    if not sizes.all() or n_rows >= 2**31:
        raise ModelError("a head's part of the n-gram table is empty, or ends beyond row 2**31")
    name = "per_layer_token_embd.weight"
    n_rows = max([n_rows, *hp.file.shape(name)[:-1]])  # the converter pads it
    return NgramTable(
        hp.file.tensor(name, n_rows, hp.count("embedding_length_per_layer_input")),
        hp.of_layer("ple.eos_token_id", layer=0, least=0),
        _numbers(hp, "ple.layer_multipliers", n),
        offsets.astype(np.int32),
        sizes.astype(np.int32),
    )


class NgramEmbedding:
    """Each stream decides how much of the embedding to take, as a query would of one key.

    indexer_layer: as for `embed_ngrams`.
    """

    def __init__(self, hp: Hyperparameters, layer: int, indexer_layer: int) -> None:
        file, name = hp.file, f"blk.{layer}.ple"
        self.layer, self.indexer_layer = layer, indexer_layer
        self.table, scale = _read_table(hp), "per_layer_token_embd.scale"
        self.scale = file.floats(scale, 1) if scale in file else None
        depth, width = ple_conv_shape(hp)
        n_in = self.table.sizes.size * self.table.rows.row_length
        self.key_value = Linears(file, n_in, {f"{name}_key": width, f"{name}_value": hp.n_embd})
        self.key_norm, self.query_norm, self.conv_norm = (
            StreamNorm(hp, f"{name}_norm_{part}") for part in ("key", "query", "conv")
        )
        taps = read_taps(hp, f"{name}_conv1d", width, hp.count("ple.conv_kernel"))
        self.taps = np.zeros((depth + 1, width), np.float32)
        self.taps[:: ngram_size(hp)] = taps

    def __call__(self, ops: UbatchOps, x: Activation) -> None:
        """Add to the streams x [T, S * E]."""
        embedded = embed_ngrams(ops, self.indexer_layer, self.table)
        if self.scale is not None:
            ops.mul(embedded, self.scale)
        key, value = self.key_value(ops, embedded)  # [T, S * E] and [T, E]
        products = self.key_norm(ops, key)  # [T, S, E]
        ops.mul(products, self.query_norm(ops, x))
        gated = ops.repeat(value, products.shape[1])
        ops.mul(gated, ops.call(gates_of, products))  # times [T, S, 1]

        normed = self.conv_norm(ops, gated).reshape(*x.shape)
        y = ops.convolve(self.layer, normed, self.taps, ple=True)
        ops.mul(y, ops.sigmoid(y))  # SiLU
        ops.add(y, gated.reshape(*x.shape))
        ops.add(x, y)
