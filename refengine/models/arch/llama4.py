"""Llama 4: three layers in four see only their own chunk. The fourth sees all, and has no RoPE."""

from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.attention.shape import interleaved
from refengine.memory.attention.window import Window
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder, PerToken
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import FeedForward, RmsNorm
from ..layers.experts import Experts
from ..ops import Activation, UbatchOps
from ..recipe import EXPERTS, TRANSFORMER, WIDE_EXPERTS, WIDE_HEADS, Feature, Recipe

CHUNK = 8192  # whatever the file says


class Llama4Attention(Attention):
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        # Maverick, which has 128 experts, does without this norm. Files do not say so.
        self.norm = RmsNorm(hp, None, shape.key_dim) if hp.count("expert_count") != 128 else None

    def prepare(self, ops: UbatchOps, *qkv: Activation) -> tuple[Activation, ...]:
        q, k, v = super().prepare(ops, *qkv)
        if not self.shape.rope:
            ops.mul(q, ops.temperatures(offset=1, period=CHUNK, rate=0.1))
        elif self.norm:
            q, k = self.norm(ops, q), self.norm(ops, k)
        return q, k, v


class Llama4(Decoder):
    name = "llama4"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        hp.refuse("no chunks", hp.get("attention.sliding_window", int, CHUNK) == 0)
        sliding, rope = hp.sliding_layers(period=4), hp.rope(neox=False, factors=True)
        ropes = rope, hp.as_trained(rope)
        layers = {i: hp.heads(i, ropes[i in sliding] if i % 4 < 3 else None) for i in hp.layers}
        return interleaved(layers, sliding, Window("chunked", CHUNK))

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        every = hp.get("interleave_moe_layer_step", int)
        feed_forward: PerToken
        if every > 0 and (layer + 1) % every == 0:
            feed_forward = Experts(hp, layer, n_shared=1, weigh_inputs=True, by_logit=True)
        else:
            feed_forward = FeedForward(hp, layer)
        attention = Llama4Attention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, feed_forward)


Llama4.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | EXPERTS | {"block_count": 4, "interleave_moe_layer_step": 2},
    start=CHUNK - 12,
    for_a_rounded_cache={"expert_used_count": 8},
    for_k_quants=WIDE_EXPERTS,
    features={
        "maverick": Feature(
            "With 128 experts, queries and keys are not normed.",
            {"expert_count": 128, "expert_used_count": 1},
        ),
        "rope-factors": Feature(
            "RoPE factors, and the temperature of the third chunk.",
            {"rope.freq_base": 500000.0},
            tensors=("rope_freqs.weight",),
            start=2 * CHUNK - 9,
        ),
    },
)
