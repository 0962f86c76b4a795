"""Telling noise from a fault, for `check`, `diff`, `fuzz` and `audit` alike.

Noise is a matter of chance: with other weights or tokens, other roundings and choices tip. A fault
stays. What can be varied, and how noise can be measured, depends on what the engine is compared
with. So each command takes its own readings, and `is_noise` decides.
"""

import math
from collections.abc import Callable, Collection, Iterable
from statistics import fmean
from typing import NamedTuple

from .bounds import BOUNDS

N_TRIALS = 8  # so that even a row which tips one time in four is hardly ever taken for a fault
_MARGIN = 4  # a bound rises to this many times the noise that was measured
_MOST_COPIES, _LEAST_SHARE, _CHANCE = 24, 0.02, 1e-5


class Reading(NamedTuple):
    error: float  # the NMSE between the engine and its reference
    noise: float = 0.0  # how far the reference is from itself, if that was measured


def raised(bound: float, noise: float) -> float:
    return max(bound, _MARGIN * noise)


def is_noise(
    first: Reading,
    trials: Iterable[Reading],
    bound: float = 0.0,
    n_agreeing: int = 1,
    tips_when_exact: bool = True,
) -> bool:
    """Whether an error is within the noise, or else is so in enough trials.

    trials: the same comparison with other weights or tokens. Only those needed are taken.
    tips_when_exact: as roundings to quants do. Otherwise an engine that is as precise as F32 in a
        trial has too little noise to tip a choice twice, and a fault in choosing may have picked
        right by luck. Such trials count only if no other disagrees.
    """
    noise, errors = first.noise, []
    if first.error <= raised(bound, noise):
        return True
    for trial in trials:
        noise = max(noise, trial.noise)
        errors.append(trial.error)
        agreeing = [error for error in errors if error <= raised(bound, noise)]
        if sum(tips_when_exact or error > BOUNDS["f32"] for error in agreeing) >= n_agreeing:
            return True
    return bool(errors) and len(agreeing) == len(errors)


def misses_too_often(
    errors_on: Callable[[int], Collection[float]],
    by_noise: Callable[[int], Collection[float]],
    bound: float,
) -> bool:
    """Whether a larger share of an engine's rows exceed the bound than noise takes beyond it.

    Each function takes a seed for the weights. A right engine is mostly let off after a few.
    """

    def share(errors: Collection[float]) -> float:
        return sum(not error <= bound for error in errors) / max(len(errors), 1)

    shares: list[float] = []
    expected = _LEAST_SHARE
    for seed in range(_MOST_COPIES):
        shares.append(share(errors_on(N_TRIALS + seed)))
        if len(shares) % 4:
            continue
        if len(shares) == 4 and fmean(shares) > 2 * expected:
            expected += fmean(share(by_noise(each)) for each in range(_MOST_COPIES))
        if (found := min(fmean(shares), 0.999)) <= 2 * expected:
            return False
        # Chernoff's bound on the chance of this mean, which holds even if rows miss together.
        divergence = found * math.log(found / expected)
        divergence += (1 - found) * math.log((1 - found) / (1 - expected))
        if math.exp(-len(shares) * divergence) < _CHANCE:
            return True
    return False


def like_noise(bound: float) -> float:
    """A nudge about as large as the roundings that this bound allows for."""
    return min(math.sqrt(bound) / 5, 0.01)
