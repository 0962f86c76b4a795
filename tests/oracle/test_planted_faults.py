"""A golden that cannot fail is worth nothing. So break the source, and see where one fails.

The faulty engine declares no arithmetic, so each fault has to show through the widest bounds.
"""

import re

import pytest
from support.faults import WRONG_ANSWER, faulty_port, first_failure

# The goldens to run -> (file, its text, the fault).
SPEC_FAULTS = {
    "kernels/quantize/q8_0-ties": (
        "quantize.py",
        "if runtime:\n            quant",
        "if True:\n            quant",
    ),
    "kernels/dequantize/q5_0": ("dequantize.py", ">> (i % 8) & 1) << 4", ">> (i % 4) & 1) << 4"),
    "kernels/copy/q4_0": ("copy.py", "in range(len(axes)):", "in range(len(axes) - 1, -1, -1):"),
    "k-quants/dequantize-q4_k": ("k_quants.py", "scale >> 6 << 4", "minimum >> 6 << 4"),
    "k-quants/matmul-q2_k": ("k_quants.py", "f32(-offset)", "f32(offset)"),
    "low-bit/dequantize-iq2_xs": ("i_quants.py", "seven | last << 7", "seven"),
    "low-bit/matmul-nvfp4": ("low_bit.py", "ds[start * len(ds) // size]", "ds[0]"),
    "kernels/matmul/q4_1": ("matmul.py", "fma(half_at(w_block, 2)", "fma(half_at(w_block, 0)"),
    "kernels/matmul/f16": ("matmul.py", "for i in range(len(a)):", "for i in range(1, len(a)):"),
    "kernels/rope/neox": ("rope.py", "if neox else", "if not neox else"),
    "kernels/attention/f16": ("attention.py", "keys[head // group,", "keys[head % len(keys),"),
    "kernels/activations/hadamard": ("hadamard.py", "while gap < size", "while 2 * gap < size"),
    "kernels/activations/rms_norm": ("activations.py", " + f32(eps))", ")"),
    "kernels/activations/swiglu": ("activations.py", "exp(-gate", "exp(gate"),
    "types/cache-q4_0-head-64": ("shift.py", "hadamard(key, hadamard_size)  # undo", "# undo"),
}
FAST_FAULTS = {
    "kernels/matmul/q4_0": (
        "block_tile.py",
        "both & _NIBBLES, both >> 4 &",
        "both >> 4 & _NIBBLES, both &",
    ),
    "k-quants/matmul-q6_k": ("k_layout.py", "2 * (run & 2), 15)", "4 * (run & 1), 15)"),
    "kernels/attention/q8_0": ("attention.py", "scores[i] = -np.inf", "scores[i] = 0"),
}
CACHE_FAULTS = {
    "cache/seq_rm": ("attention/cells.py", "(self.pos < p1)", "(self.pos <= p1)"),
    "cache/seq_cp-unified": (
        "attention/cache.py",
        "cells.of(source) & cells.between(p0, p1)",
        "cells.of(source)",
    ),
    "cache/seq_cp-streams": (
        "attention/storage.py",
        "self.take(sources))",
        "[self.take(sources)[0], self.take(targets)[1]])",
    ),
    "cache/seq_keep": ("attention/cache.py", "!= seq], cells.used()", "!= seq], ~cells.of(seq)"),
    "cache/seq_add-unified": (
        "attention/cells.py",
        "shift[chosen] += deltas",
        "shift[chosen] = deltas",
    ),
    "cache/seq_add-streams": ("attention/cache.py", "cells.pos < -delta", "cells.pos <= -delta"),
    "cache/context-shift": ("attention/cache.py", "moved, deltas[moved]", "moved, -deltas[moved]"),
    "cache/seq_div": ("attention/cache.py", "// divisor", "// (divisor + 1)"),
    "cache/clear": (
        "attention/cache.py",
        "tuple(Cells(self.size) for _ in self.streams)",
        "(Cells(self.size), *self.streams[1:])",
    ),
    "cache/full": ("composite.py", "int(each.min()) if", "int(each.max()) if"),
    "cache/invalid": ("batch.py", "pos == last_cached + 1", "pos > last_cached"),
    "cache/slot-search": ("attention/cells.py", "n_used + 2 * n", "len(self)"),
    "cache/splitting": ("batch.py", "max(n_ubatch // len(chosen), 1)", "n_ubatch"),
    "cache/repeated-positions": ("attention/cache.py", '"right")', '"left") + 1'),
    "gemma3/failures-unified-f32": (
        "composite.py",
        "self.attention}) <= 1",
        "self.attention}) <= 2",
    ),
    "gemma3/sequences-unified-f32": (
        "attention/window.py",
        "pos - self.size + 1",
        "pos - self.size",
    ),
    "llama4/sequences-unified-f32": ("attention/window.py", "pos - pos % self.size", "0 * pos"),
    "dots3note/sequences-unified-f32": (  # a copy that skips one sub-cache
        "memory.py",
        "cache: cache.seq_cp(",
        "cache: cache if cache.shape.window else cache.seq_cp(",
    ),
    "minimax-m3/sparse-from-mid-block": (  # blocks counted from the sequence's first position
        "attention/cache.py",
        "position_lists.append(positions)",
        "position_lists.append(positions - positions[0])",
    ),
    "minimax-m3/sparse-far-shift": (  # an indexer whose keys are not shifted
        "attention/storage.py",
        "if not (rope := self.shape.rope):",
        'if not (rope := self.shape.rope) or self.role == "indexer":',
    ),
    "qwen3vl/failures-unified-f32": ("planner.py", "self.composite.has_mrope", "False"),
    "qwen3vl/state-unified-f32": (
        "attention/saving.py",
        "saved.positions, tokens",
        "tokens, tokens",
    ),
    "cases/refused-rollback": ("recurrent/states.py", "0 < p0 <= self.pos < p1", "False"),
    "mamba/sequences-unified-f32": (
        "recurrent/states.py",
        "sources += [old.row,",
        "sources += [0,",
    ),
}
# These move tokens to other cells or change saved bytes, and leave every logit as it was.
ONLY_LAYOUT = {"cache/slot-search", "cache/splitting", "qwen3vl/state-unified-f32"}
ONLY_LAYOUT |= {"kernels/quantize/q8_0-ties"}  # and this one rounds ties the other way


@pytest.mark.parametrize(
    ("folder", "keyword", "fault"),
    [
        pytest.param(folder, keyword, fault, id=f"{folder}:{keyword}", marks=marks)
        for folder, faults, marks in [
            ("kernels/spec", SPEC_FAULTS, pytest.mark.slow),
            ("kernels/fast", FAST_FAULTS, pytest.mark.slow),
            ("memory", CACHE_FAULTS, ()),
        ]
        for keyword, fault in faults.items()
    ],
)
def test_a_planted_fault_fails_a_golden(cli, tmp_path, folder, keyword, fault):
    file, right, wrong = fault
    env = []
    if folder.startswith("kernels"):  # compiled afresh, so quickly, and not among the user's own
        env = [f"REFENGINE_CACHE={tmp_path}", "NUMBA_OPT=0"]
    kernels = "spec" if folder == "kernels/spec" else "fast"
    port = faulty_port((f"{folder}/{file}", right, wrong), "undeclared", kernels, env=env)
    detail = first_failure(cli, port, "-k", keyword, *["--exact-layout"] * (keyword in ONLY_LAYOUT))
    assert re.match(WRONG_ANSWER, detail)
