"""Playing a scenario on an engine, and judging all of its answers."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import Any

from refengine.errors import Error
from refengine.kernels.formats import format_named
from refengine.models.model import Model
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import play
from refengine.oracle.formats.arithmetic import UPSTREAM, Arithmetic
from refengine.oracle.formats.protocol import Engine, EngineError, Reply, Unsupported
from refengine.oracle.formats.scenario import Answer, Scenario

from .bounds import BOUNDS, logit_bound, with_need
from .other_weights import moved_by_chance, nudged
from .results import Result
from .verdicts import Comparison, logit_errors

_NUDGE = 0.5  # enough to make every choice of experts or cells a new one


def overridden(scenario: Scenario, flash_attn: bool | None) -> Scenario:
    """Flash attention's noise would tip a choice of experts or cells, so those keep their own."""
    options = scenario.context
    if flash_attn in (None, options.flash_attn) or scenario.model.chooses():
        return scenario
    if format_named(options.type_v).quantized:
        raise Unsupported("a quantized V cache needs flash attention")
    scenario = scenario.model_copy(deep=True)
    scenario.context.flash_attn = bool(flash_attn)
    scenario._recorded_with = options
    for step in scenario.steps:
        if step.expect:
            step.expect.state = None  # V's layout changes
    return scenario


def run_scenario(name: str, scenario: Scenario, engine: Engine) -> Result:
    recorded = [step.expect or Answer() for step in scenario.steps]
    model, _ = scenario.model.load()
    if isinstance(engine, OurEngine):
        engine = OurEngine(engine.kernels, scenario.quirks, engine.n_threads)
    if not any(answer.model_dump(exclude_none=True) for answer in recorded):
        answers(scenario, model, scenario.quirks)  # to point out mistakes
        return Result(name, "skipped", "it has no recorded answers; `refengine record` adds them")

    played, trouble = transcript(scenario, engine, model)
    comparison = judge(scenario, engine, model, played, recorded, scenario.quirks)
    if scenario.quirks and not isinstance(engine, OurEngine):
        # The recording has all of its defects. An engine may have mended any of them.
        closest = {
            some: judge(scenario, engine, model, played, answers(scenario, model, some), some)
            for n in range(len(scenario.quirks))
            for some in combinations(scenario.quirks, n)
        } | {tuple(scenario.quirks): comparison}
        comparison = closest[()]
        if (defects := min(closest, key=lambda some: _distance(closest[some]))) and not trouble:
            return Result(name, "defect", comparison.behaviour or comparison.layout or "", defects)
    if comparison.behaviour:
        return Result(name, "failed", comparison.behaviour, error=comparison.error)
    if trouble:
        answers(scenario, model, scenario.quirks)  # was it the scenario's fault?
        raise trouble
    bound = partial(bound_for, scenario, model)
    detail = with_need(comparison.layout or "", comparison.worst, bound)
    return Result(name, "layout" if comparison.layout else "passed", detail)


def _distance(comparison: Comparison) -> int:
    return 2 if comparison.behaviour else 1 if comparison.layout else 0


def transcript(
    scenario: Scenario, engine: Engine, model: Model, trace: bool = False
) -> tuple[list[tuple[Any, Reply]], Error | None]:
    """As far as the engine got, and what stopped it."""
    played: list[tuple[Any, Reply]] = []
    try:
        for exchange in play(scenario, engine, model, trace):
            played.append(exchange)
    except (EngineError, Unsupported) as error:
        return played, error
    return played, None


def answers(scenario: Scenario, model: Model, quirks: Iterable[str] = ()) -> list[Reply]:
    """Ours, computed now. They are never stored."""
    return [reply for _, reply in play(scenario, OurEngine(quirks=quirks), model)]


def bound_for(scenario: Scenario, model: Model, arithmetic: Arithmetic = UPSTREAM) -> float:
    options = [scenario.context, scenario._recorded_with or scenario.context]
    return max(logit_bound(model, each, arithmetic) for each in options)


def judge(
    scenario: Scenario,
    engine: Engine,
    model: Model,
    played: list[tuple[Any, Reply]],
    expected: Sequence[Answer],
    quirks: Collection[str] = (),
) -> Comparison:
    """As `compare`, by the engine's own arithmetic, and with no alarm at logits that chance moved.

    `quirks` are those with which our engine gives the answers expected.
    """
    arithmetic = engine.capabilities().arithmetic
    comparison = compare(scenario, model, played, expected, quirks, arithmetic)
    # In F32 there is next to no noise, and our own engine has the same bits everywhere.
    is_steady = comparison.bound <= BOUNDS["f32"] or isinstance(engine, OurEngine)
    if is_steady or comparison.error is None:
        return comparison
    bound = comparison.bound

    def through(places: Collection[tuple[int, int]]) -> Scenario:
        return scenario.model_copy(update={"steps": scenario.steps[: max(places)[0] + 1]})

    def errors_on(seed: int, places: set[tuple[int, int]]) -> dict[tuple[int, int], float]:
        with nudged(model, _NUDGE, seed) as other:
            again, _ = transcript(through(places), engine, other)
            return _errors(again, answers(through(places), other, quirks))

    beyond = [place for place, e in _errors(played, expected).items() if bound < e < math.inf]
    if not beyond:  # but for a NaN
        return comparison
    # Our engine can stand in for a recording only where the two agree.
    ours = _errors(play(through(beyond), OurEngine(quirks=quirks), model), expected)
    suspects = {place: bound for place in beyond if ours.get(place, math.inf) <= bound}
    noisy = moved_by_chance(suspects, errors_on, bound_for(scenario, model) >= BOUNDS["quantized"])
    return compare(scenario, model, played, expected, quirks, arithmetic, noisy)


def _errors(
    played: Iterable[tuple[Any, Reply]], expected: Iterable[Answer]
) -> dict[tuple[int, int], float]:
    """By step and row."""
    return {
        (step, row): error
        for step, ((_, found), wanted) in enumerate(zip(played, expected, strict=False))
        for row, error in enumerate(logit_errors(found, wanted))
    }


def compare(
    scenario: Scenario,
    model: Model,
    played: list[tuple[Any, Reply]],
    expected: Sequence[Answer],
    quirks: Iterable[str] = (),
    arithmetic: Arithmetic = UPSTREAM,
    noisy: Collection[tuple[int, int]] = (),
) -> Comparison:
    bound, has_window = bound_for(scenario, model, arithmetic), "swa" in model._network.layout
    comparison = Comparison(bound, has_window, arithmetic.sums == "f32", noisy)
    for index, ((request, found), wanted) in enumerate(zip(played, expected, strict=False)):
        before = replace(comparison)
        comparison.add(index, request, found, wanted)
        if comparison.behaviour:
            if found.masks != wanted.masks:  # once more, knowing whose mask each is
                ours = OurEngine(quirks=[*scenario.quirks, *quirks])
                list(islice(play(scenario, ours, model), index + 1))
                before.add(index, request, found, wanted, ours.tokens_in_order())
                return before
            break
    return comparison
