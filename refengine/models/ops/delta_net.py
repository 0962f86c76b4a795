"""The operation of Gated DeltaNet."""

from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.delta_rule import run_delta_rule

from .activation import Activation
from .ubatch import UbatchOps


def delta_rule(
    ops: UbatchOps,
    layer: int,
    q: Activation,  # [T, K, D]
    k: Activation,  # [T, K, D]
    v: Activation,  # [T, H * D]
    key_heads: Ints,  # [H]: the head of q and k that each head of v uses
    alpha: Activation,  # [T, H]
    beta: Activation,  # [T, H]
    a: Floats,  # [H]
) -> Activation:
    """Move each sequence's SSM state on, and return what the queries read from it: [T, H * D]."""
    storage, place = ops._state(layer)
    qkv, gating = (q._array, k._array, v._array), (alpha._array, beta._array, a)
    return Activation(run_delta_rule(ops._kernels, qkv, key_heads, gating, storage.ssm, place))
