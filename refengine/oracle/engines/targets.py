"""The engine under test, as a user names it."""

import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from refengine.errors import InvalidArgument
from refengine.oracle.formats.arithmetic import UPSTREAM, Arithmetic
from refengine.oracle.formats.protocol import Engine

from .library.finding import find_build
from .ours import OurEngine
from .process import ProcessEngine
from .upstream import pinned_engine


@dataclass(frozen=True)
class Target:
    """A build of llama.cpp, a command, the pinned upstream or, with none of those, our engine."""

    lib: Path | None = None
    include: tuple[Path, ...] = ()
    engine: str | None = None
    upstream: bool = False
    kernels: str = "fast"
    threads: int = 1
    timeout: float = 60
    activations: Literal["exact", "rounded"] | None = None
    sums: Literal["f32", "f16", "bf16"] | None = None

    def __post_init__(self) -> None:
        if (self.lib is not None) + (self.engine is not None) + self.upstream > 1:
            raise InvalidArgument("give only one of --lib, --engine and --upstream")
        if self.include and self.lib is None:
            raise InvalidArgument("--include names the headers of a --lib")
        if not 0 < self.timeout < math.inf:
            raise InvalidArgument(f"the timeout must be some seconds, not {self.timeout}")

    @property
    def is_ours(self) -> bool:
        return self.lib is None and self.engine is None and not self.upstream

    @contextmanager
    def running(self) -> Iterator[Engine]:
        declared = Arithmetic(activations=self.activations, sums=self.sums)
        if self.is_ours:
            yield OurEngine(self.kernels, n_threads=self.threads)
        elif self.upstream:
            with pinned_engine(
                self.timeout, self.threads, UPSTREAM.overridden_by(declared)
            ) as engine:
                yield engine
        else:
            with ProcessEngine(
                self._command(), self.timeout, self.threads, None, declared
            ) as engine:
                yield engine

    def flags(self) -> list[str]:
        """What names this target on the command line."""
        flags = ["--upstream"] * self.upstream
        for name in "lib", "engine", "kernels", "threads", "timeout", "activations", "sums":
            if (value := getattr(self, name)) != getattr(Target, name):
                flags += [f"--{name}", str(value)]
        return flags + [word for folder in self.include for word in ("--include", str(folder))]

    def _command(self) -> list[str]:
        if self.lib:
            return find_build(self.lib, self.include).command()
        try:
            if words := shlex.split(self.engine or ""):
                return words
        except ValueError as error:
            raise InvalidArgument(f"--engine: {error}") from None
        raise InvalidArgument("--engine needs a command")
