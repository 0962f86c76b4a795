"""Looking for new divergences between an engine and ours, and shrinking them."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import hypothesis

from refengine.errors import InvalidArgument
from refengine.models.model import Model
from refengine.oracle.compare import checking, scenario_verdicts
from refengine.oracle.compare.results import step_of
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import play
from refengine.oracle.formats import goldens
from refengine.oracle.formats.protocol import Engine, Reply, Unsupported
from refengine.oracle.formats.scenario import Answer, Scenario, numbers
from refengine.oracle.tiny.variants import VARIANTS
from refengine.quirks.names import FAILED_LOAD_RESIDUE, LOST_WINDOW, QUIRKS

from .strategies import OPERATIONS, scenarios

_SECONDS_TO_SHRINK = 25


@dataclass(frozen=True)
class Finding:
    scenario: Scenario  # it ends with the step that diverges
    detail: str
    defect: str | None = None  # the known defect that explains it

    @property
    def name(self) -> str:
        digest = hashlib.sha256(self.scenario.model_dump_json(exclude={"about"}).encode())
        return f"{self.defect or 'divergence'}-{digest.hexdigest()[:8]}"


def defects_of(engine: Engine) -> set[str]:
    checks = checking.collect([goldens.BUILT_IN / "defects"])
    return {name for result in checking.run_all(checks, engine, None) for name in result.defects}


class _Stop(BaseException):
    """Not an Exception, which Hypothesis would take for a failure."""


class _Diverged(Exception):
    pass


class Fuzzer:
    def __init__(
        self, engine: Engine, known: Iterable[str], kinds: Sequence[str], exact_layout: bool
    ) -> None:
        """`known` defects are reproduced by our engine, so that they hide nothing behind them."""
        self.engine, self.known, self.exact_layout = engine, set(known), exact_layout
        self.n_operations = self.n_scenarios = self.n_noisy = 0
        offers = engine.capabilities()

        def offered(names: Iterable[str], listed: list[str] | None) -> list[str]:
            return [name for name in names if listed is None or name.split("+")[0] in listed]

        choices = (
            offered(kinds or VARIANTS, offers.architectures),
            offered(OPERATIONS, offers.operations),
            offered(["f32"] * 5 + ["q8_0"], offers.cache_types),
        )
        if not all(choices):
            raise InvalidArgument("the engine supports no model, operation or cache that we make")
        self._scenarios = scenarios(*choices)

    def search(
        self, seed: int, seconds: float, most_operations: float, on_progress: Callable[[], object]
    ) -> Iterator[Finding]:
        """A known defect is set aside once found. Anything else would only be found again."""
        deadline = time.monotonic() + seconds

        def is_spent() -> bool:
            on_progress()
            return time.monotonic() > deadline or self.n_operations >= most_operations

        round = 0
        while not is_spent():
            round += 1
            if found := self._round(f"{seed} {round}", is_spent):
                defect = self._explain(found.scenario)
                yield Finding(found.scenario, found.detail, defect)
                if defect is None:
                    return
                self.known.add(defect)

    def needed_by(self, found: Finding) -> list[str]:
        """The known defects that a finding passes through on its way."""

        def detail(quirks: set[str]) -> str | None:
            again = self._compare(found.scenario, quirks)[0]
            return again.detail if again else None

        return [name for name in sorted(self.known) if detail(self.known - {name}) != found.detail]

    def _round(self, seed: str, is_spent: Callable[[], bool]) -> Finding | None:
        findings: list[tuple[float, Finding]] = []

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=300,
            deadline=None,
            database=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
            report_multiple_bugs=False,
        )
        @hypothesis.given(self._scenarios)
        def agree(scenario: Scenario) -> None:
            if time.monotonic() > findings[0][0] + _SECONDS_TO_SHRINK if findings else is_spent():
                raise _Stop
            if found := self.divergence(scenario, self.known):
                findings.append((time.monotonic(), found))
                raise _Diverged

        with suppress(_Stop, _Diverged, hypothesis.errors.Flaky):  # flaky: the engine varies
            agree()
        shortest = min(reversed(findings), key=lambda f: len(f[1].scenario.steps), default=None)
        return shortest and self._without_spare_steps(shortest[1])

    def _without_spare_steps(self, found: Finding) -> Finding:
        """Hypothesis may have run out of time, and it keeps the least length that it drew."""
        for i in reversed(range(len(found.scenario.steps) - 1)):
            fields = found.scenario.model_dump(exclude_unset=True)
            with suppress(ValueError, IndexError):  # a load has lost its save, or i is gone
                del fields["steps"][i]
                found = self.divergence(Scenario.model_validate(fields), self.known) or found
        return found

    def _explain(self, scenario: Scenario) -> str | None:
        candidates = (name for name in QUIRKS if name not in self.known)
        return next(
            (c for c in candidates if not self.divergence(scenario, self.known | {c})), None
        )

    def divergence(self, scenario: Scenario, quirks: set[str]) -> Finding | None:
        found, is_numeric = self._compare(scenario, quirks)
        if found and is_numeric and scenario.is_sensitive():
            # Noise can tip a rounding or a choice, and a tie can go either way. A fault shows
            # with other weights too.
            for seed in 1, 2:
                other = found.scenario.model.model_copy(update={"seed": seed})
                if not self._compare(found.scenario.model_copy(update={"model": other}), quirks)[0]:
                    self.n_noisy += 1
                    return None
        return found

    def _compare(self, scenario: Scenario, quirks: set[str]) -> tuple[Finding | None, bool]:
        model, _ = scenario.model.load()
        played, trouble = scenario_verdicts.transcript(scenario, self.engine, model)
        self.n_scenarios, self.n_operations = self.n_scenarios + 1, self.n_operations + len(played)
        expected = list(_while_it_can_be_told(scenario, model, played, quirks))
        if len(expected) < len(played):
            played, trouble = played[: len(expected)], None
        comparison = scenario_verdicts.compare(scenario, model, played, expected, quirks)
        detail = comparison.behaviour or (comparison.layout if self.exact_layout else None)
        if not detail and trouble and not isinstance(trouble, Unsupported):
            detail = str(trouble)
        if not detail:
            return None, False
        steps = scenario.steps[: max(step_of(detail), 0) + 1]
        return Finding(scenario.model_copy(update={"steps": steps}), detail), comparison.is_numeric


def _while_it_can_be_told(
    scenario: Scenario, model: Model, played: list[tuple[Any, Reply]], quirks: set[str]
) -> Iterator[Reply]:
    """Our answers to the steps that the engine played, until a defect leaves it no right one."""
    ours = play(scenario, OurEngine(quirks=quirks), model)
    try:
        for (request, reply), (_, answer) in zip(played, ours, strict=False):
            if _is_past_telling(request, reply, answer, quirks):
                return
            yield answer
    except InvalidArgument:
        # With sub-caches that disagree, a token can evict itself from the window and see nothing.
        if LOST_WINDOW not in quirks:
            raise
        scenario_verdicts.answers(scenario, model)  # if this raises too, the fault is our own


def _is_past_telling(request: Any, reply: Answer, ours: Answer, quirks: set[str]) -> bool:
    """Whether a known defect has left the engine reading whatever some cells last held."""
    if request.op == "load":
        return FAILED_LOAD_RESIDUE in quirks and ours.returns is reply.returns is False
    cells = ours.cells or {}
    if "indexer" in cells and "recurrent" in cells:
        # With lost-window a position can be decoded twice, and blocks then follow the cells' order.
        held = [(s, pos) for run in cells["indexer"] for s in run.seqs for pos in numbers(run.pos)]
        if len(set(held)) < len(held):
            return True
    slots = ours.slots or {}  # these two part only with the quirk failed-decode-head
    return "indexer" in slots and slots["indexer"] != next(iter(slots.values()))
