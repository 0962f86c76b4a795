"""All that a decode does to a half-full cache of each size, but for the forward pass."""

import pytest

from refengine import Batch, Context
from refengine.memory.batch import checked_tokens
from refengine.oracle.tiny.model import TinyModel

pytestmark = pytest.mark.benchmark


@pytest.mark.parametrize("n_cells", [4096, 16384, 65536, 131072])
def test_one_token(benchmark, n_cells):
    memory = Context(TinyModel().load()[0], n_ctx=n_cells).memory

    def place(n):
        memory._check_nothing_lost(0)
        plan = memory._plan(checked_tokens(Batch().add([1] * n), 48, 1, memory._pos_range))
        with memory._carrying_out(plan):
            pass

    for _ in range(n_cells // 1024):
        place(512)
    benchmark.pedantic(place, [1], rounds=500)
    assert memory.seq_pos_max(0) >= n_cells // 2
