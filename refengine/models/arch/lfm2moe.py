"""LFM2 with a mixture of experts in all but its first layers."""

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..layers.experts import Experts, gating
from ..recipe import ALL_EXPERTS, EXPERTS, Recipe
from .lfm2 import Lfm2
from .llama import FeedForward


class Lfm2Moe(Lfm2):
    name = "lfm2moe"
    reads_window = False  # as in upstream

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        if layer < hp.get("leading_dense_block_count", int, 0):
            return FeedForward(hp, layer)
        routing = gating(hp)
        routing.update(normalize=True, scale=1.0)  # whatever the file says
        return Experts(hp, layer, **routing)


Lfm2Moe.tiny = Recipe(
    {**Lfm2.tiny.metadata, **EXPERTS, "leading_dense_block_count": 1, "expert_gating_func": 2},
    tensors=("exp_probs_b.bias",),
    for_a_rounded_cache=ALL_EXPERTS,
)
