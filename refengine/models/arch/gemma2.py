"""Gemma 2: every other layer has a sliding window, and both scores and logits are capped."""

import math

from refengine.memory.protocol import Layout
from refengine.memory.window import Window

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..ops import Scores
from ..recipe import TRANSFORMER, WIDE_HEADS, Recipe
from .gemma3 import Gemma3
from .llama import Attention


class Gemma2(Gemma3):
    name = "gemma2"
    default_cap = 30.0

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        window = Window("standard", hp.count("attention.sliding_window", 4096))
        return hp.alternating(hp.rope(neox=True), hp.sliding_layers(period=2), window)

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        # The 27B model, which has 46 layers, was trained with another scale. Files do not say so.
        scale = 1 / math.sqrt(hp.n_embd // hp.n_head(0)) if hp.n_layer == 46 else None
        cap = hp.get("attn_logit_softcapping", float, 50.0)
        return Attention(hp, layer, self.shape_of(layer), Scores(scale, cap=cap))


Gemma2.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | {"attention.sliding_window": 16, "attn_logit_softcapping": 1.5}
)
