"""OLMo 2 and 3: a block norms its results and not its inputs. OLMo 3 has a sliding window."""

from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.attention.shape import interleaved
from refengine.memory.protocol import Layout

from ..decoder import Decoder, Layer
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import FeedForward, RmsNorm
from ..ops import Activation, UbatchOps
from ..recipe import HEADS_OF_64, YARN, Feature, Recipe


class WholeNormedAttention(Attention):
    """Q and K are each normed over all their heads together."""

    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        self.norms = [
            RmsNorm(hp, f"blk.{layer}.attn_{part}_norm", self.n_heads[part] * shape.key_dim)
            for part in "qk"
        ]

    def prepare(self, ops: UbatchOps, *qkv: Activation) -> tuple[Activation, ...]:
        q, k = (
            norm(ops, part.reshape(len(part), -1)).reshape(*part.shape)
            for norm, part in zip(self.norms, qkv[:2], strict=True)
        )
        return super().prepare(ops, q, k, qkv[2])


class PostNormBlock:
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        self.attention, self.feed_forward = (
            WholeNormedAttention(hp, layer, shape),
            FeedForward(hp, layer),
        )
        self.post_attention_norm = RmsNorm(hp, f"blk.{layer}.post_attention_norm", hp.n_embd)
        self.post_ffw_norm = RmsNorm(hp, f"blk.{layer}.post_ffw_norm", hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        ops.add(x, self.post_attention_norm(ops, self.attention(ops, x)))
        ops.add(x, self.post_ffw_norm(ops, self.feed_forward(ops, x)))
        return x


class Olmo2(Decoder):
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
