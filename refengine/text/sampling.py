"""Choosing the next token from logits."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from refengine.errors import InvalidArgument, ModelError
from refengine.kernels.jit import Floats
from refengine.kernels.spec.doubles import exp, log
from refengine.options import whole
from refengine.vocab.tokenizer import Tokenizer
from refengine.weights.sequences import TRANSFORMERS_SEQUENCE, USUAL_SEQUENCE

from . import stages

MOST = 2**63 - 1

_RANGES = {
    "temp": (0, 1e9),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (1e-9, 1e9),
    "presence_penalty": (-1e9, 1e9),
    "frequency_penalty": (-1e9, 1e9),
    "typical_p": (0, 1),
    "top_n_sigma": (-1e9, 1e9),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dry_multiplier": (0, 1e9),
    "dry_base": (0, 1e9),
}


@dataclass
class Sampler:
    """llama.cpp's chain, with its defaults.

    The order is logit bias, penalties, DRY, top-n-sigma, top-k, typical, top-p, min-p, XTC, and
    then temperature.
    """

    temp: float = 0.8  # 0 is greedy
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_last_n: int = 64  # how far back the penalties look; -1 is all the way
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None  # None or -1 picks one
    _: KW_ONLY
    typical_p: float = 1.0  # 1 turns it off
    top_n_sigma: float = -1.0  # 0 or less turns it off
    xtc_probability: float = 0.0  # that XTC acts on a token
    xtc_threshold: float = 0.1  # over 0.5 turns it off
    dry_multiplier: float = 0.0  # 0 turns it off
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1 is all the way
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # by id; -inf forbids the token
    min_keep: int = 0  # the fewest tokens that typical, top-p, min-p and XTC may leave

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not low <= float(value) <= high:
                raise InvalidArgument(f"{name} must be from {low:g} to {high:g}, not {value!r}")
        for name in "top_k", "repeat_last_n", "dry_penalty_last_n":
            whole(name, getattr(self, name), -1, MOST)
        for name in "dry_allowed_length", "min_keep":
            whole(name, getattr(self, name), 0, 2**31)
        if self.dry_multiplier and self.dry_base < 1:  # a longer repetition would cost less
            raise InvalidArgument(f"dry_base must be at least 1, not {self.dry_base!r}")
        strings = self.dry_sequence_breakers
        if not isinstance(strings, list | tuple) or not all(isinstance(s, str) for s in strings):
            raise InvalidArgument(f"dry_sequence_breakers must be a list of str, not {strings!r}")
        self.logit_bias = _checked_biases(self.logit_bias)
        if self.seed is None or whole("seed", self.seed, -1, MOST) < 0:
            self.seed = int(np.random.default_rng().integers(2**32))
        self._random = np.random.default_rng(self.seed)
        self._breakers = stages.SequenceBreakers(strings, None)

    @property
    def is_random(self) -> bool:
        """Whether the seed matters."""
        return self.temp > 0 or (self._has_xtc and self.xtc_probability < 1)

    def __call__(
        self,
        logits: Floats,
        past: Sequence[int] = (),
        ban: Collection[int] | np.ndarray = (),
        tokenizer: Tokenizer | None = None,
    ) -> int:
        """Draw a token from the `distribution`."""
        ids, probabilities = self.distribution(logits, past, ban, tokenizer)
        return int(ids[0] if self.temp == 0 else self._random.choice(ids, p=probabilities))

    def distribution(
        self,
        logits: Floats,
        past: Sequence[int] = (),
        ban: Collection[int] | np.ndarray = (),
        tokenizer: Tokenizer | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids that the chain leaves, likeliest first, and the probability of each.

        past: the tokens so far. ban: ids that must not be chosen, or a mask of them.
        tokenizer: for DRY, which otherwise sees no sequence breakers.
        """
        logits = self._adjusted(logits, past, ban, tokenizer)
        if self.temp == 0 and self.typical_p == 1 and not self._has_xtc:
            return np.array([logits.argmax()]), np.ones(1)  # no other stage drops the likeliest

        if self.top_n_sigma > 0:
            stages.top_n_sigma(logits, self.top_n_sigma)
        return self._after_top_k(stages.top_k(logits, self.top_k))

    def _after_top_k(self, left: stages.Candidates) -> tuple[np.ndarray, np.ndarray]:
        if self.typical_p < 1:
            left = stages.typical(left, self.typical_p, self.min_keep)
        left = stages.top_p(left, self.top_p, self.min_keep)
        left = stages.min_p(left, self.min_p, self.min_keep)
        return stages.temperature(self._after_xtc(left), self.temp)

    def _after_xtc(self, left: stages.Candidates) -> stages.Candidates:
        if self._has_xtc and self._random.random() < self.xtc_probability:
            return stages.xtc(left, self.xtc_threshold, self.min_keep)
        return left

    @property
    def _has_xtc(self) -> bool:
        return self.xtc_probability > 0 and self.xtc_threshold <= 0.5

    def _adjusted(
        self,
        logits: Floats,
        past: Sequence[int],
        ban: Collection[int] | np.ndarray,
        tokenizer: Tokenizer | None,
    ) -> Floats:
        """A copy, after the stages that favour or penalize particular tokens."""
        _check_finite(logits)
        logits = logits.copy()
        if len(ban):
            logits[ban if isinstance(ban, np.ndarray) else list(ban)] = -np.inf
        if self.logit_bias:
            whole("a token id in logit_bias", max(self.logit_bias), 0, len(logits) - 1)
            stages.logit_bias(logits, self.logit_bias)
            if logits.max() == -np.inf:
                raise InvalidArgument("logit_bias leaves no token to choose")
        penalties = self.repeat_penalty, self.frequency_penalty, self.presence_penalty
        if penalties != (1, 0, 0):
            stages.penalties(logits, _last(self.repeat_last_n, past), *penalties)
        if self.dry_multiplier:
            how = self.dry_multiplier, self.dry_base, self.dry_allowed_length
            recent = _last(self.dry_penalty_last_n, past)
            if self._breakers.tokenizer is not tokenizer:
                self._breakers = stages.SequenceBreakers(self.dry_sequence_breakers, tokenizer)
            stages.dry(logits, recent, *how, self._breakers)
        return logits


