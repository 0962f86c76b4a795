"""The stages of llama.cpp's sampler chain, in the order in which they run.

The first ones change the logits of the whole vocabulary, in place. From top-k on, a stage takes
the candidates that are left and returns those that it keeps.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refengine.kernels.jit import Floats
from refengine.kernels.spec.doubles import exp, log, power
from refengine.vocab.tokenizer import Tokenizer

_LARGEST = float(np.finfo(np.float32).max)


class Candidates(NamedTuple):
    """The likeliest comes first, and ties go by id."""

    ids: np.ndarray
    logits: np.ndarray  # float64

    def only(self, places: slice | np.ndarray) -> "Candidates":
        return Candidates(self.ids[places], self.logits[places])

    def odds(self) -> np.ndarray:
        """Each one's probability over the first one's."""
        return exp(self.logits - self.logits[0])


def logit_bias(logits: Floats, biases: Mapping[int, float]) -> None:
    logits[list(biases)] += np.array(list(biases.values()), np.float32)


def penalties(
    logits: Floats, recent: Sequence[int], repeat: float, frequency: float, presence: float
) -> None:
    ids, counts = np.unique(np.array(recent, np.int64), return_counts=True)
    seen = logits[ids]
    lowered = np.where(seen > 0, seen / repeat, seen * repeat)
    logits[ids] = lowered - counts * frequency - presence


class SequenceBreakers:
    """The strings that no repetition reaches across, for DRY."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer | None) -> None:
        self._strings, self.tokenizer = [each for each in strings if each], tokenizer
        self._known: dict[int, list[list[int]]] = {}

    def is_in(self, token: int) -> bool:
        return [] in self._tails(token)

    def n_after_last(self, tokens: list[int]) -> int:
        """How many of the tokens follow the last breaker."""
        for end in range(len(tokens), 0, -1):
            for tail in self._tails(tokens[end - 1]):
                if tokens[end : end + len(tail)] == tail:
                    return len(tokens) - end - len(tail)
        return len(tokens)

    def _tails(self, token: int) -> list[list[int]]:
        """For each breaker that begins in this token, the tokens that finish it. Longest first."""
        if self.tokenizer and token not in self._known:
            text, rests = self.tokenizer.decode([token], special=True), []
            for each in self._strings:
                begun = [each[n:] for n in range(1, len(each)) if text.endswith(each[:n])]
                rests += [""] if each in text else begun
            tails = [self.tokenizer.encode(rest, add_special=False) for rest in rests]
            self._known[token] = sorted(tails, key=len, reverse=True)
        return self._known.get(token, [])


def dry(
    logits: Floats,
    recent: Sequence[int],
    multiplier: float,
    base: float,
    allowed_length: int,
    breakers: SequenceBreakers,
) -> None:
    """Don't Repeat Yourself: penalize each token that would carry on a repetition."""
    # Counting stops where a longer repetition would take the penalty beyond float32.
    longest = allowed_length + (int(log(_LARGEST) / log(base)) if base > 1 else 0)
    longest = min(longest, breakers.n_after_last(list(recent)))

    # A token's length is how many of the tokens before it are the same as the latest ones.
    tokens, lengths = np.array(recent, np.int64), np.zeros(len(recent), np.int64)
    matching = np.arange(1, len(tokens))
    for n in range(1, longest + 1):
        matching = matching[(matching >= n) & (tokens[matching - n] == tokens[-n])]
        if not len(matching):
            break
        lengths[matching] = n

    excess: dict[int, int] = {}
    for place in np.flatnonzero(lengths[1:] >= allowed_length) + 1:
        token = int(tokens[place])
        excess[token] = max(excess.get(token, 0), int(lengths[place]) - allowed_length)
    for token, n in excess.items():
        if not breakers.is_in(token):
            logits[token] -= min(multiplier * power(base, n), _LARGEST / 2)


def top_n_sigma(logits: Floats, n: float) -> None:
    """Keep what is within n standard deviations of the largest logit."""
    possible = logits[logits > -np.inf].astype(np.float64)
    logits[logits < possible.max() - n * possible.std()] = -np.inf


def top_k(logits: Floats, k: int) -> Candidates:
    k = k if 0 < k < len(logits) else len(logits)
    is_possible = logits > -np.inf
    if (n := np.count_nonzero(is_possible)) < len(logits) // 2:  # as under a grammar
        # Sorting thousands of -inf would be slow, and they would only come out in order of id.
        ids = np.append(np.flatnonzero(is_possible), np.flatnonzero(~is_possible)[: max(k - n, 0)])
    else:
        ids = np.flatnonzero(logits >= np.partition(logits, -k)[-k])
    ids = ids[np.argsort(-logits[ids], kind="stable")][:k]
    return Candidates(ids, logits[ids].astype(np.float64))


def typical(left: Candidates, p: float, min_keep: int) -> Candidates:
    """Keep the tokens whose surprise is nearest to the entropy, until they add up to over p."""
    left = left.only(left.logits > -np.inf)
    shares = left.odds() / left.odds().sum()
    # Surprise less entropy comes to this, which needs no logarithm of a share that may be 0.
    mean = (shares * left.logits).sum()  # `@` would add up in an order that depends on the CPU
    nearest = np.argsort(abs(mean - left.logits), kind="stable")
    n = int(np.searchsorted(np.cumsum(shares[nearest]), p, side="right")) + 1
    return left.only(np.sort(nearest[: max(n, min_keep)]))


def top_p(left: Candidates, p: float, min_keep: int) -> Candidates:
    """Keep the likeliest tokens, up to the one with which they add up to p."""
    odds = left.odds()
    n = int(odds.cumsum().searchsorted(p * odds.sum())) + 1
    return left.only(slice(max(n, min_keep)))


def min_p(left: Candidates, p: float, min_keep: int) -> Candidates:
    """Keep the tokens that are at least p times as likely as the likeliest."""
    n = int(np.count_nonzero(left.odds() >= p))
    return left.only(slice(max(n, min_keep)))


def xtc(left: Candidates, threshold: float, min_keep: int) -> Candidates:
    """Exclude Top Choices: of the tokens that reach the threshold, only the least likely stays."""
    left = left.only(left.logits > -np.inf)
    odds = left.odds()
    n_excluded = max(int(np.count_nonzero(odds / odds.sum() >= threshold)) - 1, 0)
    return left.only(slice(n_excluded, None)) if len(odds) - n_excluded >= min_keep else left


def temperature(left: Candidates, temp: float) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and the probability of each."""
    if temp == 0:
        return left.ids[:1], np.ones(1)
    with np.errstate(over="ignore"):  # a tiny temperature is merely greedy
        weights = exp((left.logits - left.logits[0]) / temp)
    return left.ids, weights / weights.sum()
