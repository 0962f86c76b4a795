"""Llama 4: three layers in four see only their own chunk. The fourth sees all, and has no RoPE."""

from dataclasses import replace

from refengine.kernels.jit import Floats
from refengine.kernels.spec.kernel_set import Kernels
from refengine.memory.layout import LayerShape, Layout, interleaved
from refengine.memory.window import Window

from .attention import Attention
from .decoder import Block, Decoder, PerToken
from .experts import Experts
from .hyperparameters import Hyperparameters
from .layers import FeedForward, RmsNorm
from .step import Step

CHUNK = 8192  # whatever the file says


class Llama4Attention(Attention):
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        # Maverick, which has 128 experts, does without this norm. Files do not say so.
        self.norm = RmsNorm(hp, None, shape.key_dim) if hp.count("expert_count") != 128 else None

    def prepare(self, ops: Kernels, step: Step, *qkv: Floats) -> tuple[Floats, ...]:
        q, k, v = super().prepare(ops, step, *qkv)
        if not self.shape.rope:
            ops.mul(q, ops.temperatures(step.positions, offset=1, period=CHUNK, rate=0.1))
        elif self.norm:
            q, k = self.norm(ops, q), self.norm(ops, k)
        return q, k, v


class Llama4(Decoder):
    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        hp.refuse("no chunks", hp.get("attention.sliding_window", int, CHUNK) == 0)
        sliding, rope = hp.sliding_layers(4), hp.rope(neox=False, factors=True)
        ropes = rope, replace(rope, freq_base=hp.get("rope.freq_base_swa", float, rope.freq_base))
        layers = {i: hp.heads(i, ropes[i in sliding] if i % 4 < 3 else None) for i in hp.layers}
        return interleaved(layers, sliding, Window("chunked", CHUNK))

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        every = hp.get("interleave_moe_layer_step", int)
        feed_forward: PerToken
        if every > 0 and (layer + 1) % every == 0:
            feed_forward = Experts(hp, layer, n_shared=1, weigh_inputs=True, by_logit=True)
        else:
            feed_forward = FeedForward(hp, layer)
        return Block(hp, layer, Llama4Attention(hp, layer, self.shape_of(layer)), feed_forward)
