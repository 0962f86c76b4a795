"""OLMo 2 and 3: a block norms its results and not its inputs. OLMo 3 has a sliding window."""

from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.shape import interleaved
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, RmsNorm
from ..ops import Activation, Ops, UbatchOps
from ..recipe import HEADS_OF_64, YARN, Feature, Recipe
from .llama import Attention, FeedForward, Transformer


class WholeNormedAttention(Attention):
    """Q and K are each normed over all their heads together."""

    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        widths = self.widths(hp.n_head(layer))
        self.q_norm = RmsNorm(hp, f"blk.{layer}.attn_q_norm", widths["q"])
        self.k_norm = RmsNorm(hp, f"blk.{layer}.attn_k_norm", widths["k"])

    def project(self, ops: Ops, x: Activation) -> tuple[Activation, Activation, Activation]:
        q, k, v = self.qkv(ops, x)
        q, k, dim = self.q_norm(ops, q), self.k_norm(ops, k), self.shape.key_dim
        return q.as_heads(dim), k.as_heads(dim), v.as_heads(self.shape.value_dim)


class PostNormBlock:
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        self.attention = WholeNormedAttention(hp, layer, shape)
        self.feed_forward = FeedForward(hp, layer)
        self.post_attention_norm = RmsNorm(hp, f"blk.{layer}.post_attention_norm", hp.n_embd)
        self.post_ffw_norm = RmsNorm(hp, f"blk.{layer}.post_ffw_norm", hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        ops.add(x, self.post_attention_norm(ops, self.attention(ops, x)))
        ops.add(x, self.post_ffw_norm(ops, self.feed_forward(ops, x)))
        return x


class Olmo2(Transformer):
    name = "olmo2"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope, sliding = hp.rope(neox=True), hp.sliding_layers(period=4) if hp.window() else []
        unstretched = Rope(rope.n_rot, rope.freq_base, neox=True)
        layers = {i: hp.heads(i, unstretched if i in sliding else rope) for i in hp.layers}
        return interleaved(layers, sliding, hp.window())

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        return PostNormBlock(hp, layer, self.shape_of(layer))


Olmo2.tiny = Recipe(
    HEADS_OF_64,
    tensors=("output.weight",),
    features={
        "window": Feature(
            "Three layers in four slide, and only the fourth has YaRN.",
            YARN | {"block_count": 4, "attention.sliding_window": 8},
            script="far",
        )
    },
)
