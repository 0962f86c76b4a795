"""Hyper-connections (mHC): the layers read and write n residual streams in place of one."""

import numpy as np

from ..hyperparameters import Hyperparameters
from ..ops import Activation, Ops, UbatchOps
from ..ops.hyper_connections import read_streams, write_streams
from .basic import Layer, Linear, RmsNorm


class StreamLogits:
    """What a token makes its weights from. They come in groups, each with one learnt scale."""

    def __init__(self, hp: Hyperparameters, name: str, groups: list[int]) -> None:
        width = hp.count("hyper_connection.count") * hp.n_embd
        self.norm = RmsNorm(hp, None, width)
        self.project = Linear(hp.file, f"{name}_fn", width, sum(groups))
        self.scales = np.repeat(hp.file.floats(f"{name}_scale.weight", len(groups)), groups)
        self.bias = hp.file.floats(f"{name}_base.weight", sum(groups))

    def __call__(self, ops: Ops, streams: Activation) -> Activation:  # [T, n, E] -> [T, groups]
        logits = self.project(ops, self.norm(ops, streams.reshape(len(streams), -1)))
        ops.mul(logits, self.scales)
        ops.add(logits, self.bias)
        return logits


class HyperConnected:
    """What `x += sublayer(norm(x))` becomes. `part` is "attn" or "ffn"."""

    def __init__(self, hp: Hyperparameters, layer: int, part: str, sublayer: Layer) -> None:
        n, self.eps = hp.count("hyper_connection.count"), hp.epsilon("hyper_connection.epsilon")
        self.n_iterations = hp.count("hyper_connection.sinkhorn_iterations")
        self.logits = StreamLogits(hp, f"blk.{layer}.hc_{part}", [n, n, n * n])  # pre, post, comb
        self.norm, self.sublayer = RmsNorm(hp, f"blk.{layer}.{part}_norm", hp.n_embd), sublayer

    def __call__(self, ops: UbatchOps, streams: Activation) -> Activation:  # [T, n, E], both
        logits = self.logits(ops, streams)
        x = self.sublayer(ops, self.norm(ops, read_streams(ops, streams, logits, self.eps)))
        return write_streams(ops, streams, x, logits, self.eps, self.n_iterations)


class HyperHead:
    """After the last layer, the streams are read once more."""

    def __init__(self, hp: Hyperparameters) -> None:
        self.n = hp.count("hyper_connection.count")
        self.eps = hp.epsilon("hyper_connection.epsilon")
        self.logits = StreamLogits(hp, "output_hc", [self.n])

    def __call__(self, ops: Ops, streams: Activation) -> Activation:  # [T, n, E] -> [T, E]
        return read_streams(ops, streams, self.logits(ops, streams), self.eps)
