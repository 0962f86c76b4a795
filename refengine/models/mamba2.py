"""Mamba-2: the channels of a head fade together, and those of a group are written and read alike.

Shapes in comments: G groups, N values in a channel's state.
"""

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.jit import Floats
from refengine.kernels.spec.kernel_set import Kernels
from refengine.memory.layout import Layout, RecurrentShape

from .decoder import Block, Decoder
from .hyperparameters import Hyperparameters
from .layers import Linear, Linears, RmsNorm
from .mamba import Convolution
from .step import Step


def _sizes(hp: Hyperparameters) -> tuple[int, int, int]:
    """Channels, groups, and what is convolved: the channels with each group's B and C."""
    n_inner, n_groups = hp.count("ssm.inner_size"), hp.count("ssm.group_count")
    return n_inner, n_groups, n_inner + 2 * n_groups * hp.count("ssm.state_size")


class GroupedScan:
    def __init__(self, hp: Hyperparameters, layer: int) -> None:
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
        self.norm = RmsNorm(hp, None, n_inner // self.n_groups)
        self.norm_weight = file.floats(
            f"{name}_norm.weight", self.n_groups, n_inner // self.n_groups
        )
        self.output = Linear(file, f"{name}_out", n_inner, hp.n_embd)

    def __call__(self, ops: Kernels, x: Floats, step: Step) -> Floats:
        n_tokens, n_inner = len(x), self.n_inner
        gate, mixed, dt = self.input(ops, x)  # [T, C], [T, C + 2 * G * N] and [T, H]
        mixed = self.convolution(ops, mixed, step)
        x = ops.copy(mixed[:, :n_inner])
        b, c = (ops.copy(half) for half in np.split(mixed[:, n_inner:], 2, axis=1))
        ops.add(dt, self.dt_bias)
        dt = ops.copy(np.broadcast_to(dt[..., None], (*dt.shape, n_inner // dt.shape[1])))

        groups = n_tokens, self.n_groups, -1
        y = step.scan(
            self.layer, x, dt.reshape(x.shape), self.a[None], b.reshape(groups), c.reshape(groups)
        )
        ops.mul(x, self.skip)
        ops.add(y, x)
        y = self.norm(ops, ops.swiglu(gate, y).reshape(groups))
        ops.mul(y, self.norm_weight)
        return self.output(ops, y.reshape(n_tokens, -1))


class Mamba2(Decoder):
    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        n_inner, _, n_convolved = _sizes(hp)
        recent, summary = (
            (hp.count("ssm.conv_kernel") - 1, n_convolved),
            (hp.count("ssm.state_size"), n_inner),
        )
        return {"recurrent": RecurrentShape(hp.layers, hp.n_layer, recent, summary)}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        return Block(hp, layer, GroupedScan(hp, layer), feed_forward=None)
