"""A golden that cannot fail is worth nothing. So break the source, and see where one fails.

The faulty engine declares no arithmetic, so each fault has to show through the widest bounds.
"""

import re

import pytest
from support.cache_faults import CACHE_FAULTS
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
    "kernels/attention/q8_0": ("attention.py", "filled(f32(-np.inf))", "filled(f32(0))"),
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
