"""Reading and writing n residual streams. kernels/spec/hyper_connections.py explains them."""

from refengine.kernels.spec import hyper_connections

from .activation import Activation
from .plain import Ops


def read_streams(ops: Ops, streams: Activation, logits: Activation, eps: float) -> Activation:
    """[T, n, E] -> [T, E]"""
    x = hyper_connections.read_streams(ops._kernels, streams._array, logits._array, eps)
    return Activation(x)


def write_streams(
    ops: Ops, streams: Activation, x: Activation, logits: Activation, eps: float, n_iterations: int
) -> Activation:
    """[T, n, E] and x [T, E] -> [T, n, E]"""
    written = hyper_connections.write_streams(
        ops._kernels, streams._array, x._array, logits._array, eps, n_iterations
    )
    return Activation(written)
