"""Qwen3 with a mixture of experts in every layer."""

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..layers.experts import Experts
from ..recipe import EXPERTS, TRANSFORMER, WIDE_EXPERTS, WIDE_HEADS, Recipe
from .qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    name = "qwen3moe"

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        return Experts(hp, layer, softmax=True, normalize=True)


Qwen3Moe.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | EXPERTS,
    for_a_rounded_cache={"expert_used_count": 8},
    for_k_quants=WIDE_EXPERTS,
)
