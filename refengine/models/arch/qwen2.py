"""Qwen2 and Qwen2.5: llama with biases on Q, K and V, and RoPE's other pairing."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import FeedForward
from ..recipe import TRANSFORMER, Recipe


class Qwen2(Decoder):
    name = "qwen2"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=True)
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = Attention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, FeedForward(hp, layer))


TINY = TRANSFORMER | {"embedding_length": 256}  # for heads of 64
Qwen2.tiny = Recipe(TINY, tensors=("attn_q.bias", "attn_k.bias", "attn_v.bias"))
