"""Mamba: no attention. Each channel has a short convolution and a small state that fades.

Shapes in comments: N values in a channel's state.
"""

import numpy as np

from refengine.memory.protocol import Layout
from refengine.memory.recurrent.shape import RecurrentShape

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, Linear, Linears, RmsNorm, read_taps
from ..ops import Activation, UbatchOps
from ..recipe import COMMON, Feature, Recipe
from .llama import Transformer


class Convolution:
    def __init__(self, hp: Hyperparameters, layer: int, n_channels: int) -> None:
        self.layer, name = layer, f"blk.{layer}.ssm_conv1d"
        self.taps = read_taps(hp, name, n_channels, hp.count("ssm.conv_kernel"))
        self.bias = hp.file.floats(f"{name}.bias", n_channels)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        x = ops.convolve(self.layer, x, self.taps)
        ops.add(x, self.bias)
        ops.mul(x, ops.sigmoid(x))  # SiLU
        return x


class SelectiveScan:
    def __init__(self, hp: Hyperparameters, layer: int) -> None:
        file, name, self.layer = hp.file, f"blk.{layer}.ssm", layer
        n_inner, n_state = hp.count("ssm.inner_size"), hp.count("ssm.state_size")
        sizes = hp.count("ssm.time_step_rank"), n_state, n_state
        self.input = Linears(file, hp.n_embd, {f"{name}_in": (n_inner, n_inner)})
        self.convolution = Convolution(hp, layer, n_inner)
        self.selection = Linears(file, n_inner, {f"{name}_x": sizes})
        self.dt = Linear(file, f"{name}_dt", sizes[0], n_inner)
        has_norms = hp.get("ssm.dt_b_c_rms", bool, False)  # Falcon Mamba does
        self.norms = [RmsNorm(hp, None, size) for size in sizes] if has_norms else []
        self.a = np.ascontiguousarray(file.floats(f"{name}_a", n_inner, n_state).T)
        self.skip = file.floats(f"{name}_d", n_inner)
        self.output = Linear(file, f"{name}_out", n_inner, hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        x, gate = self.input(ops, x)  # [T, C] each
        x = self.convolution(ops, x)
        parts = self.selection(ops, x)
        for i, norm in enumerate(self.norms):
            parts[i] = norm(ops, parts[i])
        dt, b, c = parts  # [T, rank], [T, N] and [T, N]
        y = ops.scan(self.layer, x, self.dt(ops, dt), self.a, b[:, None], c[:, None])  # [T, C]
        ops.mul(x, self.skip)
        ops.add(y, x)
        return self.output(ops, ops.swiglu(gate, y))


class MixerBlock:
    """The first half of a transformer's block, with no feed-forward network after it."""

    def __init__(self, hp: Hyperparameters, layer: int, mixer: Layer) -> None:
        self.layer, self.is_last, self.mixer = layer, layer == hp.n_layer - 1, mixer
        self.norm = RmsNorm(hp, f"blk.{layer}.attn_norm", hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        normed = self.norm(ops, x)
        ops.show(self.layer, attn_norm=normed)
        ops.add(x, self.mixer(ops, normed))
        return ops.only_outputs(x) if self.is_last else x


class Mamba(Transformer):
    name = "mamba"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        n_inner = hp.count("ssm.inner_size")
        conv = hp.count("ssm.conv_kernel") - 1, n_inner
        ssm = hp.count("ssm.state_size"), n_inner
        return {"recurrent": RecurrentShape(hp.layers, hp.n_layer, conv, ssm)}

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        return MixerBlock(hp, layer, SelectiveScan(hp, layer))


TINY_SSM = COMMON | {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16}
Mamba.tiny = Recipe(
    TINY_SSM | {"ssm.time_step_rank": 8},
    tensors=("ssm_dt.bias",),
    features={"falcon": Feature("The time step, B and C are normed.", {"ssm.dt_b_c_rms": True})},
)
