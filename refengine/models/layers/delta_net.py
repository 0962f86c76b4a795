"""Gated DeltaNet: linear attention, in which a matrix of fixed size stands in for the KV cache.

kernels/spec/delta_rule.py has the rule. Shapes in comments: K heads of queries and keys, and H
heads of values, all of D values.
"""

import math
from typing import NamedTuple

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.jit import Ints
from refengine.memory.recurrent.shape import RecurrentShape

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops, UbatchOps
from .basic import Linear, Linears, RmsNorm, joined_or_apart, read_taps


class Heads(NamedTuple):
    n_key: int
    n_value: int
    dim: int

    @classmethod
    def of(cls, hp: Hyperparameters) -> "Heads":
        heads = cls(
            hp.count("ssm.group_count"), hp.count("ssm.time_step_rank"), hp.count("ssm.state_size")
        )
        n_inner = hp.count("ssm.inner_size")
        if heads.n_value % heads.n_key or n_inner != heads.value_width:
            raise ModelError(
                f"{n_inner} channels are not {heads.n_value} heads of {heads.dim} that share "
                f"{heads.n_key} key heads"
            )
        return heads

    @property
    def value_width(self) -> int:
        return self.n_value * self.dim

    @property
    def qkv_width(self) -> int:
        return 2 * self.n_key * self.dim + self.value_width


def delta_net_memory(hp: Hyperparameters) -> RecurrentShape:
    """The file flags its DeltaNet layers, or gives a period that ends with one of attention."""
    if f"{hp.architecture}.attention.recurrent_layers" in hp.file.metadata:
        layers = [i for i in hp.layers if hp.of_layer("attention.recurrent_layers", i, least=0)]
    else:
        period = hp.count("full_attention_interval", 4)
        layers = [i for i in hp.layers if (i + 1) % period]
    heads = Heads.of(hp)
    conv = hp.count("ssm.conv_kernel") - 1, heads.qkv_width
    return RecurrentShape(layers, hp.n_layer, conv, ssm=(heads.dim, heads.value_width))


class DeltaNet:
    """An architecture whose file orders things in its own way overrides the small methods."""

    def __init__(self, hp: Hyperparameters, layer: int) -> None:
        file, name, self.layer = hp.file, f"blk.{layer}", layer
        self.heads = heads = Heads.of(hp)
        self.input = self.load_input(hp, name)
        n_taps = hp.count("ssm.conv_kernel")
        self.taps = read_taps(hp, f"{name}.ssm_conv1d", heads.qkv_width, n_taps)
        self.dt_bias = file.floats(f"{name}.ssm_dt.bias", heads.n_value)
        self.a = file.floats(f"{name}.ssm_a", heads.n_value)
        self.norm = RmsNorm(hp, f"{name}.ssm_norm", heads.dim)
        self.output = Linear(file, f"{name}.ssm_out", heads.value_width, hp.n_embd)
        self.key_heads = self.pair_heads(np.arange(heads.n_value, dtype=np.int32))
        # Keys get a length of 1, and queries of 1 / sqrt(D). An RMS norm alone gives sqrt(D).
        self.k_weight = np.full(heads.dim, 1 / math.sqrt(heads.dim), np.float32)
        self.q_weight = np.full(heads.dim, 1 / heads.dim, np.float32)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        n_tokens, (n_key, n_value, dim) = len(x), self.heads
        qkv, z, beta, alpha = self.project(ops, x)  # [T, (2 K + H) D], [T, H D], [T, H], [T, H]
        qkv = ops.convolve(self.layer, qkv, self.taps)
        ops.mul(qkv, ops.sigmoid(qkv))  # SiLU
        qkv, eps = qkv.reshape(n_tokens, -1, dim), self.norm.eps / dim
        q = ops.rms_norm(ops.copy(qkv[:, :n_key]), self.q_weight, eps)  # [T, K, D]
        k = ops.rms_norm(ops.copy(qkv[:, n_key : 2 * n_key]), self.k_weight, eps)
        v = ops.copy(qkv[:, 2 * n_key :]).reshape(n_tokens, -1)
        ops.add(alpha, self.dt_bias)

        y = ops.delta_rule(self.layer, q, k, v, self.key_heads, alpha, beta, self.a)  # [T, H D]
        y = self.norm(ops, y.reshape(n_tokens, n_value, dim)).reshape(n_tokens, -1)
        return self.output(ops, self.gate(ops, z, y))

    def load_input(self, hp: Hyperparameters, name: str) -> Linears:
        heads = self.heads
        qkvz = {f"{name}.attn_qkv": heads.qkv_width, f"{name}.attn_gate": heads.value_width}
        gates = {f"{name}.ssm_beta": heads.n_value, f"{name}.ssm_alpha": heads.n_value}
        first = joined_or_apart(hp, f"{name}.attn_qkv_gate", qkvz)
        second = joined_or_apart(hp, f"{name}.ssm_beta_alpha", gates)
        return Linears(hp.file, hp.n_embd, {**first, **second})

    def project(self, ops: Ops, x: Activation) -> list[Activation]:
        return self.input(ops, x)

    def pair_heads(self, value_heads: Ints) -> Ints:
        """The key head of each value head. The converter has them take turns."""
        return value_heads % self.heads.n_key

    def gate(self, ops: Ops, z: Activation, y: Activation) -> Activation:
        return ops.swiglu(z, y)
