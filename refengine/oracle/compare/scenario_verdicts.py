"""Playing a scenario on an engine, and judging all of its answers."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from statistics import median
from typing import Any

import numpy as np

from refengine.errors import Error
from refengine.kernels.formats import format_named
from refengine.models.model import Model
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import model_for, play
from refengine.oracle.formats.arithmetic import UPSTREAM, Arithmetic
from refengine.oracle.formats.protocol import DecodeTokens, Engine, EngineError, Reply, Unsupported
from refengine.oracle.formats.scenario import Answer, Scenario
from refengine.quirks.names import STATE_COPY_TOO_LONG, WINDOW_IGNORED

from .bounds import BOUNDS, logit_bound, with_need
from .other_weights import MARGIN, is_beyond_chance, like_noise, moved_by_chance, nudged
from .results import Result
from .verdicts import Comparison, logit_errors

_NUDGE = 0.5  # enough to make every choice of experts or cells a new one
_PAST_DOUBT = 20  # times its bound, which only a tipped choice takes a right engine to
_N_PROBES = 5  # sets of weights on which noise is measured

Row = tuple[int, int]  # of logits: its step, and its place among that step's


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
    model = model_for(engine.capabilities(), scenario, scenario.model.load()[0])
    if scenario.recorded:
        quirks = dict.fromkeys([*scenario.quirks, *_unnamed_quirks(scenario, model)])
        scenario = scenario.model_copy(update={"quirks": list(quirks)})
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
        comparison = closest[defects]  # if it was stopped, its defects are still no failure
    if comparison.behaviour:
        # The worst row of all, so that a small error in a baseline cannot hide a large one.
        errors = [e for row, e in _errors(played, recorded).items() if row not in comparison.noisy]
        worst = comparison.error and float(np.max([0, *errors]))
        return Result(name, "failed", comparison.behaviour, error=worst)
    if trouble:
        answers(scenario, model, scenario.quirks)  # was it the scenario's fault?
        raise trouble
    bound = partial(bound_for, scenario, model)
    detail = with_need(comparison.layout or "", comparison.worst, bound)
    return Result(name, "layout" if comparison.layout else "passed", detail)


def _unnamed_quirks(scenario: Scenario, model: Model) -> list[str]:
    """Upstream's recording has these defects, whether or not the scenario's author knew of them."""
    is_recurrent = any(shape.recurrent for shape in model.network.layout.values())
    copies_a_start = any(step.op == "seq_cp" and step.p1 >= 0 for step in scenario.steps)
    applies = {
        WINDOW_IGNORED: has_mask_window(model),
        STATE_COPY_TOO_LONG: is_recurrent and copies_a_start,
    }
    return [name for name in applies if applies[name]]


def has_mask_window(model: Model) -> bool:
    """Whether it has a sliding window that upstream does not apply."""
    return any(getattr(shape, "mask_window", None) for shape in model.network.layout.values())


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
    arithmetic, errors = engine.capabilities().arithmetic, _errors(played, expected)

    def errors_on(seed: int, rows: set[Row]) -> dict[Row, float]:
        with nudged(model_for(engine.capabilities(), scenario, model), _NUDGE, seed) as other:
            again, _ = transcript(_through(scenario, rows), engine, other)
            return _errors(again, answers(_through(scenario, rows), other, quirks))

    def held_to(bound: float, n_steps: int) -> Comparison:
        empty = Comparison(bound, "swa" in model.network.layout, arithmetic.sums == "f32")
        comparison = compare(scenario, model, played[:n_steps], expected, quirks, replace(empty))
        beyond = [row for row, e in errors.items() if row[0] < n_steps and bound < e < math.inf]
        # In F32 there is next to no noise, and our own engine has the same bits everywhere.
        is_steady = bound <= BOUNDS["f32"] or isinstance(engine, OurEngine)
        is_fixed = getattr(engine, "is_server", False)  # it cannot be given other weights
        if is_steady or is_fixed or comparison.error is None or not beyond:
            return comparison
        if errors[min(beyond)] > _PAST_DOUBT * bound and not scenario.model.chooses():
            return comparison  # trying again would only cost a slow engine minutes
        # Our engine can stand in for a recording only where the two agree.
        needed = _through(scenario, beyond)
        ours = _errors(play(needed, OurEngine(quirks=quirks), model), expected)
        bounds = {row: bound for row in beyond if ours.get(row, math.inf) <= bound}
        if scenario.model.chooses() and bound > BOUNDS["f16"] and arithmetic.sums != "f32":
            noise = _usual_noise(needed, model, quirks, like_noise(bound))
            bounds = {row: max(bound, MARGIN * noise.get(row, 0)) for row in bounds}
        is_quantized = bound_for(scenario, model) >= BOUNDS["quantized"]
        empty.noisy = moved_by_chance(bounds, errors_on, is_quantized)
        if empty.noisy and scenario.model.chooses():
            if _tips_too_often(scenario, model, quirks, bound, errors, errors_on):
                empty.noisy = set()
        return compare(scenario, model, played[:n_steps], expected, quirks, empty)

    if not arithmetic.sums and bound_for(scenario, model) <= BOUNDS["f32"]:
        if (step := _where_f32_ends(played, errors)) is not None:
            # Only an operation on the cache can have rounded, which costs less than this bound.
            if (sharper := held_to(BOUNDS["f16"], step + 1)).behaviour:
                return sharper
    return held_to(bound_for(scenario, model, arithmetic), len(played))


def _where_f32_ends(played: list[tuple[Any, Reply]], errors: dict[Row, float]) -> int | None:
    """The first decode with a row less precise than F32, if narrow sums cannot be the reason.

    They cannot if another of its rows is precise, as all were in a batch at least as large.
    """
    largest = 0
    for step, (request, reply) in enumerate(played):
        if isinstance(request, DecodeTokens) and not reply.returns:
            precise = [error <= BOUNDS["f32"] for row, error in errors.items() if row[0] == step]
            if not any(precise):
                return None
            if not all(precise):
                return step if len(request.tokens) <= largest else None
            largest = max(largest, len(request.tokens))
    return None


def _through(scenario: Scenario, rows: Collection[Row]) -> Scenario:
    return scenario.model_copy(update={"steps": scenario.steps[: max(rows)[0] + 1]})


def _usual_noise(
    scenario: Scenario, model: Model, quirks: Collection[str], amount: float
) -> dict[Row, float]:
    """After hundreds of choices some have tipped whatever the weights, so ours measures how far."""
    probes = []
    for seed in range(_N_PROBES):
        with nudged(model, _NUDGE, seed) as other, nudged(other, amount, -1) as near:
            moved = play(scenario, OurEngine(quirks=quirks), near)
            probes.append(_errors(moved, answers(scenario, other, quirks)))
    return {row: median(probe[row] for probe in probes) for row in probes[0]}


def _tips_too_often(
    scenario: Scenario,
    model: Model,
    quirks: Collection[str],
    bound: float,
    errors: dict[Row, float],
    errors_on: Callable[[int, set[Row]], dict[Row, float]],
) -> bool:
    """A wrong rule for choosing may pick right for most tokens, so any one row looks like chance.

    Then the share of rows that miss is held against the share that the engine's own noise explains.
    """
    if not (usual := [error for error in errors.values() if error <= bound]):
        return False
    amount = 2 * math.sqrt(median(usual))  # a nudge that moves logits a few times as far
    tipped = max(bound, 500 * median(usual))  # which that nudge reaches only by tipping a choice

    def share_beyond(found: dict[Row, float]) -> float:
        return sum(not error <= tipped for error in found.values()) / max(len(found), 1)

    def by_noise(seed: int) -> float:
        with nudged(model, _NUDGE, seed) as other, nudged(other, amount, -1) as near:
            moved = play(scenario, OurEngine(quirks=quirks), near)
            return share_beyond(_errors(moved, answers(scenario, other, quirks)))

    return is_beyond_chance(lambda seed: share_beyond(errors_on(seed, set(errors))), by_noise)


def _errors(played: Iterable[tuple[Any, Reply]], expected: Iterable[Answer]) -> dict[Row, float]:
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
    comparison: Comparison | None = None,
) -> Comparison:
    """Fill in `comparison`, which by default has the bounds of upstream's arithmetic."""
    has_window = "swa" in model.network.layout
    comparison = comparison or Comparison(bound_for(scenario, model), has_window)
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
