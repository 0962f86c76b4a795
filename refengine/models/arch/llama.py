"""Llama 1 to 3, SmolLM, TinyLlama and their relatives: the plainest transformer."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import FeedForward
from ..recipe import TRANSFORMER, WIDE_HEADS, Recipe


class Llama(Decoder):
    name = "llama"
    tiny = Recipe(TRANSFORMER, for_a_rounded_cache=WIDE_HEADS)
    permuted_heads = True

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=False, factors=True)
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        hp.refuse("a mixture of experts", hp.get("expert_count", int, 0))
        attention = Attention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, FeedForward(hp, layer))
