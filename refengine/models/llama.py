"""Llama 1 to 3, SmolLM, TinyLlama and their relatives: the plainest transformer."""

from refengine.memory.layout import AttentionShape, Layout

from .attention import Attention
from .decoder import Block, Decoder
from .hyperparameters import Hyperparameters
from .layers import FeedForward


class Llama(Decoder):
    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=False, factors=True)
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        hp.refuse("a mixture of experts", hp.get("expert_count", int, 0))
        return Block(hp, layer, Attention(hp, layer, self.shape_of(layer)), FeedForward(hp, layer))
