"""Phi-3 and Phi-4: llama with fused matrices, RoPE's other pairing, and often LongRoPE."""

from dataclasses import replace

from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import FeedForward
from ..recipe import HEADS_OF_64, LONGROPE, Feature, Recipe


class Phi3(Decoder):
    name = "phi3"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.alike(hp.rope(neox=True, factors=True))

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = Attention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, FeedForward(hp, layer, fused=True))


Phi3.tiny = Recipe(
    HEADS_OF_64,
    tensors=("attn_qkv.weight",),
    features={
        "short-factors": replace(LONGROPE, context={"n_ctx": 256}),
        "long-factors": replace(LONGROPE, context={"n_ctx": 1024}),
        "partial-rope": Feature("Only some values are rotated.", {"rope.dimension_count": 48}),
    },
)
