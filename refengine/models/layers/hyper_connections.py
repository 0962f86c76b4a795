"""Hyper-connections (mHC): the layers read and write n residual streams in place of one."""

import numpy as np

from refengine.kernels.spec.hyper_connections import read_streams, write_streams

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops, UbatchOps
from .basic import Layer, Linear, RmsNorm


class StreamReader:
    """A token makes its weights from logits. They come in groups, each with one learnt scale."""

    def __init__(self, hp: Hyperparameters, name: str, groups: list[int]) -> None:
        width = hp.count("hyper_connection.count") * hp.n_embd
        self.norm, self.eps = RmsNorm(hp, None, width), hp.epsilon("hyper_connection.epsilon")
        self.project = Linear(hp.file, f"{name}_fn", width, sum(groups))
        self.scales = np.repeat(hp.file.floats(f"{name}_scale.weight", len(groups)), groups)
        self.bias = hp.file.floats(f"{name}_base.weight", sum(groups))

    def __call__(self, ops: Ops, streams: Activation) -> tuple[Activation, Activation]:
        """[T, n, E] -> what is read from the streams [T, E], and the logits [T, groups]"""
        logits = self.project(ops, self.norm(ops, streams.reshape(len(streams), -1)))
        ops.mul(logits, self.scales)
        ops.add(logits, self.bias)
        return ops.call(read_streams, streams, logits, self.eps), logits


class HyperConnected:
    """What `x += sublayer(norm(x))` becomes. `part` is "attn" or "ffn"."""

    def __init__(self, hp: Hyperparameters, layer: int, part: str, sublayer: Layer) -> None:
        n = hp.count("hyper_connection.count")
        self.n_iterations = hp.count("hyper_connection.sinkhorn_iterations")
        self.read = StreamReader(hp, f"blk.{layer}.hc_{part}", [n, n, n * n])  # pre, post, comb
        self.norm, self.sublayer = RmsNorm(hp, f"blk.{layer}.{part}_norm", hp.n_embd), sublayer

    def __call__(self, ops: UbatchOps, streams: Activation) -> Activation:  # [T, n, E], both
        x, logits = self.read(ops, streams)
        x = self.sublayer(ops, self.norm(ops, x))
        return ops.call(write_streams, streams, x, logits, self.read.eps, self.n_iterations)
