"""Looking for new divergences between an engine and ours, and shrinking them."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import hypothesis

from refengine.errors import InvalidArgument
from refengine.models.model import Model
from refengine.oracle.compare import scenario_verdicts, suite
from refengine.oracle.compare.noise import Reading, is_noise
from refengine.oracle.compare.scenario_verdicts import Transcript
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import play
from refengine.oracle.engines.process import OutOfTime
from refengine.oracle.formats import goldens
from refengine.oracle.formats.mismatch import Mismatch, Wrong
from refengine.oracle.formats.protocol import Engine, EngineError, Reply
from refengine.oracle.formats.scenario import Answer, Scenario, numbers
from refengine.oracle.tiny.variants import VARIANTS
from refengine.quirks.names import FAILED_LOAD_RESIDUE, LOST_WINDOW, QUIRKS

from .strategies import OPERATIONS, scenarios

_SECONDS_TO_SHRINK = 25


@dataclass(frozen=True)
class Finding:
    scenario: Scenario  # it ends with the step that diverges
    mismatch: Mismatch
    defect: str | None = None  # the known defect that explains it
    # What the engine answered, so that a finding can be explained after the time is up.
    transcript: Transcript | None = field(default=None, compare=False, repr=False)

    @property
    def detail(self) -> str:
        return str(self.mismatch)

    @property
    def name(self) -> str:
        digest = hashlib.sha256(self.scenario.model_dump_json(exclude={"about"}).encode())
        return f"{self.defect or 'divergence'}-{digest.hexdigest()[:8]}"


def warm_up() -> None:
    """Compile our own kernels, which on a first run could take all of the time for the search."""
    list(suite.run_all(suite.collect([goldens.BUILT_IN / "defects"]), OurEngine(), None))


def defects_of(engine: Engine, seconds: float = math.inf) -> tuple[set[str], set[str]]:
    """The known defects that it has, and those that there was no time to ask about."""
    checks, end = suite.collect([goldens.BUILT_IN / "defects"]), time.monotonic() + seconds
    in_time = takewhile(lambda _: time.monotonic() < end, checks)
    results = list(suite.run_all(in_time, engine, None))
    found = {name for result in results for name in result.defects}
    untried = {name for c in checks[len(results) :] for name in getattr(c.golden, "quirks", ())}
    return found, untried - found


class _Stop(BaseException):
    """Not an Exception, which Hypothesis would take for a failure."""


class _Diverged(Exception):
    pass


class Fuzzer:
    def __init__(
        self,
        engine: Engine,
        known: Iterable[str],
        kinds: Sequence[str],
        exact_layout: bool,
        untried: Iterable[str] = (),
    ) -> None:
        """`known` defects are reproduced by our engine, so that they hide nothing behind them.

        `untried` ones join them if the search meets them.
        """
        self.untried, self._deadline = set(untried), math.inf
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
        deadline = self._deadline = time.monotonic() + seconds

        def is_spent() -> bool:
            on_progress()
            return time.monotonic() > deadline or self.n_operations >= most_operations

        round = 0
        while not is_spent():
            round += 1
            if found := self._round(f"{seed} {round}", is_spent):
                defect = self._explain(found)
                if met := self._untried_behind(found, defect):
                    self.known, self.untried = self.known | met, self.untried - met
                    continue
                yield replace(found, defect=defect)
                if defect is None:
                    return
                self.known.add(defect)

    def needed_by(self, found: Finding) -> list[str]:
        """The known defects that a finding passes through on its way."""

        def detail(quirks: set[str]) -> str | None:
            with suppress(OutOfTime):
                again = self._compare(found.scenario, quirks, found.transcript)
                return again.detail if again else None
            return None  # it may be needed, and naming it does no harm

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
            end = min(findings[0][0] + _SECONDS_TO_SHRINK, self._deadline) if findings else None
            if time.monotonic() > end if end else is_spent():
                raise _Stop
            if found := self.divergence(scenario, self.known):
                findings.append((time.monotonic(), found))
                raise _Diverged

        # Flaky means that the engine varies.
        with suppress(_Stop, _Diverged, OutOfTime, hypothesis.errors.Flaky):
            agree()
        shortest = min(reversed(findings), key=lambda f: len(f[1].scenario.steps), default=None)
        return shortest and self._without_spare_steps(shortest[1])

    def _without_spare_steps(self, found: Finding) -> Finding:
        """Hypothesis may have run out of time, and it keeps the least length that it drew."""
        for i in reversed(range(len(found.scenario.steps) - 1)):
            fields = found.scenario.model_dump(exclude_unset=True)
            # The errors mean that a load has lost its save, or that step i is gone.
            with suppress(ValueError, IndexError, OutOfTime):
                del fields["steps"][i]
                found = self.divergence(Scenario.model_validate(fields), self.known) or found
        return found

    def _explain(self, found: Finding) -> str | None:
        candidates = (name for name in QUIRKS if name not in self.known)
        return next((name for name in candidates if self._is_due_to({name}, found)), None)

    def _untried_behind(self, found: Finding, defect: str | None) -> set[str]:
        if defect or not self.untried or not self._is_due_to(self.untried, found):
            return self.untried & {defect}
        needed = set(self.untried)
        for name in sorted(needed):
            if self._is_due_to(needed - {name}, found):
                needed.remove(name)
        return needed

    def _is_due_to(self, defects: set[str], found: Finding) -> bool:
        with suppress(OutOfTime):
            return not self.divergence(found.scenario, self.known | defects, found.transcript)
        return False

    def divergence(
        self, scenario: Scenario, quirks: set[str], transcript: Transcript | None = None
    ) -> Finding | None:
        found = self._compare(scenario, quirks, transcript)
        if found and self._is_noise(found, quirks):
            self.n_noisy += 1
            return None
        return found

    def _is_noise(self, found: Finding, quirks: set[str]) -> bool:
        """Noise can tip a coarse rounding or a choice, and a tie can go either way."""
        model = found.scenario.model
        can_tip = model.chooses() or found.scenario.context.type_k != "f32"
        if not can_tip or found.mismatch.kind not in (Wrong.LOGITS, Wrong.PICKS):
            return False

        def with_other_weights(seed: int) -> Reading:
            other = model.model_copy(update={"seed": seed})
            again = self._compare(found.scenario.model_copy(update={"model": other}), quirks)
            return Reading(math.inf if again else 0)

        return is_noise(Reading(math.inf), map(with_other_weights, (1, 2)))

    def _compare(
        self, scenario: Scenario, quirks: set[str], played: Transcript | None = None
    ) -> Finding | None:
        if not played:
            played = Transcript(scenario, self.engine, scenario.model.load()[0])
            self.n_scenarios += 1
            self.n_operations += len(played.steps)
        expected = list(_while_it_can_be_told(scenario, played.model, played.steps, quirks))
        comparison = played.judge(expected, quirks)
        mismatch = comparison.behaviour or (comparison.layout if self.exact_layout else None)
        # What stopped the engine counts only if it was in a step that we have reached.
        if not mismatch and isinstance(played.trouble, EngineError):
            if played.trouble.mismatch.step <= len(expected) < len(scenario.steps):
                mismatch = played.trouble.mismatch
        if not mismatch:
            return None
        steps = scenario.steps[: max(mismatch.step, 0) + 1]
        return Finding(scenario.model_copy(update={"steps": steps}), mismatch, transcript=played)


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
