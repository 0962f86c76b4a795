"""SmolLM3: llama, but every fourth layer has no RoPE."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..recipe import TRANSFORMER, WIDE_HEADS, Recipe
from .llama import Transformer


class SmolLm3(Transformer):
    name = "smollm3"
    permuted_heads = True

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=False)
        layers = {i: hp.heads(i, rope if i % 4 < 3 else None) for i in hp.layers}
        return {"base": AttentionShape(layers)}


SmolLm3.tiny = Recipe(TRANSFORMER | WIDE_HEADS | {"block_count": 4})
