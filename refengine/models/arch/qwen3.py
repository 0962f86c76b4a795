"""Qwen3: llama with normed queries and keys, and RoPE's other pairing."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import NormedAttention
from ..layers.basic import FeedForward
from ..recipe import TRANSFORMER, WIDE_HEADS, YARN, Feature, Recipe


class Qwen3(Decoder):
    name = "qwen3"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=True)
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = NormedAttention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, FeedForward(hp, layer))


Qwen3.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS,
    features={
        "own-output-and-yarn": Feature(
            "An output matrix of its own, and YaRN.", YARN, ("output.weight",), script="prompt"
        )
    },
)
