"""IBM's Granite: llama with constant factors on embeddings, scores, residuals and logits."""

import numpy as np

from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder, Mixer
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.experts import dense_or_experts
from ..ops import Activation, Ops, UbatchOps
from ..recipe import ALL_EXPERTS, MIXTRAL, TRANSFORMER, WIDE_HEADS, Feature, Recipe


def granite_rope(hp: Hyperparameters) -> Rope | None:
    """Files say that they have no RoPE by this otherwise unused key."""
    rope = hp.rope(neox=False, factors=True)
    return rope if hp.get("rope.scaling.finetuned", bool, True) else None


class Granite(Decoder):
    name = "granite"
    permuted_heads = True

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = granite_rope(hp)
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        # A vision model adds embeddings at later layers. In text all but number 0 are zero.
        added = hp.file.metadata.get(f"{self.name}.deepstack_mapping", [])
        hp.refuse("its embeddings added again at a later layer", 0 in np.ravel(added)[1:])
        super().__init__(hp, n_vocab)
        # In these files a factor of 0 is no factor.
        self.embedding_scale = hp.get("embedding_scale", float, 0.0) or 1.0
        self.logit_scale = hp.get("logit_scale", float, 0.0) or 1.0

    def mixer(self, hp: Hyperparameters, layer: int) -> Mixer:
        return Attention(hp, layer, self.shape_of(layer), hp.get("attention.scale", float, 0.0))

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        n_ff_shared = hp.get("expert_shared_feed_forward_length", int, 0)
        parts = self.mixer(hp, layer), dense_or_experts(hp, layer, n_ff_shared)
        scale = hp.get("residual_scale", float, 0.0) or 1.0
        return Block(hp, layer, self.norm, *parts, residual_scale=scale)

    def embed(self, ops: UbatchOps) -> Activation:
        x = super().embed(ops)
        ops.mul(x, self.embedding_scale)
        return x

    def logits(self, ops: Ops, x: Activation) -> Activation:
        logits = super().logits(ops, x)
        ops.mul(logits, 1 / self.logit_scale)
        return logits


class GraniteMoe(Granite):
    name = "granitemoe"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=False, factors=True)
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}


TINY_SCALES = {
    "embedding_scale": 3.0,
    "attention.scale": 0.07,
    "residual_scale": 0.6,
    "logit_scale": 4.0,
}
Granite.tiny = Recipe(TRANSFORMER | WIDE_HEADS | TINY_SCALES)
GraniteMoe.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | TINY_SCALES | MIXTRAL | {"expert_shared_feed_forward_length": 64},
    for_a_rounded_cache=ALL_EXPERTS,
    features={
        "always-rope": Feature(
            "Unlike its relatives, it ignores the key that turns RoPE off.",
            {"rope.scaling.finetuned": False},
        )
    },
)
