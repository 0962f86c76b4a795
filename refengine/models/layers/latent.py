"""Multi-head latent attention (MLA), and the indexer that makes it sparse (DSA).

Every head's key and value are linear in one short vector, the *latent*, so the cache keeps only
that. The matrices that would expand it are applied to the query and to the result instead. RoPE
does not commute with them, so a few values of each query and one shared key carry the position.

Shapes in comments: L latent size, R values that RoPE rotates, N values that it does not.
"""

import math
from dataclasses import replace

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.formats import Tensor
from refengine.kernels.spec.rope import Rope
from refengine.memory.layer_shape import LayerShape

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops, Scores, Selection, Temperature, UbatchOps
from .basic import LayerNorm, Linear, Linears, RmsNorm, read_stack


def latent_shape(hp: Hyperparameters, rope: Rope, suffix: str = "") -> LayerShape:
    rank = hp.count(f"attention.kv_lora_rank{suffix}")
    return LayerShape(1, rank + rope.n_rot, rank, replace(rope, offset=rank), "latent")


def indexer_shape(hp: Hyperparameters, rope: Rope) -> LayerShape:
    dim = hp.count("attention.indexer.key_length")
    if dim < max(64, rope.n_rot) or dim & (dim - 1):
        raise ModelError(f"the indexer's head must be a power of two from 64 up, not {dim}")
    return LayerShape(1, dim, 0, replace(rope, neox=True), "indexer")


class Indexer:
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        file, name, dim = hp.file, f"blk.{layer}.indexer", shape.key_dim
        self.layer, self.rope, self.top_k = layer, shape.rope, hp.count("attention.indexer.top_k")
        n_head, rank = hp.count("attention.indexer.head_count"), hp.count("attention.q_lora_rank")
        self.q = Linear(file, f"{name}.attn_q_b", rank, n_head * dim)
        self.k_weights = Linears(file, hp.n_embd, {f"{name}.attn_k": dim, f"{name}.proj": n_head})
        self.k_norm = LayerNorm(hp, f"{name}.k_norm", dim, eps=1e-6)
        self.scale = 1 / math.sqrt(dim * n_head)

    def __call__(self, ops: UbatchOps, x: Activation, low_rank_q: Activation) -> Selection:
        assert self.rope
        k, weights = self.k_weights(ops, x)  # [T, D] and [T, heads]
        k = self.k_norm(ops, k)[:, None]
        q = self.q(ops, low_rank_q).reshape(*weights.shape, -1)  # [T, heads, D]
        ops.rope(q, self.rope)
        ops.rope(k, self.rope)
        ops.mul(weights, self.scale)
        return ops.select(self.layer, q, k, weights, self.top_k)


class Query:
    """In the larger models the query too is made by way of a short vector."""

    def __init__(self, hp: Hyperparameters, layer: int, n_out: int) -> None:
        name, rank = f"blk.{layer}.attn_q", hp.get("attention.q_lora_rank", int, 0)
        self.is_low_rank = rank > 0
        if self.is_low_rank:
            self.down = Linear(hp.file, f"{name}_a", hp.n_embd, rank)
            self.norm = RmsNorm(hp, f"{name}_a_norm", rank)
            self.up = Linear(hp.file, f"{name}_b", rank, n_out)
        else:
            self.up = Linear(hp.file, name, hp.n_embd, n_out)

    def __call__(self, ops: Ops, x: Activation) -> tuple[Activation, Activation]:
        """The query, and the vector that it was made from."""
        short = self.norm(ops, self.down(ops, x)) if self.is_low_rank else x
        return self.up(ops, short), short


class LatentAttention:
    """An architecture can override `finish_key` and `finish_heads`."""

    def __init__(
        self,
        hp: Hyperparameters,
        layer: int,
        shape: LayerShape,
        sharpness: float = 1.0,
        indexer: Indexer | None = None,
        suffix: str = "",
        temperature: Temperature | None = None,
    ) -> None:
        assert shape.rope
        file, name, self.layer, self.rope = hp.file, f"blk.{layer}.attn", layer, shape.rope
        self.n_head, self.indexer, rank = hp.n_head(layer), indexer, shape.value_dim
        key_dim = hp.count(f"attention.key_length_mla{suffix}")
        value_dim = hp.count(f"attention.value_length_mla{suffix}")
        self.n_plain = key_dim - self.rope.n_rot
        self.scores = Scores(sharpness / math.sqrt(key_dim), temperature)
        if self.n_plain < 1:
            raise ModelError(f"RoPE's {self.rope.n_rot} values fill a head of {key_dim}")

        self.q = Query(hp, layer, self.n_head * key_dim)
        self.kv = Linears(file, hp.n_embd, {f"{name}_kv_a_mqa": (rank, self.rope.n_rot)})
        self.kv_norm = RmsNorm(hp, f"{name}_kv_a_norm", rank)
        self.into_latent = read_stack(file, f"{name}_k_b", self.n_head, self.n_plain, rank)
        self.out_of_latent = read_stack(file, f"{name}_v_b", self.n_head, rank, value_dim)
        self.output = Linear(file, f"{name}_output", self.n_head * value_dim, hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        q, q_input = self.q(ops, x)
        q = q.reshape(len(x), self.n_head, -1)  # [T, H, N + R]
        absorbed = self._by_head(ops, ops.copy(q[..., : self.n_plain]), self.into_latent)
        q = ops.concatenate(absorbed, q[..., self.n_plain :])  # [T, H, L + R]

        latent, k_rope = self.kv(ops, x)  # [T, L] and [T, R]
        row = ops.concatenate(self.kv_norm(ops, latent), self.finish_key(ops, k_rope))[:, None]
        ops.rope(q, self.rope)
        ops.rope(row, self.rope)
        ops.show(self.layer, Qcur=q, Kcur=row)
        ops.store(self.layer, row)

        only = self.indexer(ops, x, q_input) if self.indexer else None
        mixed = ops.attend(self.layer, q, self.scores, only)  # [T, H, L]
        heads = self._by_head(ops, mixed, self.out_of_latent)  # [T, H, D]
        ops.show(self.layer, kqv_out=heads)
        return self.output(ops, self.finish_heads(ops, heads, x).reshape(len(x), -1))

    def _by_head(self, ops: Ops, x: Activation, matrices: list[Tensor]) -> Activation:
        heads = np.tile(np.arange(self.n_head, dtype=np.int32), len(x))
        (result,) = ops.matmul_each(x.reshape(len(heads), -1), [(m,) for m in matrices], heads)
        return result.reshape(len(x), self.n_head, -1)

    def finish_key(self, ops: Ops, k_rope: Activation) -> Activation:
        return k_rope

    def finish_heads(self, ops: Ops, heads: Activation, x: Activation) -> Activation:
        return heads
