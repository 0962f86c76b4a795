"""Attention with grouped queries: several query heads share each head of keys and values."""

import math

from refengine.memory.attention.layer_shape import LayerShape

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops, UbatchOps
from .basic import Linear, Linears, RmsNorm


class Attention:
    """An architecture with its own ways overrides `project`, `prepare` or `attend`.

    scale: what multiplies the scores, if not the usual 1 / sqrt(D).
    parts: which of Q, K and V the layer has matrices for.
    """

    def __init__(
        self,
        hp: Hyperparameters,
        layer: int,
        shape: LayerShape,
        scale: float | None = None,
        parts: str = "qkv",
    ) -> None:
        self.layer, self.shape, self.scale = layer, shape, scale or 1 / math.sqrt(shape.key_dim)
        name, n_head, n_head_kv = f"blk.{layer}.attn", hp.n_head(layer), shape.n_head_kv
        self.n_heads = {"q": n_head, "k": n_head_kv, "v": n_head_kv}
        dims = {"q": shape.key_dim, "k": shape.key_dim, "v": shape.value_dim}
        sizes = {f"{name}_{part}": self.n_heads[part] * dims[part] for part in parts}
        fused = {f"{name}_qkv": list(sizes.values())}
        self.qkv = Linears(
            hp.file, hp.n_embd, dict(fused if f"{name}_qkv.weight" in hp.file else sizes)
        )
        self.output = Linear(hp.file, f"{name}_output", n_head * shape.value_dim, hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        q, *kv = self.prepare(ops, *self.project(ops, x))
        for name, part in zip(("Qcur", "Kcur", "Vcur"), (q, *kv), strict=False):
            ops.show(name, self.layer, part)
        if kv:  # some layers have none of their own, and read another's
            ops.store(self.layer, *kv)
        mixed = self.attend(ops, q, x)  # [T, H, D]
        ops.show("kqv_out", self.layer, mixed)
        return self.output(ops, mixed.reshape(len(x), -1))  # [T, E]

    def project(self, ops: Ops, x: Activation) -> list[Activation]:
        """q [T, H, D], then k and v [T, K, D]."""
        products = zip(self.qkv(ops, x), self.n_heads.values(), strict=False)
        return [part.reshape(len(x), n, -1) for part, n in products]

    def attend(self, ops: UbatchOps, q: Activation, x: Activation) -> Activation:
        """x is the layer's input."""
        return ops.attend(self.layer, q, self.scale)

    def prepare(self, ops: UbatchOps, *qkv: Activation) -> tuple[Activation, ...]:
        if self.shape.rope:
            for part in qkv[:2]:  # values carry no position
                ops.rope(part, self.shape.rope)
        return qkv


class NormedAttention(Attention):
    """Each head of Q and K is normed before RoPE."""

    def __init__(
        self, hp: Hyperparameters, layer: int, shape: LayerShape, scale: float | None = None
    ) -> None:
        super().__init__(hp, layer, shape, scale)
        self.q_norm = RmsNorm(hp, f"blk.{layer}.attn_q_norm", shape.key_dim)
        self.k_norm = RmsNorm(hp, f"blk.{layer}.attn_k_norm", shape.key_dim)

    def prepare(self, ops: UbatchOps, *qkv: Activation) -> tuple[Activation, ...]:
        q, k, v = qkv
        return super().prepare(ops, self.q_norm(ops, q), self.k_norm(ops, k), v)
