"""Upstream's side of a benchmark. This runs in the child process, and is timed there."""

import os
from functools import cache
from pathlib import Path

from refengine.oracle.library.binding import Binding
from refengine.oracle.library.session import Session
from refengine.oracle.scenario import Options
from refengine.oracle.upstream import UpstreamError, pinned_build

from .workloads import Workload


class UpstreamRunner:
    def __init__(self, session: Session) -> None:
        self.session, self.n_vocab = session, session.n_vocab

    def reset(self) -> None:
        self.session.call("clear", False)

    def feed(self, tokens: list[int], pos: int) -> None:
        last = len(tokens) - 1
        entries = [(token, pos + i, [0], i == last) for i, token in enumerate(tokens)]
        if code := self.session.decode(entries)[0]:
            raise UpstreamError(f"upstream's decode returned {code}")


@cache
def pinned_binding() -> Binding:
    return Binding(pinned_build())


@cache
def _runner(model: Path, options: str, n_threads: int) -> UpstreamRunner:
    return UpstreamRunner(
        Session(pinned_binding(), model, Options.model_validate_json(options), n_threads)
    )


def run(workload: Workload, model: Path, options: Options, n_threads: int) -> float:
    return workload.run(_runner(model, options.model_dump_json(), n_threads))


def quantize(source: Path, target: Path, type: str) -> None:
    """As `llama-quantize` does, with its own choice of a type for each tensor."""
    binding = pinned_binding()
    defaults = binding.c.llama_model_quantize_default_params()
    params = binding.ffi.new("llama_model_quantize_params *", defaults)
    params.ftype = getattr(binding.c, f"LLAMA_FTYPE_MOSTLY_{type.upper()}")
    if binding.c.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
        raise UpstreamError(f"upstream could not quantize {source}: {'; '.join(binding.errors)}")
