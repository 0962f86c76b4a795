"""The workloads of `refengine bench`, under pytest-benchmark. Nothing here asserts a speed."""

import pytest
from support.models import SMOLLM

from refengine import Context, Model
from refengine.bench import workloads

pytestmark = pytest.mark.benchmark


@pytest.mark.parametrize("type", ["q4_0", "q8_0"])
@pytest.mark.parametrize("work", [workloads.prompt(), workloads.generation()], ids=lambda w: w.name)
def test_smollm2_135m(benchmark, work, type):
    ctx = Context(Model.load(SMOLLM, type), n_threads=2)
    benchmark.pedantic(work.run, [workloads.OurRunner(ctx)], rounds=7, warmup_rounds=1)
    assert ctx.memory.seq_pos_max(0) == work.n_tokens - 1
