"""One verdict for each scenario and each kernel case."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from refengine.errors import Error, InvalidArgument
from refengine.oracle.engines.basic import BeyondTier
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import compute
from refengine.oracle.engines.process import Hung
from refengine.oracle.formats import goldens
from refengine.oracle.formats.kernel_cases import Case
from refengine.oracle.formats.protocol import Engine, EngineError, NoAnswer, Unsupported
from refengine.oracle.formats.scenario import Scenario
from refengine.oracle.formats.text_cases import TextCases

from .kernel_verdicts import kernel_result
from .results import Result
from .scenario_verdicts import run_scenario
from .text_verdicts import run_text

_MOST_HANGS = 3  # in a row


@dataclass(frozen=True)
class Check:
    name: str
    path: Path
    golden: Scenario | Case | TextCases | None
    judge: Callable[[str, Any], Result] | None = None  # a server's, in place of the usual one


def collect(paths: Iterable[Path], keyword: str = "") -> list[Check]:
    checks = []
    for path in goldens.find(list(paths) or [goldens.BUILT_IN]):
        name = str(goldens.name_of(path))
        if keyword not in name and goldens.is_built_in_scenario(path):
            continue  # reading a thousand files would take longer than checking a few
        if isinstance(document := goldens.load(path), Scenario):
            checks.append(Check(name, path, document))
        elif isinstance(document, TextCases):
            for case in document.cases:
                alone = document.model_copy(update={"cases": [case]})  # it keeps its vocabulary
                checks.append(Check(f"{name}/{case.name}", path, alone))
        else:
            checks += [Check(f"{name}/{case.name}", path, case) for case in document.cases]
    return selected(checks, keyword)


def selected(checks: list[Check], keyword: str) -> list[Check]:
    """Those whose name contains `keyword`, or the one whose name it is."""
    return [c for c in checks if c.name == keyword] or [c for c in checks if keyword in c.name]


def run_all(checks: Iterable[Check], engine: Engine, flash_attn: bool | None) -> Iterator[Result]:
    try:
        engine.capabilities()
    except NoAnswer as error:
        yield Result("hello", "failed", error.mismatch)
        return
    n_hangs = 0
    for check in checks:
        if n_hangs == _MOST_HANGS:
            yield Result(check.name, "skipped", reason=f"the engine hung {n_hangs} times in a row")
            continue
        start, result = time.monotonic(), run(check, engine, flash_attn)
        yield replace(result, seconds=time.monotonic() - start)
        if result.status not in ("skipped", "unsupported"):
            n_hangs = n_hangs + 1 if result.hung else 0


def run(check: Check, engine: Engine, flash_attn: bool | None = None) -> Result:
    try:
        if check.judge:
            result = check.judge(check.name, engine)
        elif isinstance(check.golden, Scenario):
            result = run_scenario(check.name, check.golden, engine, flash_attn)
        elif isinstance(check.golden, TextCases):
            result = run_text(check.name, check.golden, engine)
        elif check.golden is None or check.golden.expect is None:
            result = Result(check.name, "skipped", reason="it has no recorded answer")
        else:
            if not isinstance(engine, OurEngine):  # for its checks: ggml would read out of bounds
                compute(check.golden, OurEngine("spec"))
            found, arithmetic = compute(check.golden, engine), engine.capabilities().arithmetic
            result = kernel_result(check.name, check.golden, found, arithmetic)
    except Unsupported as error:
        return Result(
            check.name, "unsupported", error.mismatch, beyond_tier=isinstance(error, BeyondTier)
        )
    except EngineError as error:
        return Result(check.name, "failed", error.mismatch, hung=isinstance(error, Hung))
    except Error as error:
        raise InvalidArgument(f"{check.path}: {error}") from None
    if isinstance(engine, OurEngine) and result.status in ("layout", "tie"):
        return replace(result, status="failed")  # we claim to be exact
    return result
