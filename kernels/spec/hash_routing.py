"""Hash routing: a table gives each token id its experts, and the router only weighs them."""

import numpy as np

from refengine.errors import InvalidArgument

from ..jit import Floats, Ints, kernel
from .checks import check_shapes
from .experts import Routing
from .kernel_set import Kernels
from .scalar import f32, softplus

_LEAST_TOTAL = f32(2.0**-14)  # keeps the division finite


def route_by_hash(
    kernels: Kernels, logits: Floats, ids: Ints, table: Ints, how: Routing
) -> tuple[Ints, Floats]:
    """As `Kernels.route`, with table [n_vocab, n_used]. A weight is the root of a softplus."""
    check_shapes((ids, (len(logits),)), (table, (len(table), how.n_used)))
    chosen = kernels.empty((len(ids), how.n_used), np.int32)
    weights = kernels.empty(chosen.shape)
    kernels.call(_route_by_hash, logits, ids, table, how.normalize, how.scale, chosen, weights)
    return chosen, weights


@kernel
def _route_by_hash(
    logits: Floats,
    ids: Ints,
    table: Ints,
    normalize: bool,
    scale: float,
    chosen: Ints,
    weights: Floats,
) -> None:
    for token in range(len(ids)):
        if not 0 <= ids[token] < len(table):
            raise InvalidArgument("a token id lies outside the table of experts")
        total = f32(0)
        for i, expert in enumerate(table[ids[token]]):
            if not 0 <= expert < logits.shape[1]:
                raise InvalidArgument("the table names an expert that does not exist")
            chosen[token, i] = expert
            weights[token, i] = np.sqrt(softplus(logits[token, expert]))
            total += weights[token, i]
        total = max(total, _LEAST_TOTAL) if normalize else f32(1)
        for i in range(table.shape[1]):
            weights[token, i] = weights[token, i] / total * f32(scale)
