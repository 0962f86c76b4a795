"""A mixture of experts: which few networks each token goes to, and how their results combine."""

from typing import NamedTuple

import numpy as np

from ..jit import Floats, Ints, helper, kernel
from .bounds import check_ids
from .scalar import exp, f32, sigmoid, softplus

_LEAST_TOTAL = f32(2.0**-14)  # keeps the division finite


class Routing(NamedTuple):
    n_used: int
    softmax: bool = False  # how logits become weights; otherwise each has its own sigmoid
    by_logit: bool = False  # rank by the logit itself, where a sigmoid would saturate into ties
    n_groups: int = 1  # experts may come in groups, of which only the best few compete
    n_groups_used: int = 1
    normalize: bool = False  # make the chosen weights add up to 1
    scale: float = 1.0
    sqrt_softplus: bool = False  # in place of the sigmoid


@kernel
def route(
    logits: Floats,  # [n_tokens, n_experts]
    bias: Floats,  # [n_experts]: it affects which experts are chosen, not their weights
    routing: tuple,  # a Routing's fields: for a named tuple, Numba makes an unchecked allocation
    chosen: Ints,  # [n_tokens, n_used], best first; of equals, the lower number
    weights: Floats,  # [n_tokens, n_used]
) -> None:
    how, shares, ranks = Routing(*routing), np.empty_like(bias), np.empty_like(bias)
    for token in range(len(logits)):
        _shares(logits[token], how.softmax, shares)
        for expert in range(len(bias) if how.sqrt_softplus else 0):
            shares[expert] = np.sqrt(softplus(logits[token, expert]))
        for expert in range(len(bias)):
            ranks[expert] = logits[token, expert] if how.by_logit else shares[expert] + bias[expert]
        if how.n_groups > 1:
            _close_weak_groups(ranks.reshape(how.n_groups, -1), how.n_groups_used)

        total = f32(0)
        for i in range(how.n_used):
            chosen[token, i] = _take_best(ranks)[0]
            total += shares[chosen[token, i]]
        total = max(total, _LEAST_TOTAL) if how.normalize else f32(1)
        for i in range(how.n_used):
            weights[token, i] = shares[chosen[token, i]] / total * f32(how.scale)


@kernel
def add_rows(x: Floats, table: Floats, ids: Ints) -> None:
    """x [n, width] += table[ids], such as each row's own expert's bias."""
    check_ids(ids, len(table))
    for i in range(len(x)):
        target, row = x[i], table[ids[i]]
        for d in range(len(target)):
            target[d] += row[d]


@kernel
def weighted_sum(x: Floats, weights: Floats, out: Floats) -> None:
    """x [n_tokens, n_used, width], weights [n_tokens, n_used] -> out [n_tokens, width]"""
    for token in range(len(x)):
        total = out[token]
        for i in range(x.shape[1]):
            row, weight = x[token, i], weights[token, i]
            for d in range(len(total)):
                total[d] = total[d] + row[d] * weight if i else row[d] * weight


@helper
def _shares(logits: Floats, softmax: bool, out: Floats) -> None:
    best, total = f32(-np.inf), f32(0)
    for logit in logits:
        best = max(best, logit)
    for i in range(len(out)):
        out[i] = exp(logits[i] - best) if softmax else sigmoid(logits[i])
        total += out[i]
    for i in range(len(out) if softmax else 0):
        out[i] /= total


@kernel
def _close_weak_groups(ranks: Floats, n_open: int) -> None:
    """ranks [n_groups, group_size]. A group is as strong as its two best experts together."""
    strengths, spent = np.empty(len(ranks), np.float32), ranks.copy()
    for group in range(len(ranks)):
        strengths[group] = _take_best(spent[group])[1] + _take_best(spent[group])[1]
    for _ in range(n_open):
        _take_best(strengths)
    for group in range(len(ranks)):
        if strengths[group] != -np.inf:
            ranks[group] = -np.inf


@helper
def _take_best(values: Floats) -> tuple[int, f32]:
    """Return the index and value of the first maximum, and replace it by -inf."""
    best = 0
    for i in range(len(values)):
        if values[i] > values[best]:
            best = i
    value, values[best] = values[best], -np.inf
    return best, value
