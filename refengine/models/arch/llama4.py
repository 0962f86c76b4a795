"""Llama 4: three layers in four see only their own chunk. The fourth sees all, and has no RoPE."""

from refengine.memory.attention.shape import interleaved
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout
from refengine.memory.window import Window

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, RmsNorm
from ..layers.experts import Experts
from ..ops import Activation, Temperature, UbatchOps
from ..recipe import EXPERTS, TRANSFORMER, WIDE_EXPERTS, WIDE_HEADS, Feature, Recipe
from .deepseek2 import with_shared
from .llama import Attention, FeedForward, Transformer

CHUNK = 8192  # whatever the file says


class Llama4Attention(Attention):
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        # Maverick, which has 128 experts, does without this norm. Files do not say so.
        self.norm = RmsNorm(hp, None, shape.key_dim) if hp.count("expert_count") != 128 else None

    def rotate(self, ops: UbatchOps, q: Activation, k: Activation) -> tuple[Activation, Activation]:
        q, k = super().rotate(ops, q, k)
        if not self.shape.rope:
            ops.temper(q, Temperature(period=CHUNK, rate=0.1, offset=1))
        elif self.norm:
            q, k = self.norm(ops, q), self.norm(ops, k)
        return q, k


class Llama4(Transformer):
    name = "llama4"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        hp.refuse("no chunks", hp.get("attention.sliding_window", int, CHUNK) == 0)
        sliding, rope = hp.sliding_layers(period=4), hp.rope(neox=False, factors=True)
        ropes = rope, hp.as_trained(rope)
        layers = {i: hp.heads(i, ropes[i in sliding] if i % 4 < 3 else None) for i in hp.layers}
        return interleaved(layers, sliding, Window("chunked", CHUNK))

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        return Llama4Attention(hp, layer, self.shape_of(layer))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        every = hp.get("interleave_moe_layer_step", int)
        if every <= 0 or (layer + 1) % every:
            return FeedForward(hp, layer)
        experts = Experts(hp, layer, weigh_inputs=True, by_logit=True)
        return with_shared(experts, hp, layer, experts.n_ff)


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
