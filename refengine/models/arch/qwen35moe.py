"""Qwen3.5 with a mixture of experts, and a shared expert behind a gate, in every layer."""

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, Linear, SideBySide
from ..layers.experts import Experts
from ..ops import Activation, Ops
from ..recipe import ALL_EXPERTS, EXPERTS, WIDE_EXPERTS, Recipe
from .llama import FeedForward
from .qwen35 import SECTIONS, TINY_HYBRID, Qwen35


class SharedExpert(FeedForward):
    def __init__(self, hp: Hyperparameters, layer: int, n_ff: int) -> None:
        super().__init__(hp, layer, n_ff, "_shexp")
        self.gate = Linear(hp.file, f"blk.{layer}.ffn_gate_inp_shexp", hp.n_embd, 1)

    def __call__(self, ops: Ops, x: Activation) -> Activation:
        result = super().__call__(ops, x)
        ops.mul(result, ops.sigmoid(self.gate(ops, x)))
        return result


class Qwen35Moe(Qwen35):
    name = "qwen35moe"

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        n_ff = hp.of_layer("expert_feed_forward_length", layer, default=0, least=0)
        n_ff_shared = hp.of_layer("expert_shared_feed_forward_length", layer, default=0, least=0)
        if not (n_ff and n_ff_shared):  # they then follow from the width of a dense network
            dense = hp.of_layer("feed_forward_length", layer)
            n_ff = n_ff or dense // hp.of_layer("expert_used_count", layer)
            n_ff_shared = n_ff_shared or dense
        experts = Experts(hp, layer, n_ff, softmax=True, normalize=True)
        return SideBySide(experts, SharedExpert(hp, layer, n_ff_shared))


TINY_MOE = TINY_HYBRID | EXPERTS | {"expert_shared_feed_forward_length": 64}
WIDE_MOE = WIDE_EXPERTS | {"expert_shared_feed_forward_length": 256}
Qwen35Moe.tiny = Recipe(
    TINY_MOE | SECTIONS,
    for_a_rounded_cache=ALL_EXPERTS,
    for_k_quants=WIDE_MOE,
    tensors=("ffn_gate_up_exps.weight",),  # qwen3next's tiny model has them apart
)
