"""OpenAI's gpt-oss: attention sinks, a window on every other layer, and experts with biases."""

from functools import partial

from refengine.memory.protocol import Layout
from refengine.memory.window import Window

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..layers.experts import Experts
from ..ops import Ops, Scores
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
from .llama import Attention, Transformer

# Its SwiGLU is clamped, is shaped like a GELU, and adds 1 to what it gates.
oss_swiglu = partial(Ops.clamped_swiglu, limit=7.0, sharpness=1.702, offset=1.0)


class GptOss(Transformer):
    name = "gpt-oss"
    ffn_norm_name = "post_attention_norm"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        window = Window("standard", hp.count("attention.sliding_window"))
        return hp.alternating(hp.rope(neox=True), hp.sliding_layers(period=2), window)

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        sinks = hp.file.floats(f"blk.{layer}.attn_sinks.weight", hp.n_head(layer))
        return Attention(hp, layer, self.shape_of(layer), Scores(sinks=sinks))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        # A softmax over the chosen experts alone is one over all of them, normalized again.
        return Experts(
            hp, layer, activation=oss_swiglu, softmax=True, normalize=True, by_logit=True
        )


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
