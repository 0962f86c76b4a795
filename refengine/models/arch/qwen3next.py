"""Qwen3-Next: the layers of Qwen3.5 with experts, but plain RoPE, and heads stored in groups."""

from itertools import accumulate, pairwise

from refengine.kernels.jit import Ints
from refengine.kernels.spec.rope import Rope

from ..hyperparameters import Hyperparameters
from ..layers.basic import Linears
from ..layers.delta_net import DeltaNet
from ..ops import Activation, Ops
from ..recipe import ALL_EXPERTS, Feature, Recipe
from .qwen35moe import TINY_MOE, WIDE_MOE, Qwen35Moe


class GroupedDeltaNet(DeltaNet):
    """A matrix that holds several things lists them for one key head after another."""

    def load_input(self, hp: Hyperparameters, name: str) -> Linears:
        heads = self.heads
        if f"{name}.attn_qkv.weight" in hp.file or f"{name}.attn_gate.weight" in hp.file:
            hp.file.ignore(f"{name}.ssm_in.")
            sizes = {f"{name}.attn_qkv": heads.qkv_width, f"{name}.attn_gate": heads.value_width}
        else:  # an older file
            hp.refuse("a scale for ssm_in", f"{name}.ssm_in.scale" in hp.file)
            sizes = {f"{name}.ssm_in": heads.qkv_width + heads.value_width}
        return Linears(hp.file, hp.n_embd, {**sizes, f"{name}.ssm_ba": 2 * heads.n_value})

    def project(self, ops: Ops, x: Activation) -> list[Activation]:
        n_key, n_value, dim = self.heads
        *qkvz, gates = self.input(ops, x)
        per_key = n_value // n_key
        if len(qkvz) == 1:
            *qkv, z = self.ungroup(ops, qkvz[0], dim, dim, per_key * dim, per_key * dim)
            qkvz = [ops.concatenate(*qkv), z]
        return [*qkvz, *self.ungroup(ops, gates, per_key, per_key)]

    def ungroup(self, ops: Ops, x: Activation, *sizes: int) -> list[Activation]:
        """[T, K * sum(sizes)] -> [T, K * size] for each size"""
        groups, edges = x.reshape(len(x), self.heads.n_key, -1), [0, *accumulate(sizes)]
        return [ops.copy(groups[..., a:b]).reshape(len(x), -1) for a, b in pairwise(edges)]

    def pair_heads(self, value_heads: Ints) -> Ints:
        return value_heads // (self.heads.n_value // self.heads.n_key)


class Qwen3Next(Qwen35Moe):
    name = "qwen3next"
    rolls_back = False
    delta_net = GroupedDeltaNet

    @staticmethod
    def rope(hp: Hyperparameters) -> Rope:
        return hp.rope(neox=True)


Qwen3Next.tiny = Recipe(
    TINY_MOE,
    for_a_rounded_cache=ALL_EXPERTS,
    for_k_quants=WIDE_MOE,
    features={
        "split-projections": Feature(
            "Q, K and V apart from their gate, as in newer files, and an output matrix.",
            tensors=("attn_gate.weight", "output.weight"),
        )
    },
)
