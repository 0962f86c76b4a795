"""Qwen3: llama with normed queries and keys, and RoPE's other pairing."""

from refengine.memory.layout import AttentionShape, Layout

from .attention import NormedAttention
from .decoder import Block, Decoder
from .hyperparameters import Hyperparameters
from .layers import FeedForward


class Qwen3(Decoder):
    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=True)
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = NormedAttention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, attention, FeedForward(hp, layer))
