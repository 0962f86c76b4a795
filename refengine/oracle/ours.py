"""Putting a golden's questions to our own engine."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from refengine.context import Context
from refengine.errors import CacheFull, InvalidArgument, InvalidBatch
from refengine.kernels import View, copy
from refengine.kernels.formats import Tensor, format_named
from refengine.kernels.jit import Floats
from refengine.kernels.spec.kernel_set import Kernels
from refengine.kernels.spec.rope import Rope
from refengine.memory.batch import Batch
from refengine.models.model import Model

from . import kernel_cases as cases
from .scenario import Answer, Decode, Scenario, arguments, cell_runs, ranges


def play(scenario: Scenario, model: Path, kernels: str = "fast") -> Iterator[Answer]:
    options = scenario.context.model_dump()
    ctx = Context(
        Model.load(model), **options, kernels=kernels, quirks=scenario.quirks, n_threads=1
    )
    memory, seqs = ctx.memory, range(ctx.n_seq_max)
    for index, step in enumerate(scenario.steps):
        if isinstance(step, Decode):
            answer = _decode(ctx, step, index)
        else:
            try:
                answer = Answer(returns=getattr(memory, step.op)(*arguments(step)))
            except InvalidArgument as error:
                raise InvalidArgument(f"step {index} ({step.op}): {error}") from None
        memory.check_invariants()
        cells = memory.cells()
        answer.cells = {
            name: cell_runs((c.stream, c.seqs, c.pos) for c in cells if c.cache == name)
            for name in memory._leaves
        }
        answer.pos_min = [memory.seq_pos_min(seq) for seq in seqs]
        answer.pos_max = [memory.seq_pos_max(seq) for seq in seqs]
        yield answer


def _decode(ctx: Context, step: Decode, index: int) -> Answer:
    try:
        batch = Batch()
        for i, run in enumerate(step.batch):
            batch.add(run.ids(index, i, ctx.model.n_vocab), run.pos, run.seqs, run.logits)
        logits, plan = ctx._decode(batch)
    except CacheFull:
        return Answer(returns=1)
    except InvalidBatch:
        return Answer(returns=-1)

    slots, masks = {}, {}
    for name, draft in plan.drafts.items():
        slots[name] = [ranges(place.slots.tolist()) for place in draft.placements]
        masks[name] = [
            ranges(sorted(place.visible[start:stop].tolist()))
            for place in draft.placements
            for start, stop in place.spans
        ]
    return Answer(returns=0, slots=slots, masks=masks, logits=logits.tolist())


def compute(case: cases.Case, ops: Kernels) -> np.ndarray:
    def stored(values: Floats, type: str, runtime: bool = False) -> Tensor:
        return ops.quantize(values, format_named(type), runtime=runtime)

    match case:
        case cases.Quantize():
            return stored(case.x.floats(), case.type, case.runtime).data
        case cases.Dequantize():
            return ops.dequantize(stored(case.x.floats(), case.type))
        case cases.Copy():
            source, target = (
                stored(case.source.values(), case.source.type).data,
                case.target.filler(),
            )
            copy(_view(source, case.source), _view(target, case.target))
            return target
        case cases.Matmul():
            return ops.matmul(_axes(case.x, 2), (stored(_axes(case.weights, 2), case.type),))[0]
        case cases.Rotate():
            settings = case.model_dump(exclude={"name", "kernel", "x", "positions", "expect"})
            settings["freq_factors"] = tuple(case.freq_factors)
            rope = Rope(**settings)
            x = _axes(case.x, 3)
            ops.rope(x, ops.turns(rope, np.array(case.positions, np.int32)), case.neox)
            return x
        case cases.Attend():
            q, k, v = _axes(case.q, 3), _axes(case.k, 3), _axes(case.v, 3)
            n_cells = k.shape[1]
            spans = np.array([(0, n_cells - len(q) + 1 + t) for t in range(len(q))], np.int32)
            cells = np.arange(n_cells, dtype=np.int32)
            keys, values = stored(k, case.type), stored(v, case.type)
            return ops.attention(q, keys, values, cells, spans, case.scale)
        case cases.Hadamard():
            return ops.hadamard(case.x.floats(), case.x.shape[-1])
        case cases.RmsNorm():
            return ops.rms_norm(case.x.floats(), _axes(case.weight, 1), case.eps)
        case cases.Swiglu():
            return ops.swiglu(case.gate.floats(), case.up.floats())


def _axes(array: cases.Array, n: int) -> Floats:
    if len(array.shape) != n:
        raise InvalidArgument(f"an array of shape {array.shape} should have {n} axes")
    return array.floats()


def _view(buffer: np.ndarray, window: cases.Window) -> View:
    return View(buffer, window.type, tuple(window.shape), tuple(window.strides), window.offset)
