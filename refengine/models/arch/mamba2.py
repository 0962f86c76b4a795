"""Mamba-2: the channels of a head fade together, and those of a group are written and read alike.

Shapes in comments: G groups, N values in a channel's state.
"""

from collections.abc import Collection

import numpy as np

from refengine.errors import ModelError
from refengine.memory.protocol import Layout
from refengine.memory.recurrent.shape import RecurrentShape

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, Linear, Linears, RmsNorm
from ..ops import Activation, UbatchOps
from ..recipe import Feature, Recipe
from .llama import Transformer
from .mamba import TINY_SSM, Convolution, MixerBlock


def _sizes(hp: Hyperparameters) -> tuple[int, int, int]:
    """Channels, groups, and what is convolved: the channels with each group's B and C."""
    n_inner, n_groups = hp.count("ssm.inner_size"), hp.count("ssm.group_count")
    return n_inner, n_groups, n_inner + 2 * n_groups * hp.count("ssm.state_size")


def mamba2_states(hp: Hyperparameters, layers: Collection[int]) -> RecurrentShape:
    n_inner, _, n_convolved = _sizes(hp)
    conv = hp.count("ssm.conv_kernel") - 1, n_convolved
    ssm = hp.count("ssm.state_size"), n_inner
    return RecurrentShape(layers, hp.n_layer, conv, ssm)


class GroupedScan:
    def __init__(self, hp: Hyperparameters, layer: int, has_norm: bool = True) -> None:
        file, name, self.layer = hp.file, f"blk.{layer}.ssm", layer
        self.n_inner, self.n_groups, n_convolved = _sizes(hp)
        n_head, n_inner = hp.count("ssm.time_step_rank"), self.n_inner
        if n_inner % n_head or n_head % self.n_groups:
            raise ModelError(f"{n_inner} channels are not {n_head} heads in {self.n_groups} groups")
        self.input = Linears(file, hp.n_embd, {f"{name}_in": (n_inner, n_convolved, n_head)})
        self.convolution = Convolution(hp, layer, n_convolved)
        self.dt_bias = file.floats(f"{name}_dt.bias", n_head)
        self.a, self.skip = (
            np.repeat(file.floats(f"{name}_{part}", n_head, 1), n_inner // n_head) for part in "ad"
        )
        groups = self.n_groups, n_inner // self.n_groups
        self.norm = RmsNorm(hp, None, groups[1])
        self.norm_weight = file.floats(f"{name}_norm.weight", *groups) if has_norm else None
        self.output = Linear(file, f"{name}_out", n_inner, hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        n_tokens, n_inner = len(x), self.n_inner
        gate, mixed, dt = self.input(ops, x)  # [T, C], [T, C + 2 * G * N] and [T, H]
        mixed = self.convolution(ops, mixed)
        x = ops.copy(mixed[:, :n_inner])
        b_and_c = mixed[:, n_inner:].reshape(n_tokens, 2, self.n_groups, -1)
        b, c = ops.copy(b_and_c[:, 0]), ops.copy(b_and_c[:, 1])  # [T, G, N] each
        ops.add(dt, self.dt_bias)
        dt = ops.copy(dt[..., None].broadcast_to(*dt.shape, n_inner // dt.shape[1]))

        y = ops.scan(self.layer, x, dt.reshape(*x.shape), self.a[None], b, c)  # [T, C]
        ops.mul(x, self.skip)
        ops.add(y, x)
        y = ops.swiglu(gate, y)
        if self.norm_weight is not None:
            y = self.norm(ops, y.reshape(n_tokens, self.n_groups, -1))
            ops.mul(y, self.norm_weight)
        return self.output(ops, y.reshape(n_tokens, -1))


class Mamba2(Transformer):
    name = "mamba2"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return {"recurrent": mamba2_states(hp, hp.layers)}

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        return MixerBlock(hp, layer, GroupedScan(hp, layer))


TINY_MAMBA2 = TINY_SSM | {"ssm.time_step_rank": 4, "ssm.group_count": 2}
Mamba2.tiny = Recipe(
    TINY_MAMBA2,
    features={"one-group": Feature("All heads share B and C.", {"ssm.group_count": 1})},
)
