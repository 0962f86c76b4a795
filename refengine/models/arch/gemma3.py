"""Gemma 3: five layers in six see only a sliding window, and have a RoPE of their own."""

import math
from dataclasses import replace

from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.shape import interleaved
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, RmsNorm
from ..ops import Activation, Ops, Scores, UbatchOps
from ..recipe import SLIDING, TRANSFORMER, WIDE_HEADS, Feature, Recipe
from .llama import Block, FeedForward, Transformer
from .qwen3 import NormedAttention


def sliding_rope(hp: Hyperparameters) -> Rope:
    """A window never reaches far, so its positions are not stretched."""
    base = hp.get("rope.freq_base_swa", float, 10000.0)
    return replace(hp.rope(neox=True, sliding=True), freq_base=base, freq_scale=1.0)


class GemmaBlock(Block):
    """Each half is normed on the way out too."""

    def __init__(self, model: Transformer, hp: Hyperparameters, layer: int) -> None:
        super().__init__(model, hp, layer)
        self.post_attention_norm = RmsNorm(hp, f"blk.{layer}.post_attention_norm", hp.n_embd)
        self.post_ffw_norm = RmsNorm(hp, f"blk.{layer}.post_ffw_norm", hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        normed = self.attn_norm(ops, x)
        ops.show(self.layer, attn_norm=normed)
        ops.add(x, self.post_attention_norm(ops, self.mixer(ops, normed)))
        if self.is_last:
            x = ops.only_outputs(x)
        ops.add(x, self.post_ffw_norm(ops, self.per_token(ops, x)))
        return x

    def per_token(self, ops: UbatchOps, x: Activation) -> Activation:
        """Gemma 4 adds its experts here."""
        return self.feed_forward(ops, self.ffn_norm(ops, x))


class Gemma3(Transformer):
    name = "gemma3"
    rounds_to = ("f16",)  # upstream looks GELU up in a table of float16 values
    default_cap = 0.0  # on the logits, if the file gives none

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        sliding = hp.sliding_layers(period=6) if hp.window() else []
        full, local = hp.rope(neox=True), sliding_rope(hp)
        layers = {i: hp.heads(i, full) for i in hp.layers if i not in sliding}
        layers |= {i: hp.heads(i, local, sliding=True) for i in sliding}
        return interleaved(layers, sliding, hp.window())

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        super().__init__(hp, n_vocab)
        self.cap = hp.get("final_logit_softcapping", float, self.default_cap)

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        return GemmaBlock(self, hp, layer)

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        # The 27B model, which has 62 layers, was trained with another scale. Files do not say so.
        scale = math.sqrt(hp.n_head(0) / hp.n_embd) if hp.n_layer == 62 else None
        return NormedAttention(hp, layer, self.shape_of(layer), Scores(scale))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        return FeedForward(hp, layer, activation=Ops.geglu)

    def embed(self, ops: UbatchOps) -> Activation:
        x = super().embed(ops)
        ops.mul(x, math.sqrt(x.shape[1]))
        return x

    def logits(self, ops: Ops, x: Activation) -> Activation:
        logits = super().logits(ops, x)
        if self.cap:
            ops.soft_cap(logits, self.cap)
        return logits


Gemma3.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | SLIDING | {"attention.sliding_window_pattern": 2},
    features={
        "as-released": Feature(
            "One layer in six is dense, and only its RoPE is stretched. Logits are capped.",
            {
                "rope.freq_base_swa": 10000.0,
                "block_count": 6,
                "attention.sliding_window_pattern": 6,
                "rope.scaling.type": "linear",
                "rope.scaling.factor": 8.0,
                "final_logit_softcapping": 3.0,
            },
        ),
        "no-window": Feature(
            "Without a window every layer is dense.", {"attention.sliding_window": 0}
        ),
        "pattern-as-a-list": Feature(
            "The dense layer comes first.",
            {"block_count": 3, "attention.sliding_window_pattern": [False, True, True]},
        ),
        "equal-split-fallback": Feature(
            "Shared cells crowd the window's sub-cache. In order the batch does not fit; "
            "taking turns, it does.",
            script="crowded",
            context={"n_ctx": 1024, "n_ubatch": 192, "n_seq_max": 4}
            | {"kv_unified": True, "swa_full": False},
        ),
    },
)
