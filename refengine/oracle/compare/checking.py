"""One verdict for each scenario and each kernel case."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from pathlib import Path
from typing import Any

from refengine.errors import Error, InvalidArgument
from refengine.kernels.formats import format_named
from refengine.models.model import Model
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import compute, play
from refengine.oracle.engines.process import Hung
from refengine.oracle.formats import goldens
from refengine.oracle.formats.kernel_cases import Case
from refengine.oracle.formats.protocol import Engine, EngineError, Reply, Unsupported
from refengine.oracle.formats.scenario import Answer, Scenario

from .kernel_verdicts import kernel_difference
from .verdicts import Comparison, logit_bound

STATUSES = {
    "passed": "it answered as expected",
    "failed": "its behaviour is wrong, or it crashed or hung",
    "defect": "it has a known defect of upstream",
    "layout": "its behaviour is right, with other cells, state bytes or order of sums",
    "tie": "it differs only in values that lie on a rounding tie",
    "accepted": "it failed, as the baseline says it does",
    "unsupported": "it says that it cannot do this",
    "skipped": "nothing was compared",
}
_MOST_HANGS = 3  # in a row


@dataclass(frozen=True)
class Check:
    name: str
    path: Path
    golden: Scenario | Case


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    detail: str = ""
    defects: tuple[str, ...] = ()
    hung: bool = False


def collect(paths: Iterable[Path], keyword: str = "") -> list[Check]:
    """Those whose name contains `keyword`, or the one whose name it is."""
    checks = []
    for path in goldens.find(list(paths) or [goldens.BUILT_IN]):
        name = str(goldens.name_of(path))
        if keyword not in name and goldens.is_built_in_scenario(path):
            continue  # reading a thousand files would take longer than checking a few
        if isinstance(document := goldens.load(path), Scenario):
            checks.append(Check(name, path, document))
        else:
            checks += [Check(f"{name}/{case.name}", path, case) for case in document.cases]
    return [c for c in checks if c.name == keyword] or [c for c in checks if keyword in c.name]


def run_all(checks: Iterable[Check], engine: Engine, flash_attn: bool | None) -> Iterator[Result]:
    try:
        engine.capabilities()
    except (EngineError, Unsupported) as error:
        yield Result("hello", "failed", str(error))
        return
    n_hangs = 0
    for check in checks:
        if n_hangs == _MOST_HANGS:
            yield Result(check.name, "skipped", f"the engine hung {n_hangs} times in a row")
            continue
        yield (result := run(check, engine, flash_attn))
        if result.status not in ("skipped", "unsupported"):
            n_hangs = n_hangs + 1 if result.hung else 0


def run(check: Check, engine: Engine, flash_attn: bool | None = None) -> Result:
    try:
        if isinstance(check.golden, Scenario):
            result = _run_scenario(check.name, _overridden(check.golden, flash_attn), engine)
        elif check.golden.expect is None:
            result = Result(check.name, "skipped", "it has no recorded answer")
        else:
            if not isinstance(engine, OurEngine):  # for its checks: ggml would read out of bounds
                compute(check.golden, OurEngine("spec"))
            result = Result(
                check.name, *kernel_difference(check.golden, compute(check.golden, engine))
            )
    except Unsupported as error:
        return Result(check.name, "unsupported", str(error))
    except EngineError as error:
        return Result(check.name, "failed", str(error), hung=isinstance(error, Hung))
    except Error as error:
        raise InvalidArgument(f"{check.path}: {error}") from None
    if isinstance(engine, OurEngine) and result.status in ("layout", "tie"):
        return replace(result, status="failed")  # we claim to be exact
    return result


def _overridden(scenario: Scenario, flash_attn: bool | None) -> Scenario:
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


def _run_scenario(name: str, scenario: Scenario, engine: Engine) -> Result:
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


def step_of(detail: str) -> int:
    """The step that a failure names, or -1 if it came before any."""
    found = re.match(r"step (\d+)", detail)
    return int(found[1]) if found else -1
