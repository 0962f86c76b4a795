"""Qwen4's preview: Qwen3.5 with experts, and three additions.

Its attention reads only the blocks that an indexer picks (QSA). It has several residual streams.
And one layer adds an embedding of the latest n-grams to them (PLE).
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refengine.errors import ModelError
from refengine.memory.attention.pooled import PooledShape
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..layers.delta_net import DeltaNet, delta_net_memory
from ..layers.hyper_streams import HyperConnection, StreamMean, count_streams
from ..layers.ngram_embedding import NgramEmbedding, ngram_size, ple_conv_shape
from ..ops import Activation, Ops, UbatchOps
from ..ops.pooled import select_blocks
from ..recipe import ALL_EXPERTS, Feature, Recipe
from .minimax_m3 import IndexerHeads
from .qwen35 import JOINED, SECTIONS, GatedAttention
from .qwen35moe import TINY_MOE, Qwen35Moe


def _ratio(hp: Hyperparameters, layer: int) -> int:
    """The cells in a block, or 0 if the layer reads every cell."""
    return hp.of_layer("attention.compress_ratios", layer, default=0, least=0)


class SigmoidDeltaNet(DeltaNet):
    def gate(self, ops: Ops, z: Activation, y: Activation) -> Activation:
        ops.mul(y, ops.sigmoid(z))
        return y


class SparseAttention(GatedAttention):
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        hp.refuse("fused QKV", f"blk.{layer}.attn_qkv.weight" in hp.file)
        self.qkv.biases.clear()  # upstream loads them, and does not add them
        self.rope, dim = Qwen4Exp.rope(hp), hp.count("attention.indexer.key_length")
        if dim < self.rope.n_rot:
            raise ModelError(f"RoPE cannot rotate {self.rope.n_rot} values of an indexer's {dim}")
        self.index = IndexerHeads(hp, layer)
        ratio = _ratio(hp, layer)
        self.n_blocks = hp.count("attention.indexer.top_k") // ratio if ratio else 0

    def attend(self, ops: UbatchOps, q: Activation, x: Activation) -> Activation:
        if not self.n_blocks:
            return super().attend(ops, q, x)
        (index_q, index_k), norm = self.index(ops, x), self.index.k_norm
        ops.rope(index_q, self.rope)
        only = select_blocks(
            ops, self.layer, index_q, index_k, norm.weight, norm.eps, self.rope, self.n_blocks
        )
        return ops.attend(self.layer, q, self.scores, only)


class Qwen4Exp(Qwen35Moe):
    name = "qwen4exp"
    without_bias = "attn_q", "attn_k", "attn_v"
    norm, output_norm_name = StreamMean, "output_hc"
    delta_net = SigmoidDeltaNet
    attention = SparseAttention

    @classmethod
    def memory(cls, hp: Hyperparameters) -> Layout:
        base, recurrent = super().memory(hp)["base"], delta_net_memory(hp)
        ple = hp.get("ple.layers", np.ndarray, np.empty(0)).tolist()
        if len(ple) != 1 or ple[0] not in recurrent.layers:
            raise ModelError("qwen4exp is implemented only with one PLE layer, a recurrent one")
        if len(ratios := {_ratio(hp, layer) for layer in base.layers} - {0}) != 1:
            raise ModelError("qwen4exp is implemented only with one compress ratio for attention")
        ratio, top_k = min(ratios), hp.count("attention.indexer.top_k")
        if not 2 <= ratio <= 256 or top_k % ratio:
            raise ModelError(f"an indexer cannot pick {top_k} cells in blocks of {ratio}")
        dim = hp.count("attention.indexer.key_length")
        rows = dict.fromkeys(base.layers, LayerShape(1, 2 * dim, dim, None, "pooled indexer"))
        return {
            "base": base,
            "recurrent": replace(recurrent, ple={int(ple[0]): ple_conv_shape(hp)}),
            "indexer": PooledShape(rows, block_size=ratio, ngram_size=ngram_size(hp)),
        }

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        super().__init__(hp, n_vocab)
        self.n_streams = count_streams(hp)

    def embed(self, ops: UbatchOps) -> Activation:
        x = ops.repeat(super().embed(ops), self.n_streams)
        return x.reshape(len(x), -1)  # [T, S * E]

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        steps: list[Callable[[UbatchOps, Activation], None]] = []
        if layer in hp.get("ple.layers", np.ndarray):
            steps.append(NgramEmbedding(hp, layer, min(self.layout["indexer"].layers)))
        steps.append(HyperConnection(hp, f"blk.{layer}.hc_attn", self.mixer(hp, layer)))
        steps.append(HyperConnection(hp, f"blk.{layer}.hc_ffn", self.feed_forward(hp, layer)))

        def run(ops: UbatchOps, x: Activation) -> Activation:
            for step in steps:  # each adds to the streams
                step(ops, x)
            return x

        return run


Qwen4Exp.tiny = Recipe(
    {
        **TINY_MOE,
        **SECTIONS,
        "hyper_connection.count": 3,
        "hyper_connection.low_rank": 32,
        "attention.compress_ratios": [0, 4, 0],
        "attention.indexer.head_count": 32,
        "attention.indexer.key_length": 32,
        "attention.indexer.top_k": 8,
        "embedding_length_per_layer_input": 16,
        "ple.layers": [0],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 2,
        "ple.conv_kernel": 3,
        "ple.eos_token_id": 7,
        "ple.layer_multipliers": [2147483629, 1000000007, 998244353],
        "ple.head_offsets": [0, 53, 112, 173],
        "ple.head_vocab_sizes": [53, 59, 61, 67],
    },
    for_a_rounded_cache=ALL_EXPERTS | {"attention.indexer.top_k": 2048},
    features={
        "joined-projections": Feature(
            "Matrices with one input as one tensor, a scaled n-gram table, an output matrix.",
            tensors=(
                *JOINED,
                "hc_attn_down_inject.weight",
                "hc_ffn_down_inject.weight",
                "per_layer_token_embd.scale",
                "output.weight",
            ),
            script="prompt",
        ),
        "dense-layer": Feature(
            "One layer of attention reads every cell, and the other picks blocks of two.",
            {"block_count": 4, "attention.compress_ratios": [0, 2, 0, 0], "ple.layers": [2]},
            script="prompt",
        ),
    },
)
