"""Qwen's gated hyper-connections: S residual streams side by side, in place of one.

A layer reads a gated mean of the streams, and adds its result to each with a weight of its own.
Between layers the streams are [T, S * E].
"""

from refengine.errors import ModelError

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops, UbatchOps
from .basic import Layer, Linear, Linears, Norm, RmsNorm, joined_or_apart


def count_streams(hp: Hyperparameters) -> int:
    if (n := hp.count("hyper_connection.count")) < 2:
        raise ModelError(f"{hp.architecture}.hyper_connection.count must be at least 2")
    return n


class StreamNorm:
    """An RMS norm of each stream, with weights of its own: [T, S * E] -> [T, S, E]"""

    def __init__(self, hp: Hyperparameters, name: str) -> None:
        name, shape = f"{name}.weight", (count_streams(hp), hp.n_embd)
        stored = (shape[0] * shape[1],) if len(hp.file.shape(name)) == 1 else shape
        self.weight = hp.file.floats(name, *stored).reshape(shape)
        self.norm = RmsNorm(hp, None, hp.n_embd)

    def __call__(self, ops: Ops, x: Activation) -> Activation:
        x = self.norm(ops, x.reshape(len(x), *self.weight.shape))
        ops.mul(x, self.weight)
        return x


class StreamMean(Norm):
    """It stands where other models have a norm: [T, S * E] -> [T, E]

    injects: whether it also gives the weights with which a layer's result joins the streams.
    """

    def __init__(
        self, hp: Hyperparameters, name: str | None, width: int, injects: bool = False
    ) -> None:
        n, rank = count_streams(hp), hp.count("hyper_connection.low_rank")
        self.n_streams, self.norm = n, StreamNorm(hp, f"{name}_norm")
        sizes = {f"{name}_down": rank} | ({f"{name}_inject": n} if injects else {})
        self.down = Linears(hp.file, n * width, joined_or_apart(hp, f"{name}_down_inject", sizes))
        self.up = Linear(hp.file, f"{name}_up", rank, n * width)

    def __call__(self, ops: Ops, x: Activation) -> Activation:
        return self.read(ops, x)[0]

    def read(self, ops: Ops, x: Activation) -> list[Activation]:
        """The mean [T, E] and, if it injects, the weights before their sigmoid [T, S]."""
        normed = self.norm(ops, x)  # [T, S, E]
        low, *inject = self.down(ops, normed.reshape(len(x), -1))
        for part in low, *inject:
            ops.mul(part, 1 / self.n_streams)
        ops.mul(low, ops.sigmoid(low))  # SiLU
        ops.mul(normed, ops.sigmoid(self.up(ops, low)).reshape(*normed.shape))
        first, *others = normed.swapaxes(0, 1)
        mean = ops.copy(first)
        for stream in others:
            ops.add(mean, stream)
        ops.mul(mean, 1 / self.n_streams)
        return [mean, *inject]


class HyperConnection:
    """A mixer or a feed-forward network, between its reading and its writing of the streams."""

    def __init__(self, hp: Hyperparameters, name: str, inner: Layer) -> None:
        self.mean, self.inner = StreamMean(hp, name, hp.n_embd, injects=True), inner

    def __call__(self, ops: UbatchOps, x: Activation) -> None:
        mean, inject = self.mean.read(ops, x)
        weights = ops.sigmoid(inject)
        ops.mul(weights, 2.0)  # so that an injection of 0 is the usual residual connection
        result = ops.repeat(self.inner(ops, mean), self.mean.n_streams)
        ops.mul(result, weights[..., None])
        ops.add(x, result.reshape(*x.shape))
