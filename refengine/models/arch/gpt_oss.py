"""OpenAI's gpt-oss: attention sinks, a window on every other layer, and experts with biases."""

from functools import partial
from typing import Any

from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.attention.window import Window
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.experts import Experts
from ..ops import Activation, Ops, UbatchOps
from ..recipe import (
    ALL_EXPERTS,
    EXPERTS,
    QKV_BIASES,
    SLIDING,
    TRANSFORMER,
    WIDE_HEADS,
    YARN,
    Feature,
    Recipe,
)

# Its SwiGLU is clamped, is shaped like a GELU, and adds 1 to what it gates.
oss_swiglu = partial(Ops.clamped_swiglu, limit=7.0, sharpness=1.702, offset=1.0)


class AttentionWithSinks(Attention):
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        super().__init__(hp, layer, shape)
        self.sinks = hp.file.floats(f"blk.{layer}.attn_sinks.weight", hp.n_head(layer))

    def attend(self, ops: UbatchOps, q: Activation, x: Activation) -> Activation:
        return ops.attend(self.layer, q, self.scale, sinks=self.sinks)


class GptOss(Decoder):
    name = "gpt-oss"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        window = Window("standard", hp.count("attention.sliding_window"))
        return hp.alternating(hp.rope(neox=True), hp.sliding_layers(period=2), window)

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = AttentionWithSinks(hp, layer, self.shape_of(layer))
        # A softmax over the chosen experts alone is one over all of them, normalized again.
        routing: dict[str, Any] = {"softmax": True, "normalize": True, "by_logit": True}
        experts = Experts(hp, layer, activation=oss_swiglu, **routing)
        return Block(hp, layer, self.norm, attention, experts, "post_attention_norm")


GptOss.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | SLIDING | EXPERTS,
    tensors=(
        *QKV_BIASES,
        *(f"ffn_{part}.bias" for part in ("gate_inp", "gate_exps", "up_exps", "down_exps")),
        "attn_output.bias",
        "output.weight",
    ),
    for_a_rounded_cache=ALL_EXPERTS,
    features={"yarn": Feature("YaRN, on the sliding layers too.", YARN, script="far")},
)
