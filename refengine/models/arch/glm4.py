"""GLM-4: Gemma's norms around each half of a block, and RoPE on half of each head."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import FeedForward
from ..recipe import QKV_BIASES, TRANSFORMER, WIDE_HEADS, Feature, Recipe
from .gemma3 import GemmaBlock


class Glm4(Decoder):
    name = "glm4"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=False, sections=hp.sections(required=False))
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = Attention(hp, layer, self.shape_of(layer))
        return GemmaBlock(hp, layer, attention, FeedForward(hp, layer, fused=True))


TINY_GLM = TRANSFORMER | WIDE_HEADS | {"rope.dimension_count": 32}
VISION = Feature(
    "The text of a vision model, with M-RoPE.",
    {"rope.dimension_sections": [4, 4, 4, 4]},
    script="far",
)
Glm4.tiny = Recipe(TINY_GLM, tensors=QKV_BIASES, features={"m-rope": VISION})
