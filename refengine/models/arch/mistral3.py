"""Mistral 3 and Ministral: llama, with queries that sharpen beyond the trained context."""

from dataclasses import replace

from refengine.errors import ModelError
from refengine.kernels.spec.doubles import log
from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.experts import dense_or_experts
from ..ops import Activation, UbatchOps
from ..recipe import TRANSFORMER, WIDE_HEADS, YARN, Feature, Recipe


class TemperedAttention(Attention):
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        self.rate = hp.get("attention.temperature_scale", float, 0.0)
        self.period = hp.count("rope.scaling.original_context_length", hp.count("context_length"))

    def attend(self, ops: UbatchOps, q: Activation, x: Activation) -> Activation:
        if self.rate:
            ops.mul(q, ops.temperatures(offset=0, period=self.period, rate=self.rate))
        return super().attend(ops, q, x)


class Mistral3(Decoder):
    name = "mistral3"
    permuted_heads = True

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

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = TemperedAttention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, dense_or_experts(hp, layer))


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
