"""Phi-3 and Phi-4: llama with fused matrices, RoPE's other pairing, and often LongRoPE."""

from dataclasses import replace

from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..recipe import HEADS_OF_64, LONGROPE, Feature, Recipe
from .llama import FeedForward, Transformer


class Phi3(Transformer):
    name = "phi3"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.alike(hp.rope(neox=True, factors=True))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        return FeedForward(hp, layer, fused=True)


Phi3.tiny = Recipe(
    HEADS_OF_64,
    tensors=("attn_qkv.weight",),
    features={
        "short-factors": replace(LONGROPE, context={"n_ctx": 256}),
        "long-factors": replace(LONGROPE, context={"n_ctx": 1024}),
        "partial-rope": Feature("Only some values are rotated.", {"rope.dimension_count": 48}),
    },
)
