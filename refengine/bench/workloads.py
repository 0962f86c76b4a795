"""The work that `refengine bench` and the pytest-benchmark suite both time."""

import time
from dataclasses import dataclass
from typing import Protocol

from refengine.context import Context


class Runner(Protocol):
    n_vocab: int

    def reset(self) -> None: ...

    def feed(self, tokens: list[int], pos: int) -> None:
        """Decode the tokens and fetch the last one's logits."""


@dataclass(frozen=True)
class Workload:
    name: str
    n_tokens: int
    per_call: int

    def run(self, runner: Runner) -> float:
        """Start from an empty cache, and return the tokens per second."""
        tokens = [7919 * (i + 1) % runner.n_vocab for i in range(self.n_tokens)]
        runner.reset()
        start = time.perf_counter()
        for pos in range(0, self.n_tokens, self.per_call):
            runner.feed(tokens[pos : pos + self.per_call], pos)
        return self.n_tokens / (time.perf_counter() - start)


def prompt(n_tokens: int = 512) -> Workload:
    return Workload(f"pp{n_tokens}", n_tokens, per_call=2048)


def generation(n_tokens: int = 64) -> Workload:
    return Workload(f"tg{n_tokens}", n_tokens, per_call=1)


class OurRunner:
    def __init__(self, ctx: Context) -> None:
        self.ctx, self.n_vocab = ctx, ctx.model.n_vocab

    def reset(self) -> None:
        self.ctx.memory.clear()

    def feed(self, tokens: list[int], pos: int) -> None:
        self.ctx.decode(tokens, pos)
