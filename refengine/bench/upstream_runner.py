"""Upstream's side of a benchmark. This runs in the child process, and is timed there."""

import os
from functools import cache
from pathlib import Path

from refengine.models.model import Model
from refengine.oracle.engines.library.binding import Binding
from refengine.oracle.engines.library.session import Session
from refengine.oracle.engines.upstream import UpstreamError, pinned_build
from refengine.oracle.formats.scenario import Options

from .workloads import Workload, seeded_state


class UpstreamRunner:
    def __init__(self, model: Path, options: Options, n_threads: int) -> None:
        self.session = Session(pinned_binding(), model, options, n_threads)
        self.n_vocab = self.session.n_vocab
        self._state = cache(lambda depth: seeded_state(Model.load(model), options, depth))

    def start(self, depth: int) -> None:
        self.session.call("clear", False)
        if depth and not self.session.load(self._state(depth)):
            raise UpstreamError("upstream refused a seeded cache")

    def feed(self, tokens: list[int], pos: int) -> None:
        last = len(tokens) - 1
        entries = [(token, pos + i, [0], i == last) for i, token in enumerate(tokens)]
        if code := self.session.decode(entries)[0]:
            raise UpstreamError(f"upstream's decode returned {code}")

    def shift(self) -> None:
        """Only a decode applies a shift. In a full cache, that is all that it does."""
        self.session.call("seq_add", 0, 0, -1, 1)
        if self.session.decode([(0, self.session.call("seq_pos_max", 0) + 1, [0], True)])[0] != 1:
            raise UpstreamError("a shift is timed in a full cache")


@cache
def pinned_binding() -> Binding:
    return Binding(pinned_build())


_runners: dict[str, UpstreamRunner] = {}


def run(workload: Workload, model: Path, options: Options, n_threads: int) -> float:
    if (key := f"{model} {options} {n_threads}") not in _runners:
        _runners[key] = UpstreamRunner(model, options, n_threads)
    return workload.run(_runners[key])


def forget() -> None:
    while _runners:
        _runners.popitem()[1].session.close()


def quantize(source: Path, target: Path, type: str) -> None:
    """As `llama-quantize` does, with its own choice of a type for each tensor."""
    binding = pinned_binding()
    defaults = binding.c.llama_model_quantize_default_params()
    params = binding.ffi.new("llama_model_quantize_params *", defaults)
    params.ftype = getattr(binding.c, f"LLAMA_FTYPE_MOSTLY_{type.upper()}")
    if binding.c.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
        raise UpstreamError(f"upstream could not quantize {source}: {'; '.join(binding.errors)}")