class TransformersSampler(Sampler):
    """transformers' order, in which the filters see the probabilities after the temperature."""

    def _after_top_k(self, left: stages.Candidates) -> tuple[np.ndarray, np.ndarray]:
        if self.temp == 0:
            return stages.temperature(left, 0)
        with np.errstate(over="ignore"):  # a tiny temperature is merely greedy
            left = left._replace(logits=(left.logits - left.logits[0]) / self.temp)
        left = stages.top_p(left, self.top_p, self.min_keep)
        left = stages.min_p(left, self.min_p, self.min_keep)
        if self.typical_p < 1:
            left = stages.typical(left, self.typical_p, self.min_keep)
        return stages.temperature(self._after_xtc(left), 1)


def _check_finite(logits: Floats) -> None:
    if not np.isfinite(logits).all():
        raise ModelError("the model's logits are not finite: its weights may be damaged")


def _last(n: int, tokens: Sequence[int]) -> Sequence[int]:
    return tokens if n < 0 else tokens[max(0, len(tokens) - n) :]


def _checked_biases(biases: Any) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise InvalidArgument(f"logit_bias must map token ids to numbers, not {biases!r:.60}")
    for id, bias in biases.items():
        whole("a token id in logit_bias", id, 0, 2**31)
        if not isinstance(bias, Real) or not (abs(float(bias)) <= 1e9 or bias == -math.inf):
            raise InvalidArgument(f"a logit_bias must be -inf or from -1e9 to 1e9, not {bias!r}")
    return dict(biases)


# The keys of a file: the option that each sets, its type and its range. A value
# beyond the range means to upstream what the range's end does.
_FILE_KEYS: dict[str, tuple[str, type, float, float]] = {
    "general.sampling.temp": ("temp", float, 0, 1e9),
    "general.sampling.top_k": ("top_k", int, 0, 2**31),
    "general.sampling.top_p": ("top_p", float, 0, 1),
    "general.sampling.min_p": ("min_p", float, 0, 1),
    "general.sampling.penalty_last_n": ("repeat_last_n", int, -1, 2**31),
    "general.sampling.penalty_repeat": ("repeat_penalty", float, 1e-9, 1e9),
    "general.sampling.xtc_probability": ("xtc_probability", float, 0, 1),
    "general.sampling.xtc_threshold": ("xtc_threshold", float, 0, 1),
    "refengine.sampling.typical_p": ("typical_p", float, 0, 1),
}
_SAMPLERS = {USUAL_SEQUENCE: Sampler, TRANSFORMERS_SEQUENCE: TransformersSampler}


def recommended_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `Sampler` that a GGUF file sets, for callers who do not."""
    options = {}
    for key, (option, kind, low, high) in _FILE_KEYS.items():
        if (value := metadata.get(key)) is not None:
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ModelError(f"{key} is {value!r}, not a number")
            # Upstream reads six decimals, which also undoes the rounding to float32.
            options[option] = kind(min(max(round(value, 6), low), high))
    return options


def sampler_for(metadata: Mapping[str, Any], given: Mapping[str, Any]) -> Sampler:
    """As a GGUF file recommends, but for the options that are given."""
    sequence = str(metadata.get("general.sampling.sequence") or USUAL_SEQUENCE)
    listed = metadata.get("refengine.sampling.unimplemented")
    lacking = list(map(str, listed)) if isinstance(listed, list) else []
    lacking += [] if sequence in _SAMPLERS else [f"the samplers {sequence}"]
    lacking += ["mirostat"] if np.any(metadata.get("general.sampling.mirostat")) else []
    if lacking and "temp" not in given:
        raise InvalidArgument(
            f"the model asks for {' and '.join(lacking)}, which is not implemented; "
            "give a temperature to generate without it"
        )
    return _SAMPLERS.get(sequence, Sampler)(**recommended_sampling(metadata) | dict(given))


@dataclass(frozen=True)
class Logprobs:
    """Natural logarithms of the model's own probabilities, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


def logprobs_of(logits: Floats, token: int, n_top: int) -> Logprobs:
    _check_finite(logits)
    values = log_softmax(logits)
    top = stages.top_k(logits, n_top).ids.tolist() if n_top else []
    return Logprobs(token, float(values[token]), {id: float(values[id]) for id in top})


def log_softmax(logits: Floats) -> np.ndarray:
    gaps = logits.astype(np.float64) - logits.max()
    return np.asarray(gaps - log(exp(gaps).sum()))
