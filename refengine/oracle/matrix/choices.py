"""Picking a golden's tokens so that no choice of experts or cells is a near tie.

Another engine's rounding would tip such a choice, and its logits would then be far off with no
mistake made. A seed for the whole model does not help: among hundreds of choices some are close.
So each position gets the token whose choices stand the most noise. Our engine picks only these
questions. The answers are upstream's.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from refengine.context import Context
from refengine.kernels.jit import Floats, Ints
from refengine.oracle.formats.scenario import Decode, Run, Scenario
from refengine.oracle.tiny.seeded import seeded_floats

# Amplitudes of uniform noise, as shares of the root mean square of what decides a choice.
NOISES = 0.02, 0.04, 0.07, 0.1, 0.15, 0.2
_N_DRAWS = 12
_N_TRIED = 10  # tokens for a position whose logits are not compared, so that it matters less


def with_clear_choices(scenario: Scenario) -> Scenario:
    """For a scenario that a basic engine can play. Its counts become lists of tokens."""
    if not scenario.model.chooses():
        return scenario
    scenario, probe = scenario.model_copy(deep=True), Probe(scenario)
    n_vocab = probe.context.model.n_vocab
    for index, step in enumerate(scenario.steps):
        assert isinstance(step, Decode)
        for i, run in enumerate(step.batch):
            ids, tokens = run.ids(index, i, n_vocab), []
            for n, seeded in enumerate(ids):
                n_tried = n_vocab if run.wants_logits(n, len(ids)) else _N_TRIED
                tokens.append(probe.add_clearest([(seeded + k) % n_vocab for k in range(n_tried)]))
            fields = run.model_dump(exclude_unset=True, exclude={"count"})
            step.batch[i] = Run.model_validate(fields | {"tokens": tokens})
    return scenario


class Probe:
    """A context that makes each choice again under noise, to see how much it takes to tip it."""

    def __init__(self, scenario: Scenario) -> None:
        options = scenario.context.model_dump()
        self.context = Context(scenario.model.load()[0], **options, kernels="spec", n_threads=1)
        self._noise = math.inf
        kernels = self.context.kernels
        for name, chosen in (
            ("route", _experts),
            ("select_cells", _cells),
            ("select_blocks", _cells),
        ):
            setattr(kernels, name, self._probing(getattr(kernels, name), chosen))

    def add(self, token: int) -> float:
        """Decode it, and return the most of `NOISES` that all of its choices stand, or 0."""
        self._noise = NOISES[-1]
        self.context.decode(token, logits="none")
        return self._noise

    def add_clearest(self, tokens: list[int]) -> int:
        before, stood = self.context.save_state(), {}
        for token in tokens:
            stood[token] = self.add(token)
            if stood[token] == NOISES[-1]:
                return token
            self.context.load_state(before)
        self.add(clearest := max(stood, key=stood.__getitem__))
        return clearest

    def _probing(self, kernel: Callable[..., Any], chosen: Callable[..., Any]) -> Any:
        def probing(x: Floats, *others: Any) -> Any:
            result = kernel(x, *others)
            exact, draws = chosen(*result), _draws(x.shape) * np.sqrt(np.square(x).mean())

            def stands(noise: float) -> bool:
                return all(chosen(*kernel(x + noise * draw, *others)) == exact for draw in draws)

            to_try = [noise for noise in reversed(NOISES) if noise <= self._noise]
            self._noise = next(filter(stands, to_try), 0.0)
            return result

        return probing


@cache
def _draws(shape: tuple[int, ...]) -> Floats:
    half = seeded_floats("noise", _N_DRAWS // 2, *shape)
    return np.concatenate([half, -half])


def _experts(chosen: Ints, weights: Floats) -> set[int]:
    return set(chosen[0].tolist())


def _cells(cells: Ints, spans: Ints) -> list[set[int]]:
    """Of one token: a set for each head that picks its own."""
    by_head = zip(np.atleast_2d(cells), spans.reshape(-1, 2), strict=True)
    return [set(picked[start:stop].tolist()) for picked, (start, stop) in by_head]
