"""What a cache costs, and what happens when the machine cannot pay."""

import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from refengine import Context, InvalidArgument

STATM = Path("/proc/self/statm")

pytestmark = pytest.mark.skipif(not STATM.exists(), reason="needs Linux's /proc")


def megabytes(field):
    return int(STATM.read_text().split()[field]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@contextmanager
def room_for(n_megabytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int((megabytes(0) + n_megabytes) * 2**20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_long_cache_costs_what_its_tokens_hold(tiny):
    def fork_a_prompt(n_ctx):
        ctx = Context(model, n_ctx=n_ctx, n_seq_max=2)
        ctx.decode(range(21))
        ctx.memory.seq_cp(0, 1)
        ctx.decode([1], seq=1)
        return ctx

    model = tiny(metadata={"block_count": 8})
    fork_a_prompt(512)  # so that the kernels are loaded
    before, ctx = megabytes(1), fork_a_prompt(65536)
    assert sum(ctx.memory.nbytes().values()) == 256 * 2**20
    assert megabytes(1) - before < 8


def test_no_memory_for_the_cache(model):
    with room_for(200), pytest.raises(InvalidArgument, match=r"not enough memory.*n_ctx=1048576"):
        Context(model, n_ctx=2**20, n_threads=1)


def test_no_memory_for_a_batch(tiny):
    ctx = Context(tiny(metadata={"vocab_size": 100_000}), n_ctx=2048, n_threads=1)
    ctx.decode([1])
    with room_for(200), pytest.raises(InvalidArgument, match=r"not enough memory.*fewer logits"):
        ctx.decode([1] * 2000, logits="all")
    assert ctx.memory.seq_pos_max(0) == 0
