"""How far apart the tensors of two engines' decodes are, token by token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refengine.oracle.compare.verdicts import errors_along, nmse
from refengine.oracle.formats.protocol import Reply, from_base64

TENSORS = {  # upstream's names, in the order of a layer's work
    "attn_norm": "the normed input",
    "Qcur": "Q after RoPE",
    "Kcur": "K after RoPE",
    "Vcur": "V",
    "kqv_out": "attention's result",
    "ffn_inp": "the feed-forward input",
    "l_out": "the layer's output",
}
_UNRELATED = 0.1  # an NMSE that is no noise


class Pair(NamedTuple):
    """A tensor of both engines, with a row for each token in the batch's order."""

    layer: int
    name: str
    found: np.ndarray
    wanted: np.ndarray
    errors: np.ndarray  # the NMSE of each row, after undoing another order of its values

    @property
    def place(self) -> str:
        return f"layer {self.layer}, {TENSORS.get(self.name, 'a tensor')} ({self.name})"


def paired(reply: Reply, expected: Reply, in_batch_order: Sequence[int]) -> list[Pair]:
    """The tensors that both traced. `in_batch_order` has each token's row in the expected ones."""
    theirs = {(tensor.layer, tensor.name): tensor.data for tensor in reply.tensors or ()}
    pairs, as_given, order = [], None, list(in_batch_order)
    for tensor in expected.tensors or ():
        if (data := theirs.get((tensor.layer, tensor.name))) is None:
            continue
        found, wanted = from_base64(data), from_base64(tensor.data)
        if len(found) != len(wanted):
            pairs.append(Pair(tensor.layer, tensor.name, found, wanted, np.array([np.inf])))
            continue
        found, wanted = found.view("<f4"), wanted.view("<f4")
        if wanted.size % len(order):  # a graph that we do not know may use the name for anything
            found, wanted = found[None], wanted[None]
        else:
            found, wanted = found.reshape(len(order), -1), wanted.reshape(len(order), -1)[order]
            if as_given is None:  # it took the tokens as they came, or split the batch as we do
                as_given = not nmse(found[order], wanted) < nmse(found, wanted)
            found = found if as_given else found[order]
        errors = errors_along(1, found, wanted)
        if tensor.name in ("Qcur", "Kcur") and _UNRELATED < np.median(errors) < np.inf:
            # An engine may order a head's values as it likes. If Q and K do not do so alike,
            # attention's result shows it.
            reordered = _errors_in_another_order(found, wanted)
            if np.median(reordered) < np.median(errors) / 30:
                errors = reordered
        pairs.append(Pair(tensor.layer, tensor.name, found, wanted, errors))
    return pairs


def _errors_in_another_order(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Small only if each row holds the same values, and one order serves every row."""
    with np.errstate(all="ignore"):
        columns = wanted.astype(np.float64)
        lengths = np.square(columns).sum(axis=0)
        parts = np.array_split(found.T, -(-found.shape[1] // 512))  # to bound the memory
        nearest = np.concatenate([(lengths - 2 * part @ columns).argmin(axis=1) for part in parts])
    same_order = errors_along(1, found, wanted[:, nearest])
    return np.maximum(same_order, errors_along(1, np.sort(found), np.sort(wanted)))
