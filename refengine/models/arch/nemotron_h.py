"""Nemotron-H: a layer is one of Mamba-2, attention without RoPE, or a feed-forward network."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, SideBySide, UngatedFeedForward
from ..layers.experts import SIGMOID, Experts, gating
from ..ops import Ops
from ..recipe import ALL_EXPERTS, EXPERTS, TRANSFORMER, WIDE_HEADS, Recipe
from .llama import Transformer
from .mamba import MixerBlock
from .mamba2 import TINY_MAMBA2, GroupedScan, mamba2_states


def _n_ff(hp: Hyperparameters, layer: int) -> int:
    return hp.of_layer("feed_forward_length", layer, least=0)


class NemotronH(Transformer):
    name = "nemotron_h"
    rolls_back = True

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        mixing = [layer for layer in hp.layers if not _n_ff(hp, layer)]
        recurrent = [layer for layer in hp.without_keys() if layer in mixing]
        layers = {i: hp.heads(i, rope=None) for i in mixing if i not in recurrent}
        return {"base": AttentionShape(layers), "recurrent": mamba2_states(hp, recurrent)}

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        if f"{self.name}.{hp.rms_epsilon_key}" not in hp.file.metadata:  # as newer files have it
            hp.rms_epsilon_key = "attention.layer_norm_epsilon"
        super().__init__(hp, n_vocab)

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        only = self.feed_forward if _n_ff(hp, layer) else self.mixer
        return MixerBlock(hp, layer, only(hp, layer))

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        if layer in self.layout["recurrent"].layers:
            return GroupedScan(hp, layer)
        return super().mixer(hp, layer)

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        if not hp.get("expert_count", int, 0):
            return UngatedFeedForward(hp, layer, Ops.squared_relu)
        routing = gating(hp, default=SIGMOID)
        routing.update(softmax=False, sqrt_softplus=False)  # whatever the file says
        n_ff = hp.count("expert_shared_feed_forward_length")
        experts = Experts(hp, layer, activation=Ops.squared_relu, gated=False, **routing)
        return SideBySide(experts, UngatedFeedForward(hp, layer, Ops.squared_relu, n_ff, "_shexp"))


class NemotronHMoe(NemotronH):
    name = "nemotron_h_moe"


NemotronH.tiny = Recipe(
    TRANSFORMER
    | WIDE_HEADS
    | TINY_MAMBA2
    | {
        "block_count": 3,
        "attention.head_count_kv": [0, 2, 0],
        "feed_forward_length": [0, 0, 96],
    }
    | {"attention.layer_norm_epsilon": 1e-5},
)
NemotronHMoe.tiny = Recipe(
    {**NemotronH.tiny.metadata, **EXPERTS, "expert_shared_feed_forward_length": 64}
    | {"expert_weights_norm": True, "expert_weights_scale": 2.5},
    tensors=("exp_probs_b.bias",),
    for_a_rounded_cache=ALL_EXPERTS,
)
