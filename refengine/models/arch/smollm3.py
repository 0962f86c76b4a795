"""SmolLM3: llama, but every fourth layer has no RoPE."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import FeedForward
from ..recipe import TRANSFORMER, WIDE_HEADS, Recipe


class SmolLm3(Decoder):
    name = "smollm3"
    permuted_heads = True

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=False)
        layers = {i: hp.heads(i, rope if i % 4 < 3 else None) for i in hp.layers}
        return {"base": AttentionShape(layers)}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = Attention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, FeedForward(hp, layer))


SmolLm3.tiny = Recipe(TRANSFORMER | WIDE_HEADS | {"block_count": 4})
