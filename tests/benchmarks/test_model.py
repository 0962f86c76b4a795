"""The workloads of `refengine bench`, under pytest-benchmark. Nothing here asserts a speed."""

import pytest
from support.models import SMOLLM

from refengine import Model
from refengine.bench import workloads
from refengine.oracle.formats.scenario import Options

pytestmark = pytest.mark.benchmark

WORK = workloads.prompt(), workloads.generation(), workloads.generation(depth=4096)


@pytest.mark.parametrize("type", ["q4_0", "q8_0"])
@pytest.mark.parametrize("work", [*WORK, workloads.shift()], ids=lambda work: work.name)
def test_smollm2_135m(benchmark, work, type):
    options = Options(n_ctx=work.depth + work.n_tokens, type_k="f16", type_v="f16", flash_attn=True)
    runner = workloads.OurRunner(Model.load(SMOLLM, type), options, n_threads=2)
    benchmark.pedantic(work.run, [runner], rounds=7, warmup_rounds=1)
    assert len(runner.ctx.memory.cells()) == work.depth + work.n_tokens
