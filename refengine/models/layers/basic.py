"""The small pieces. Each loads its tensors and knows how to apply them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from refengine.kernels.formats import Tensor
from refengine.kernels.jit import Floats
from refengine.weights.gguf_file import GgufFile

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops, UbatchOps
from .lora import EmbeddingLora, Lora

Layer = Callable[[UbatchOps, Activation], Activation]  # or any part of one: [T, E] -> [T, E]
Gate = Callable[[Ops, Activation, Activation], Activation]  # such as `Ops.swiglu`
Widths = Mapping[str, int | Sequence[int]]  # of matrices, by the names of their tensors


class Embedding:
    def __init__(self, file: GgufFile, name: str, n_vocab: int, n_embd: int) -> None:
        self.table = file.tensor(f"{name}.weight", n_vocab, n_embd)
        self.lora = EmbeddingLora(file, name, n_vocab, n_embd)

    def __call__(self, ops: Ops, ids: Activation) -> Activation:  # [T] -> [T, E]
        rows = ops.get_rows(self.table, ids)
        self.lora.add(ops, ids, rows)
        return rows


class Norm:
    """Scales each row to a standard size, and then each of its values by a weight."""

    def __init__(self, hp: Hyperparameters, name: str | None, width: int) -> None:
        """Without a name it has no weights."""
        self.weight = hp.file.floats(f"{name}.weight", width) if name else np.ones(width, "f4")

    def __call__(self, ops: Ops, x: Activation) -> Activation:
        raise NotImplementedError


class RmsNorm(Norm):
    def __init__(self, hp: Hyperparameters, name: str | None, width: int) -> None:
        self.eps = hp.epsilon(hp.rms_epsilon_key)
        super().__init__(hp, name, width)

    def __call__(self, ops: Ops, x: Activation) -> Activation:
        return ops.rms_norm(x, self.weight, self.eps)


class LayerNorm(Norm):
    """It subtracts each row's mean first, and adds a bias last."""

    def __init__(self, hp: Hyperparameters, name: str | None, width: int, eps: float = 0) -> None:
        self.eps = eps or hp.epsilon("attention.layer_norm_epsilon")
        super().__init__(hp, name, width)
        self.bias = hp.file.floats(f"{name}.bias", width) if name else np.zeros(width, "f4")

    def __call__(self, ops: Ops, x: Activation) -> Activation:
        x = ops.layer_norm(x, self.eps)
        ops.mul(x, self.weight)
        ops.add(x, self.bias)
        return x


class Linears:
    """Several matrices applied to one input, each with its scale and bias if the file has them.

    A name with several sizes is one tensor whose rows are several matrices.
    """

    def __init__(self, file: GgufFile, n_in: int, n_outs: Widths) -> None:
        weights: list[Tensor] = []
        self.scales: list[tuple[int, Floats]] = []  # each with the number of its matrix
        self.biases: list[tuple[int, Floats]] = []
        self.loras: list[tuple[slice, Lora]] = []  # each with the numbers of its matrices
        for name, sizes in n_outs.items():
            edges = [0, *accumulate([sizes] if isinstance(sizes, int) else sizes)]
            whole = file.tensor(f"{name}.weight", edges[-1], n_in)
            bias = file.floats(f"{name}.bias", edges[-1]) if f"{name}.bias" in file else None
            # Gemma 4 has a longer tensor of this name, which means something else.
            has_scale = f"{name}.scale" in file and not file.shape(f"{name}.scale")
            file.ignore(f"{name}.input_scale")  # it serves GPUs that round activations to FP8
            # An adapter of the embeddings leaves alone an output matrix that shares their weights.
            if name != "token_embd" and (lora := Lora(file, name, n_in, edges)).terms:
                self.loras.append((slice(len(weights), len(weights) + len(edges) - 1), lora))
            for start, stop in pairwise(edges):
                if has_scale:
                    self.scales.append((len(weights), file.floats(f"{name}.scale", 1)))
                if bias is not None:
                    self.biases.append((len(weights), bias[start:stop]))
                weights.append(Tensor(whole.format, whole.data[start:stop]))
        self.weights = tuple(weights)

    def __call__(self, ops: Ops, x: Activation) -> list[Activation]:  # [T, n_in] -> each [T, n_out]
        results = ops.matmul(x, self.weights)
        for i, scale in self.scales:
            ops.mul(results[i], scale)
        for parts, lora in self.loras:
            lora.add(ops, x, results[parts])
        for i, bias in self.biases:
            ops.add(results[i], bias)
        return results


def joined_or_apart(hp: Hyperparameters, joined: str, apart: dict[str, int]) -> Widths:
    """Some converters store matrices with the same input as one tensor."""
    return {joined: list(apart.values())} if f"{joined}.weight" in hp.file else apart


class Linear:
    def __init__(self, file: GgufFile, name: str, n_in: int, n_out: int) -> None:
        self.only = Linears(file, n_in, {name: n_out})

    def __call__(self, ops: Ops, x: Activation) -> Activation:
        return self.only(ops, x)[0]


def read_stack(file: GgufFile, name: str, n: int, n_in: int, n_out: int) -> list[Tensor]:
    """n matrices in one tensor: an expert's each, or a head's."""
    stack = file.tensor(f"{name}.weight", n, n_out, n_in)
    return [Tensor(stack.format, data) for data in stack.data]


def read_taps(hp: Hyperparameters, name: str, n_channels: int, n_taps: int) -> Floats:
    """Of a convolution: [n_taps, n_channels]"""
    return np.ascontiguousarray(hp.file.floats(f"{name}.weight", n_channels, n_taps).T)


class UngatedFeedForward:
    def __init__(
        self,
        hp: Hyperparameters,
        layer: int,
        activation: Callable[[Ops, Activation], Activation],
        n_ff: int = 0,
        suffix: str = "",
    ) -> None:
        n_ff, self.activation = n_ff or hp.of_layer("feed_forward_length", layer), activation
        self.up = Linear(hp.file, f"blk.{layer}.ffn_up{suffix}", hp.n_embd, n_ff)
        self.down = Linear(hp.file, f"blk.{layer}.ffn_down{suffix}", n_ff, hp.n_embd)

    def __call__(self, ops: Ops, x: Activation) -> Activation:
        return self.down(ops, self.activation(ops, self.up(ops, x)))


class SideBySide:
    """Two parts of a layer that read the same input. Their results are added."""

    def __init__(self, first: Layer, second: Layer) -> None:
        self.first, self.second = first, second

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        total = self.first(ops, x)
        ops.add(total, self.second(ops, x))
        return total
