"""Qwen3 with a mixture of experts in every layer."""

from ..decoder import Block
from ..hyperparameters import Hyperparameters
from ..layers.attention import NormedAttention
from ..layers.experts import Experts
from ..recipe import EXPERTS, TRANSFORMER, WIDE_EXPERTS, WIDE_HEADS, Recipe
from .qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    name = "qwen3moe"

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = NormedAttention(hp, layer, self.shape_of(layer))
        experts = Experts(hp, layer, softmax=True, normalize=True)
        return Block(hp, layer, self.norm, attention, experts)


Qwen3Moe.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | EXPERTS,
    for_a_rounded_cache={"expert_used_count": 8},
    for_k_quants=WIDE_EXPERTS,
)
