"""MiniMax-M3: sparse attention (MSA), in which each head of K and V picks blocks of positions.

The picks are made from one small key for each token, which a second attention cache keeps.
"""

from refengine.errors import ModelError
from refengine.memory.block_indexer import BlockIndexerShape
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, Linears, RmsNorm
from ..ops import Activation, Ops, UbatchOps
from ..ops.block_indexer import attend_to_blocks
from ..recipe import ALL_EXPERTS, EXPERTS, TRANSFORMER, WIDE_HEADS, Feature, FeatureScript, Recipe
from .deepseek2 import dense_then_experts
from .gpt_oss import oss_swiglu
from .llama import Transformer
from .qwen3 import NormedAttention


def _indexed_layers(hp: Hyperparameters) -> list[int]:
    """Older files do not list them. There they are the layers that have experts."""
    n_dense = hp.get("leading_dense_block_count", int, 0)
    key = "attention.indexer.types"
    return [i for i in hp.layers if hp.of_layer(key, i, default=int(i >= n_dense), least=0)]


class IndexerHeads:
    """The queries and the one key by which an indexer scores blocks."""

    def __init__(self, hp: Hyperparameters, layer: int) -> None:
        name, self.dim = f"blk.{layer}.indexer", hp.count("attention.indexer.key_length")
        width = hp.count("attention.indexer.head_count") * self.dim
        self.qk = Linears(hp.file, hp.n_embd, {f"{name}.q_proj": width, f"{name}.k_proj": self.dim})
        self.q_norm, self.k_norm = (RmsNorm(hp, f"{name}.{part}_norm", self.dim) for part in "qk")

    def __call__(self, ops: Ops, x: Activation) -> tuple[Activation, Activation]:
        """q [T, heads, D], and k [T, D] before its norm."""
        q, k = self.qk(ops, x)
        return self.q_norm(ops, q.as_heads(self.dim)), k


class BlockSparseAttention(NormedAttention):
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        if (n_head := hp.count("attention.indexer.head_count")) != shape.n_head_kv:
            raise ModelError(f"{n_head} indexer heads cannot pick for {shape.n_head_kv} key heads")
        self.index = IndexerHeads(hp, layer)
        self.sizes = (
            hp.count("attention.indexer.block_size"),
            hp.of_layer("attention.indexer.local_blocks", layer, least=0),
            hp.count("attention.indexer.top_k"),
        )

    def attend(self, ops: UbatchOps, q: Activation, x: Activation) -> Activation:
        index_q, index_k = self.index(ops, x)
        index_k = self.index.k_norm(ops, index_k.as_heads(self.index.dim))  # [T, 1, D]
        index_q, index_k = self.rotate(ops, index_q, index_k)
        return attend_to_blocks(ops, self.layer, q, index_q, index_k, self.sizes)


class MinimaxM3(Transformer):
    name = "minimax-m3"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope, dim = hp.rope(neox=True), hp.count("attention.indexer.key_length")
        if dim < rope.n_rot:
            raise ModelError(
                f"RoPE cannot rotate {rope.n_rot} values of an indexer's head of {dim}"
            )
        index = LayerShape(1, dim, hp.head_dim("value"), rope, "block indexer")
        rows = dict.fromkeys(_indexed_layers(hp), index)
        return hp.plain(rope) | {"indexer": BlockIndexerShape(rows)}

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        kind = BlockSparseAttention if layer in self.layout["indexer"].layers else NormedAttention
        return kind(hp, layer, self.shape_of(layer))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        return dense_then_experts(hp, layer, activation=oss_swiglu)


def _sparse(
    about: str, script: FeatureScript = "prompt-shifted", start: int = 0, **indexer: int
) -> Feature:
    metadata = ALL_EXPERTS | {f"attention.indexer.{key}": value for key, value in indexer.items()}
    about = f"Upstream picks blocks only with flash attention. {about}"
    return Feature(about, metadata, script=script, start=start, context={"flash_attn": True})


MinimaxM3.tiny = Recipe(
    TRANSFORMER
    | WIDE_HEADS
    | EXPERTS
    | {"rope.dimension_count": 32, "leading_dense_block_count": 1, "expert_shared_count": 1}
    | {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.0}
    | {"attention.indexer.head_count": 2, "attention.indexer.key_length": 64}
    | {"attention.indexer.block_size": 4, "attention.indexer.local_blocks": 1}
    | {"attention.indexer.top_k": 3},
    tensors=("exp_probs_b.bias", "output.weight"),
    for_a_rounded_cache=ALL_EXPERTS | {"attention.indexer.top_k": 2048},
    features={
        "sparse": _sparse("Three of six are read."),
        "sparse-from-mid-block": _sparse("Blocks go by position, not by cell.", start=102),
        "two-local-blocks": _sparse("The latest two are always read.", local_blocks=2),
        "sparse-far-shift": _sparse("Picks follow a long shift.", "far-shifted", block_size=1),
    },
)
