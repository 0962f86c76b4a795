"""IBM's Granite: llama with constant factors on embeddings, scores, residuals and logits."""

import numpy as np

from refengine.kernels.spec.rope import Rope
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..layers.experts import Experts
from ..ops import Activation, Ops, Scores, UbatchOps
from ..recipe import ALL_EXPERTS, MIXTRAL, TRANSFORMER, WIDE_HEADS, Feature, Recipe
from .deepseek2 import with_shared
from .llama import Attention, Block, Llama


def granite_rope(hp: Hyperparameters) -> Rope | None:
    """Files say that they have no RoPE by this otherwise unused key."""
    rope = hp.rope(neox=False, factors=True)
    return rope if hp.get("rope.scaling.finetuned", bool, True) else None


def scaled(part: Layer, factor: float) -> Layer:
    def run(ops: UbatchOps, x: Activation) -> Activation:
        result = part(ops, x)
        ops.mul(result, factor)
        return result

    return part if factor == 1 else run


class Granite(Llama):
    name = "granite"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.plain(granite_rope(hp))

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        # A vision model adds embeddings at later layers. In text all but number 0 are zero.
        added = hp.file.metadata.get(f"{self.name}.deepstack_mapping", [])
        hp.refuse("its embeddings added again at a later layer", 0 in np.ravel(added)[1:])
        super().__init__(hp, n_vocab)
        # In these files a factor of 0 is no factor.
        self.embedding_scale = hp.get("embedding_scale", float, 0.0) or 1.0
        self.logit_scale = hp.get("logit_scale", float, 0.0) or 1.0

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        scale = hp.get("attention.scale", float, 0.0) or None
        return Attention(hp, layer, self.shape_of(layer), Scores(scale))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        part = super().feed_forward(hp, layer)
        n_ff = hp.get("expert_shared_feed_forward_length", int, 0)
        return with_shared(part, hp, layer, n_ff) if isinstance(part, Experts) else part

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        block, factor = Block(self, hp, layer), hp.get("residual_scale", float, 0.0) or 1.0
        block.mixer = scaled(block.mixer, factor)
        block.feed_forward = scaled(block.feed_forward, factor)
        return block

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
        return hp.plain(hp.rope(neox=False, factors=True))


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
