"""Mistral 3 and Ministral: llama, with queries that sharpen beyond the trained context."""

from dataclasses import replace

from refengine.errors import ModelError
from refengine.kernels.spec.doubles import log
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..ops import Scores, Temperature
from ..recipe import TRANSFORMER, WIDE_HEADS, YARN, Feature, Recipe
from .llama import Attention, Llama


class Mistral3(Llama):
    name = "mistral3"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=False, factors=True)
        if rope.yarn_context:
            given = hp.overrides
            fast = given.yarn_beta_fast or hp.get(
                "rope.scaling.yarn_beta_fast", float, rope.beta_fast
            )
            slow = given.yarn_beta_slow or hp.get(
                "rope.scaling.yarn_beta_slow", float, rope.beta_slow
            )
            rate = hp.get("rope.scaling.yarn_log_multiplier", float, 0.0)
            if min(fast, slow) <= 0 or rate < 0:
                raise ModelError("YaRN's betas must be positive, and its multiplier not negative")
            own_gain = 1 + 0.1 * rate * log(1 / rope.freq_scale)
            rope = replace(
                rope, beta_fast=fast, beta_slow=slow, attn_factor=rope.attn_factor / own_gain
            )
        return hp.alike(rope)

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        rate = hp.get("attention.temperature_scale", float, 0.0)
        period = hp.count("rope.scaling.original_context_length", hp.count("context_length"))
        scores = Scores(temperature=Temperature(period, rate) if rate else None)
        return Attention(hp, layer, self.shape_of(layer), scores)


Mistral3.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS,
    features={
        "as-released": Feature(
            "YaRN with its own ramp and gain, and a temperature.",
            YARN
            | {"rope.scaling.yarn_beta_fast": 16.0, "rope.scaling.yarn_beta_slow": 2.0}
            | {"rope.scaling.yarn_log_multiplier": 0.7, "attention.temperature_scale": 0.3},
            script="far",
        )
    },
)
