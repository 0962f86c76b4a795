"""The speeds that refengine holds itself to, and how each is measured."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations, product
from pathlib import Path

import numpy as np

from refengine.context import Context
from refengine.kernels import View, copy
from refengine.kernels.fast.limits import Peaks, measure_peaks
from refengine.kernels.formats import FORMATS
from refengine.kernels.target import LOWERING
from refengine.models.model import Model
from refengine.options import cache_bytes
from refengine.oracle.engines.upstream import Upstream
from refengine.oracle.formats.scenario import Options
from refengine.text.drafts import DraftModel, Lookahead, Lookup

from . import footprint, gains, workloads
from .bandwidth import share_of_bandwidth
from .models import REAL, model_file
from .roofline import bytes_read, prompt_seconds
from .shapes import SHAPES
from .throughput import measure_throughput

SIZES, TYPES = ("135M", "360M", "1B"), ("q4_0", "q5_0", "q8_0", "q4_k_m")
LOW_BIT_TYPES = (
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
    *("tq1_0", "tq2_0", "q1_0", "q2_0", "mxfp4", "nvfp4", "f8_e4m3"),
)
_FOR_PROMPTS = dict.fromkeys(["lfm2", "mamba2", "qwen35"], 2.0)
_FOR_PROMPTS |= dict.fromkeys(["deepseek2", "qwen3moe", "gpt-oss"], 2.3)
_DEPTH, _MB = 4096, 1e6


@dataclass(frozen=True)
class Figure:
    ours: float
    unit: str
    against: str = ""
    theirs: float | None = None
    ratio: float | None = None
    target: str = ""
    met: bool | None = None  # None: not judged, since there was nothing to compare with
    limit: float | None = None  # what the hardware allows, in the same unit

    @property
    def of_limit(self) -> float | None:
        return self.ours / self.limit if self.limit else None


Measure = Callable[[], Figure | None]  # None: its model takes upstream to make


class Bench:
    def __init__(self, n_threads: int, n_rounds: int, upstream: Upstream | None) -> None:
        self.n_threads, self.n_rounds, self.upstream = n_threads, n_rounds, upstream

    @cached_property
    def peaks(self) -> Peaks:
        return measure_peaks(self.n_threads)

    def _limit(
        self, model: Model, work: workloads.Workload, options: Options, ours: float
    ) -> float:
        """A shared machine's bandwidth changes all the time. Its arithmetic has a fixed peak."""
        if work.per_call > 1:
            self.peaks = Peaks(*map(max, self.peaks, measure_peaks(self.n_threads)))
            return 1 / prompt_seconds(model, work, self.peaks)
        runner = workloads.OurRunner(model, work.fitted(options), self.n_threads)
        return ours / share_of_bandwidth(runner, work, int(bytes_read(model, work, options)))

    def rows(self) -> Iterator[tuple[str, Measure]]:
        prompt, generation = workloads.prompt, workloads.generation
        for_dense = {"avx512vnni": 2.7, "portable": 1.0}.get(LOWERING, 2.0)
        for size, type in product(SIZES, TYPES):
            yield self._race(prompt(), size, type, for_dense)
            yield self._race(generation(), size, type, 1.3, or_of_limit=0.85)
        for size in SIZES:
            yield self._race(prompt(), size, "f16", 1.0)
            yield self._race(generation(), size, "f16", 1.3, or_of_limit=0.85)
        for size, least in (dict.fromkeys(["qwen3", "gemma3"], for_dense) | _FOR_PROMPTS).items():
            yield self._race(prompt(), size, SHAPES[size].type, least)
            yield self._race(generation(), size, SHAPES[size].type, 1.3, or_of_limit=0.85)
        for size, cache in product(SIZES, ("f16", "q8_0")):
            yield self._race(prompt(depth=_DEPTH), size, "q4_0", 1.5, cache=cache)
            yield self._race(generation(depth=_DEPTH), size, "q4_0", 0, 0.6, cache=cache)
            yield self._race(workloads.shift(_DEPTH), size, "q4_0", 1.0, cache=cache)
        for type in "q4_0", *LOW_BIT_TYPES:
            # A quantized cache needs flash attention, so upstream has only one setting to time.
            race = partial(self._race, size="250M", type=type, cache="q8_0")
            yield race(prompt(128), least=1.0)
            if 8 * FORMATS[type].block_bytes < 4 * FORMATS[type].block_size:
                yield race(generation(16), least=1.1)
                yield self._on_file(f"versus q4_0 250M {type}", "250M", type, self._versus_q4_0)
            else:
                yield race(generation(16), least=1.3, or_of_limit=0.85)
        for size in REAL:
            yield self._on_file(f"parallel8 {size} q8_0", size, "q8_0", self._parallel)
            yield self._on_file(f"batches {size} q8_0", size, "q8_0", self._batches)
            yield self._speculating("lookup", size, least=1.5)
        yield self._speculating("lookahead", "360M")
        yield self._speculating("draft", "360M")
        yield "copy contiguous", partial(self._copy, gap=0)
        yield "copy by rows", partial(self._copy, gap=1)
        for size in *SIZES, "deepseek2", "qwen3moe", "gpt-oss":
            type = SHAPES[size].type if size in SHAPES else "q4_k_m"
            yield self._on_file(f"memory {size} {type}", size, type, self._memory)
        for size, type in product(SIZES, ("q4_0", "q4_k_m")):
            yield self._on_file(f"start {size} {type}", size, type, self._start)
        kept = partial(self._start, keep_packed=True)
        yield self._on_file("start 1B q4_k_m kept packed", "1B", "q4_k_m", kept)
        for size, type in ("135M", "q4_0"), ("360M", "q4_k_m"), ("deepseek2", "q4_k_m"):
            yield self._on_file(f"first run {size} {type}", size, type, self._first_run)

    def _on_file(
        self, name: str, size: str, type: str, measure: Callable[[Path], Figure]
    ) -> tuple[str, Measure]:
        def made_and_measured() -> Figure | None:
            path = model_file(size, type, self.upstream)
            return measure(path) if path else None

        return name, made_and_measured

    def _race(
        self,
        work: workloads.Workload,
        size: str,
        type: str,
        least: float,  # the ratio to reach, or 0
        or_of_limit: float = 0,
        cache: str = "f16",
    ) -> tuple[str, Measure]:
        def measure(path: Path) -> Figure:
            model, options = Model.load(path), Options(type_k=cache, type_v=cache, flash_attn=True)
            row = measure_throughput(
                model, work, options, self.n_threads, self.n_rounds, self.upstream
            )
            limit = self._limit(model, work, options, row.ours)
            met = None if least and row.ratio is None else 0 < least <= (row.ratio or 0)
            met = 0 < or_of_limit <= row.ours / limit or met
            targets = [f"{least}x"] * bool(least) + [f"{or_of_limit:.0%}"] * bool(or_of_limit)
            unit, theirs = "tokens/s" if work.per_call else "cells/s", row.upstream
            return Figure(
                row.ours, unit, "upstream", theirs, row.ratio, " or ".join(targets), met, limit
            )

        name = f"{work.name} {size} {type}" + f" cache {cache}" * bool(work.depth)
        return self._on_file(name, size, type, measure)

    def _versus_q4_0(self, path: Path) -> Figure:
        def rate(path: Path | None) -> gains.Rate:
            assert path
            runner = workloads.OurRunner(Model.load(path), Options(flash_attn=True), self.n_threads)
            return partial(workloads.generation(16).run, runner)

        rates = rate(path), rate(model_file("250M", "q4_0", self.upstream))
        return _gain(gains.in_turns(*rates, self.n_rounds), "tokens/s", "our Q4_0", 1.0)

    def _parallel(self, path: Path) -> Figure:
        model = Model.load(path)
        eight, one = (gains.parallel(model, n, self.n_threads) for n in (8, 1))
        return _gain(gains.in_turns(eight, one, self.n_rounds), "tokens/s", "one", 3.0)

    def _batches(self, path: Path) -> Figure:
        """The most by which a step for some sequences takes longer than one for more of them."""
        seconds = gains.step_seconds(Model.load(path), self.n_threads, self.n_rounds)
        ratio, ours, theirs = max((a / b, a, b) for a, b in combinations(seconds, 2))
        return Figure(1e3 * ours, "ms", "a larger", 1e3 * theirs, ratio, "at most 1x", ratio <= 1)

    def _speculating(self, how: str, size: str, least: float = 0) -> tuple[str, Measure]:
        def measure(path: Path) -> Figure:
            model, draft = Model.load(path), {"lookup": Lookup(), "lookahead": Lookahead()}.get(how)
            smaller = Context(Model.load(REAL["135M"], "q8_0"), n_threads=self.n_threads)
            drafting = gains.copy_editing(model, draft or DraftModel(smaller), self.n_threads)
            plain = gains.copy_editing(model, None, self.n_threads)
            return _gain(gains.in_turns(drafting, plain, self.n_rounds), "tokens/s", "plain", least)

        return self._on_file(f"{how} {size} q8_0", size, "q8_0", measure)

    def _copy(self, gap: int) -> Figure:
        """64 MB of Q8_0 rows of 4,096 values, with `gap` rows left out after each."""
        n_rows, row = 15_000, 4096 // 32 * 34
        source, target = np.ones(2 * n_rows * row, np.uint8), np.ones(n_rows * row, np.uint8)
        views = (
            View(source, "q8_0", (n_rows, 4096), ((1 + gap) * row, 34)),
            View(target, "q8_0", (n_rows, 4096)),
        )

        def rate(move: Callable[[], None]) -> float:
            start = time.perf_counter()
            move()
            return target.size / _MB / (time.perf_counter() - start)

        ours, plain = partial(copy, *views), partial(np.copyto, target, source[: target.size])
        rates = gains.in_turns(partial(rate, ours), partial(rate, plain), 4 * self.n_rounds)
        return _gain(rates, "MB/s", "memcpy", 0.8)

    def _memory(self, path: Path) -> Figure:
        peak, cache = footprint.peak_bytes(path, self.n_threads, 768), cache_bytes(path, n_ctx=768)
        allowed = 1.15 * path.stat().st_size + sum(cache.values()) + 300 * _MB
        ratio = peak / allowed
        return Figure(peak / _MB, "MB", "allowed", allowed / _MB, ratio, "at most 1x", ratio <= 1)

    def _start(self, path: Path, keep_packed: bool = False) -> Figure:
        seconds, ratio = footprint.start_ratio(path, self.n_threads, self.n_rounds, keep_packed)
        return Figure(
            seconds, "s", "import numba", seconds / ratio, ratio, "at most 3x", ratio <= 3
        )

    def _first_run(self, path: Path) -> Figure:
        seconds = footprint.first_run_seconds(path, self.n_threads)
        return Figure(seconds, "s", target="at most 40 s", met=seconds <= 40)


def _gain(rates: tuple[float, float, float], unit: str, against: str, least: float) -> Figure:
    ours, other, ratio = rates
    return Figure(ours, unit, against, other, ratio, f"{least}x" if least else "", ratio >= least)
