"""Routing by a table of token ids."""

from refengine.kernels.jit import Ints
from refengine.kernels.spec import hash_routing
from refengine.kernels.spec.experts import Routing

from .activation import Activation
from .ubatch import UbatchOps


def route_by_hash(
    ops: UbatchOps, logits: Activation, table: Ints, how: Routing
) -> tuple[Activation, Activation]:
    """As `Ops.route`, but a token's experts are its row of table [n_vocab, n_used]."""
    ids = ops.token_ids._array
    chosen, weights = hash_routing.route_by_hash(ops._kernels, logits._array, ids, table, how)
    return Activation(chosen), Activation(weights)
