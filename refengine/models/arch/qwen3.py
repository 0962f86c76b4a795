"""Qwen3: llama with normed queries and keys, and RoPE's other pairing."""

from refengine.memory.layer_shape import LayerShape

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, RmsNorm
from ..ops import PLAIN_SCORES, Activation, Ops, Scores
from ..recipe import TRANSFORMER, WIDE_HEADS, YARN, Feature, Recipe
from .llama import Attention
from .qwen2 import Qwen2


class NormedAttention(Attention):
    """Each head of Q and K is normed before RoPE."""

    def __init__(
        self, hp: Hyperparameters, layer: int, shape: LayerShape, scores: Scores = PLAIN_SCORES
    ) -> None:
        super().__init__(hp, layer, shape, scores)
        self.q_norm = RmsNorm(hp, f"blk.{layer}.attn_q_norm", shape.key_dim)
        self.k_norm = RmsNorm(hp, f"blk.{layer}.attn_k_norm", shape.key_dim)

    def project(self, ops: Ops, x: Activation) -> tuple[Activation, Activation, Activation]:
        q, k, v = super().project(ops, x)
        return self.q_norm(ops, q), self.k_norm(ops, k), v


class Qwen3(Qwen2):
    name = "qwen3"

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        return NormedAttention(hp, layer, self.shape_of(layer))


Qwen3.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS,
    features={
        "own-output-and-yarn": Feature(
            "An output matrix of its own, and YaRN.", YARN, ("output.weight",), script="prompt"
        )
    },
)
