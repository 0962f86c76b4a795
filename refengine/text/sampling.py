"""Choosing the next token from logits."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from refengine.errors import InvalidArgument, ModelError
from refengine.kernels.jit import Floats
from refengine.options import whole

MOST = 2**63 - 1


@dataclass
class Sampler:
    """llama.cpp's chain, with its defaults: penalties, top-k, top-p, min-p, then temperature."""

    temp: float = 0.8  # 0 is greedy
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_last_n: int = 64  # how far back the penalties look; -1 is all the way
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None  # None or -1 picks one

    def __post_init__(self) -> None:
        for name, low, high in (
            ("temp", 0, 1e9),
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("repeat_penalty", 1e-9, 1e9),
            ("presence_penalty", -1e9, 1e9),
            ("frequency_penalty", -1e9, 1e9),
        ):
            value = getattr(self, name)
            if not isinstance(value, Real) or not low <= float(value) <= high:
                raise InvalidArgument(f"{name} must be from {low:g} to {high:g}, not {value!r}")
        whole("top_k", self.top_k, -1, MOST)
        whole("repeat_last_n", self.repeat_last_n, -1, MOST)
        if self.seed is None or whole("seed", self.seed, -1, MOST) < 0:
            self.seed = int(np.random.default_rng().integers(2**32))
        self._random = np.random.default_rng(self.seed)

    def __call__(self, logits: Floats, past: Sequence[int] = (), ban: Collection[int] = ()) -> int:
        if not np.isfinite(logits).all():
            raise ModelError("the model's logits are not finite: its weights may be damaged")
        logits = logits.copy()
        self._penalize(logits, past)
        logits[list(ban)] = -np.inf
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

    def _penalize(self, logits: Floats, past: Sequence[int]) -> None:
        if (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) == (1, 0, 0):
            return
        first = 0 if self.repeat_last_n < 0 else max(0, len(past) - self.repeat_last_n)
        ids, counts = np.unique(np.array(past[first:], np.int64), return_counts=True)
        seen = logits[ids]
        lowered = np.where(seen > 0, seen / self.repeat_penalty, seen * self.repeat_penalty)
        logits[ids] = lowered - counts * self.frequency_penalty - self.presence_penalty


# The keys under general.sampling: the option that each sets, its type and its range. A value
# beyond the range means to upstream what the range's end does.
_FILE_KEYS: dict[str, tuple[str, type, float, float]] = {
    "temp": ("temp", float, 0, 1e9),
    "top_k": ("top_k", int, 0, 2**31),
    "top_p": ("top_p", float, 0, 1),
    "min_p": ("min_p", float, 0, 1),
    "penalty_last_n": ("repeat_last_n", int, -1, 2**31),
    "penalty_repeat": ("repeat_penalty", float, 1e-9, 1e9),
}


def recommended_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `Sampler` that a GGUF file sets, for callers who do not."""
    options = {}
    for key, (option, kind, low, high) in _FILE_KEYS.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ModelError(f"general.sampling.{key} is {value!r}, not a number")
            # Upstream reads six decimals, which also undoes the rounding to float32.
            options[option] = kind(min(max(round(value, 6), low), high))
    for key in "sequence", "xtc_probability", "mirostat":
        if value := metadata.get(f"general.sampling.{key}"):
            warnings.warn(
                f"the model asks for general.sampling.{key} = {value}, which is not implemented: "
                "sampling is by penalties, top-k, top-p, min-p and temperature",
                stacklevel=2,
            )
    return options


@dataclass(frozen=True)
class Logprobs:
    """Natural logarithms of the model's own probabilities, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


def logprobs_of(logits: Floats, token: int, n_top: int) -> Logprobs:
    values = log_softmax(logits)
    top = np.argsort(-values, kind="stable")[:n_top].tolist() if n_top else []
    return Logprobs(token, float(values[token]), {id: float(values[id]) for id in top})


def log_softmax(logits: Floats) -> np.ndarray:
    gaps = logits.astype(np.float64) - logits.max()
    return np.asarray(gaps - math.log(np.exp(gaps).sum()))
