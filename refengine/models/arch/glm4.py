"""GLM-4: Gemma's norms around each half of a block, and RoPE on half of each head."""

from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..recipe import QKV_BIASES, TRANSFORMER, WIDE_HEADS, Feature, Recipe
from .gemma3 import GemmaBlock
from .llama import FeedForward, Transformer


class Glm4(Transformer):
    name = "glm4"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.plain(hp.rope(neox=False, sections=hp.sections(required=False)))

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        return GemmaBlock(self, hp, layer)

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        return FeedForward(hp, layer, fused=True)


TINY_GLM = TRANSFORMER | WIDE_HEADS | {"rope.dimension_count": 32}
VISION = Feature(
    "The text of a vision model, with M-RoPE.",
    {"rope.dimension_sections": [4, 4, 4, 4]},
    script="far",
)
Glm4.tiny = Recipe(TINY_GLM, tensors=QKV_BIASES, features={"m-rope": VISION})
