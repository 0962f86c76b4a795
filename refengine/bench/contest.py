"""Running each workload on both engines in turn, so that a busy machine slows them alike."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from refengine.context import Context
from refengine.kernels.formats import format_named
from refengine.models.model import Model
from refengine.oracle.scenario import Options
from refengine.oracle.upstream import Upstream

from .workloads import OurRunner, Workload

_SETTLE_SECONDS = 0.05  # both engines' threads spin for a while after their work


@dataclass(frozen=True)
class Row:
    """Rates are tokens per second, the median of the rounds."""

    workload: str
    ours: float
    upstream: float | None = None  # at whichever flash attention setting is faster
    upstream_flash_attn: bool | None = None
    ratio: float | None = None  # the median of each round's own ratio
    ratio_range: tuple[float, float] | None = None


def contest(
    model: Model,
    workloads: list[Workload],
    options: Options,
    n_threads: int,
    n_rounds: int,
    upstream: Upstream | None,
    on_round: Callable[[], object],
) -> Iterator[Row]:
    ours = OurRunner(Context(model, **options.model_dump(), n_threads=n_threads))
    settings = [True] if format_named(options.type_v).quantized else [True, False]
    for workload in workloads:
        entrants: dict[bool | None, Callable[[], float]] = {None: partial(workload.run, ours)}
        for flash_attn in settings if upstream else ():
            assert upstream
            theirs = model.path, options.model_copy(update={"flash_attn": flash_attn}), n_threads
            function = "refengine.bench.upstream_runner:run"
            entrants[flash_attn] = partial(upstream.call, function, workload, *theirs)

        rates: dict[bool | None, list[float]] = {key: [] for key in entrants}
        for round in range(n_rounds + 1):
            for key, run in entrants.items():
                time.sleep(_SETTLE_SECONDS)
                rate = run()
                if round:  # the first only warms up
                    rates[key].append(rate)
            on_round()
        yield _row(workload.name, rates.pop(None), rates)


def _row(name: str, ours: list[float], theirs: dict[bool | None, list[float]]) -> Row:
    if not theirs:
        return Row(name, median(ours))
    best = max(theirs, key=lambda setting: median(theirs[setting]))
    ratios = [a / b for a, b in zip(ours, theirs[best], strict=True)]
    spread = min(ratios), max(ratios)
    return Row(name, median(ours), median(theirs[best]), best, median(ratios), spread)
