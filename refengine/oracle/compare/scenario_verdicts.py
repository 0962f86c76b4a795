"""Playing a scenario on an engine, and judging all of its answers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

from refengine.errors import Error
from refengine.kernels.formats import format_named
from refengine.models.model import Model
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import play
from refengine.oracle.formats.protocol import Engine, EngineError, Reply, Unsupported
from refengine.oracle.formats.scenario import Answer, Scenario

from .results import Result
from .verdicts import Comparison, logit_bound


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
    comparison = compare(scenario, model, played, recorded)
    if scenario.quirks and not isinstance(engine, OurEngine):
        # The recording has all of its defects. An engine may have mended any of them.
        closest = {
            some: compare(scenario, model, played, answers(scenario, model, some))
            for n in range(len(scenario.quirks))
            for some in combinations(scenario.quirks, n)
        } | {tuple(scenario.quirks): comparison}
        comparison = closest[()]
        if (defects := min(closest, key=lambda some: _distance(closest[some]))) and not trouble:
            return Result(name, "defect", comparison.behaviour or comparison.layout or "", defects)
    if comparison.behaviour:
        return Result(name, "failed", comparison.behaviour)
    if trouble:
        answers(scenario, model, scenario.quirks)  # was it the scenario's fault?
        raise trouble
    return Result(name, "layout" if comparison.layout else "passed", comparison.layout or "")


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


def bound_for(scenario: Scenario, model: Model) -> float:
    options = [scenario.context, scenario._recorded_with or scenario.context]
    return max(logit_bound(model, each) for each in options)


def compare(
    scenario: Scenario,
    model: Model,
    played: list[tuple[Any, Reply]],
    expected: Sequence[Answer],
    quirks: Iterable[str] = (),
) -> Comparison:
    comparison = Comparison(bound_for(scenario, model), "swa" in model._network.layout)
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
