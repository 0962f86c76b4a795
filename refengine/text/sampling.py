"""Choosing the next token from logits."""

import math
from collections.abc import Collection

import numpy as np

from refengine.errors import InvalidArgument, ModelError
from refengine.kernels.jit import Floats


class Sampler:
    """llama.cpp's default chain: top-k, top-p, min-p, then temperature. `temp=0` is greedy."""

    def __init__(
        self,
        temp: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
        banned: Collection[int] = (),
    ) -> None:
        if not (0 <= temp < math.inf and 0 <= top_p <= 1 and 0 <= min_p <= 1):
            raise InvalidArgument("temp must be 0 or more, and top-p and min-p from 0 to 1")
        self.temp, self.top_k, self.top_p, self.min_p = temp, top_k, top_p, min_p
        self._banned, self._random = list(banned), np.random.default_rng(seed)

    def __call__(self, logits: Floats) -> int:
        if not np.isfinite(logits).all():
            raise ModelError("the model's logits are not finite: its weights may be damaged")
        logits = logits.copy()
        logits[self._banned] = -np.inf
        if self.temp == 0:
            return int(logits.argmax())

        k = self.top_k if 0 < self.top_k < len(logits) else len(logits)
        ids = np.flatnonzero(logits >= np.partition(logits, -k)[-k])
        ids = ids[np.argsort(-logits[ids], kind="stable")][:k]  # likeliest first; ties by id
        gaps = logits[ids].astype(np.float64) - logits[ids[0]]

        odds = np.exp(gaps)  # against the likeliest
        within_top_p = np.searchsorted(np.cumsum(odds), self.top_p * odds.sum()) + 1
        n = min(int(within_top_p), int((odds >= self.min_p).sum()))

        with np.errstate(over="ignore"):  # a tiny temperature is merely greedy
            weights = np.exp(gaps[:n] / self.temp)
        return int(self._random.choice(ids[:n], p=weights / weights.sum()))
