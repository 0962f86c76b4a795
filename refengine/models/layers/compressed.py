"""DeepSeek V4's attention: over a window of tokens, and over blocks that sum up all before it.

All heads share one row for a token or a block, and that row is both the key and the value.
Shapes in comments: G groups of heads, R the rank of the query or of a group's output.
"""

import math

from refengine.errors import ModelError
from refengine.kernels.formats import Tensor
from refengine.kernels.spec.rope import Rope
from refengine.memory.compressed.shape import CompressedShape
from refengine.memory.compressed.storage import CompressorShape

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Scores, Selection, UbatchOps, compressed
from .basic import Linear, Linears, RmsNorm, read_stack


class Compressor:
    def __init__(self, hp: Hyperparameters, layer: int, name: str, shape: CompressorShape) -> None:
        assert shape.row.rope
        self.layer, self.name, self.rope = layer, name, shape.row.rope
        tensor = f"blk.{layer}.{'indexer' if name == 'lid' else 'attn'}_compressor"
        _, width = shape.state
        self.kv_gate = Linears(hp.file, hp.n_embd, {f"{tensor}_kv": width, f"{tensor}_gate": width})
        # An absolute position embedding (APE): it tells the scores a token's place in its block.
        self.ape = hp.file.floats(f"{tensor}_ape.weight", shape.ratio, width)
        self.norm = RmsNorm(hp, f"{tensor}_norm", shape.row.key_dim)

    def __call__(self, ops: UbatchOps, x: Activation) -> None:
        kv, scores = self.kv_gate(ops, x)
        rows = compressed.compress(ops, self.layer, self.name, kv, scores, self.ape)  # [T, D]
        compressed.store_blocks(
            ops, self.layer, self.name, self.norm(ops, rows)[:, None], self.rope
        )


class CompressedIndexer:
    """As DeepSeek V3.2's indexer, but it has a key for each block and not for each token."""

    def __init__(self, hp: Hyperparameters, layer: int, shape: CompressorShape) -> None:
        name, dim = f"blk.{layer}.indexer", shape.row.key_dim
        self.layer, self.top_k = layer, hp.count("attention.indexer.top_k")
        n_head, rank = hp.count("attention.indexer.head_count"), hp.count("attention.q_lora_rank")
        self.keys = Compressor(hp, layer, "lid", shape)
        self.q = Linear(hp.file, f"{name}.attn_q_b", rank, n_head * dim)
        self.weights = Linear(hp.file, f"{name}.proj", hp.n_embd, n_head)
        self.scale = 1 / math.sqrt(dim * n_head)

    def __call__(self, ops: UbatchOps, x: Activation, low_rank_q: Activation) -> Selection:
        self.keys(ops, x)
        weights = self.weights(ops, x)  # [T, heads]
        ops.mul(weights, self.scale)
        q = self.q(ops, low_rank_q).reshape(*weights.shape, -1)  # [T, heads, D]
        ops.rope(q, self.keys.rope)
        return compressed.window_and_best_blocks(ops, self.layer, q, weights, self.top_k)


class CompressedAttention:
    def __init__(self, hp: Hyperparameters, layer: int, shape: CompressedShape) -> None:
        file, name, row = hp.file, f"blk.{layer}.attn", shape.layers[layer]
        assert row.rope
        self.layer, self.n_head, dim = layer, hp.n_head(layer), row.key_dim
        self.rope: Rope = row.rope
        rank = hp.count("attention.q_lora_rank")
        self.q_kv = Linears(file, hp.n_embd, {f"{name}_q_a": rank, f"{name}_kv": dim})
        self.q_a_norm = RmsNorm(hp, f"{name}_q_a_norm", rank)
        self.q = Linear(file, f"{name}_q_b", rank, self.n_head * dim)
        self.q_norm, self.kv_norm = RmsNorm(hp, None, dim), RmsNorm(hp, f"{name}_kv_a_norm", dim)
        self.scores = Scores(sinks=file.floats(f"{name}_sinks.weight", self.n_head))

        own = {kind: each for kind, each in shape.compressors.items() if layer in each.layers}
        self.indexer = CompressedIndexer(hp, layer, own.pop("lid")) if "lid" in own else None
        self.compressor = Compressor(hp, layer, *own.popitem()) if own else None

        self.output_a = _group_matrices(hp, f"{name}_output_a", self.n_head, dim)
        n_in = sum(len(matrix.data) for matrix in self.output_a)
        self.output_b = Linear(file, f"{name}_output_b", n_in, hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        ops.show(self.layer, attn_norm=x)
        low_rank_q, kv = self.q_kv(ops, x)  # [T, R] and [T, D]
        low_rank_q, kv = self.q_a_norm(ops, low_rank_q), self.kv_norm(ops, kv)[:, None]
        q = self.q_norm(ops, self.q(ops, low_rank_q).reshape(len(x), self.n_head, -1))  # [T, H, D]
        ops.rope(q, self.rope)
        ops.rope(kv, self.rope)
        ops.store(self.layer, kv)

        seen = self._window_and_blocks(ops, x, low_rank_q)
        heads = ops.attend(self.layer, q, self.scores, seen)  # [T, H, D]
        # The values were rotated, since they are the keys. This leaves them relative to the query.
        compressed.rope_back(ops, heads, self.rope)

        groups = ops.copy(heads.reshape(len(x), len(self.output_a), -1).swapaxes(0, 1))
        parts = [
            ops.matmul(g, (matrix,))[0] for g, matrix in zip(groups, self.output_a, strict=True)
        ]
        return self.output_b(ops, ops.concatenate(*parts))  # [T, G * R] -> [T, E]

    def _window_and_blocks(
        self, ops: UbatchOps, x: Activation, low_rank_q: Activation
    ) -> Selection | None:
        if not self.compressor:
            return None  # the window alone
        self.compressor(ops, x)
        if self.indexer:
            return self.indexer(ops, x, low_rank_q)
        return compressed.window_and_all_blocks(ops, self.layer)


def _group_matrices(hp: Hyperparameters, name: str, n_head: int, dim: int) -> list[Tensor]:
    """One for each group of heads. A file has them one below the other, or as a stack."""
    n_groups = hp.count("attention.output_group_count")
    rank = hp.count("attention.output_lora_rank")
    if n_head % n_groups:
        raise ModelError(f"{n_head} heads cannot form {n_groups} groups")
    n_in = n_head // n_groups * dim
    if f"{name}.weight" in hp.file and len(hp.file.shape(f"{name}.weight")) == 3:
        return read_stack(hp.file, name, n_groups, n_in, rank)
    whole = hp.file.tensor(f"{name}.weight", n_groups * rank, n_in)
    return [Tensor(whole.format, data) for data in whole.data.reshape(n_groups, rank, -1)]
