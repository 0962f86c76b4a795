"""LoRA: an adapter turns a matrix W into W + scale * B A, where A and B are thin (rank R).

That sum is never formed. The input goes through A and then B, and the result is added to W's. So W
keeps its bytes, and the small change is not lost in rounding it to a quantized type again.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from refengine.errors import ModelError
from refengine.kernels.formats import Tensor
from refengine.weights.gguf_file import GgufFile

from ..ops import Activation, Ops


class Lora:
    """What the adapters add to one matrix, or to each of a stack of `n_experts`.

    edges: where its rows are cut into parts, from 0 to their number. Each part has its own result.
    """

    def __init__(
        self, file: GgufFile, name: str, n_in: int, edges: Sequence[int], n_experts: int = 1
    ) -> None:
        self.terms: list[tuple[list[tuple[Tensor, ...]], list[tuple[Tensor, ...]], float]] = []
        for adapter, rank, scale in _adapters_of(file, name):
            with adapter.blamed():
                a = adapter.tensor(f"{name}.weight.lora_a", n_experts, rank, n_in)
                b = adapter.tensor(f"{name}.weight.lora_b", n_experts, edges[-1], rank)
            if scale:
                self.terms.append((_cut(a, (0, rank)), _cut(b, edges), scale))

    def add(
        self,
        ops: Ops,
        x: Activation,
        results: Sequence[Activation],
        experts: Activation | None = None,
    ) -> None:
        """x is [T, n_in]. For a stack, `experts` [T] says which matrix each row meets."""

        def times(x: Activation, stack: list[tuple[Tensor, ...]]) -> list[Activation]:
            if experts is None:
                return ops.matmul(x, stack[0])
            return ops.matmul_each(x, stack, experts)

        for a, b, scale in self.terms:
            (thin,) = times(x, a)  # [T, R]
            for result, change in zip(results, times(thin, b), strict=True):
                ops.mul(change, scale)
                ops.add(result, change)


class EmbeddingLora:
    """What the adapters add to a table of embeddings. Here A is a table too."""

    def __init__(self, file: GgufFile, name: str, n_vocab: int, n_embd: int) -> None:
        self.terms: list[tuple[Tensor, Tensor, float]] = []
        for adapter, rank, scale in _adapters_of(file, name):
            with adapter.blamed():
                a = adapter.tensor(f"{name}.weight.lora_a", n_vocab, rank)
                b = adapter.tensor(f"{name}.weight.lora_b", n_embd, rank)
            if scale:
                self.terms.append((a, b, scale))

    def add(self, ops: Ops, ids: Activation, rows: Activation) -> None:
        for a, b, scale in self.terms:
            (change,) = ops.matmul(ops.get_rows(a, ids), (b,))  # [T] -> [T, R] -> [T, E]
            ops.mul(change, scale)
            ops.add(rows, change)


def _adapters_of(file: GgufFile, name: str) -> Iterator[tuple[GgufFile, int, float]]:
    """Those that change this matrix, each with its rank and with what multiplies B A."""
    for adapter, scale in file.adapters:
        if f"{name}.weight.lora_a" in adapter or f"{name}.weight.lora_b" in adapter:
            with adapter.blamed():
                rank = (1, *adapter.shape(f"{name}.weight.lora_b"))[-1]
                if rank < 1:
                    raise ModelError(f"{name}.weight.lora_b is empty")
                alpha = adapter.get("adapter.lora.alpha", float, 0.0)
            yield adapter, rank, scale * alpha / rank if alpha else scale


def _cut(stack: Tensor, edges: Sequence[int]) -> list[tuple[Tensor, ...]]:
    """Each matrix of a stack, as its parts."""
    return [
        tuple(Tensor(stack.format, matrix[start:stop]) for start, stop in pairwise(edges))
        for matrix in stack.data
    ]
