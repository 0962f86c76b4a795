"""Faults in the stacked matrices of experts and latent attention that F32 weights would hide."""

import json

import pytest
from support.faults import failing_check

# Each is (file, its text, the fault). A whole number of bytes for each value is right only for a
# type without blocks.
STRIDE_BY_VALUES = (
    "basic.py",
    "data) for data in stack.data]",
    "stack.data.ravel()[i * n_out * n_in * (stack.format.block_bytes // stack.format.block_size) :]"
    "[: data.size].reshape(data.shape)) for i, data in enumerate(stack.data)]",
)
# The up matrix starts where the gate's would end if the tensor's type had no blocks.
UP_OFFSET_BY_VALUES = (
    "experts.py",
    "t.data[start : start + n_out]",
    "t.data.ravel()[start * n_in * (t.format.block_bytes // t.format.block_size) :]"
    "[: t.data.size // n_parts].reshape(n_out, -1)",
)


@pytest.mark.parametrize(
    ("architecture", "prefix", "fault"),
    [
        ("llama4", "weights", STRIDE_BY_VALUES),  # experts alone
        ("deepseek2", "weights", STRIDE_BY_VALUES),
        ("gemma4", "experts-weights", UP_OFFSET_BY_VALUES),
    ],
)
def test_only_quantized_weights_show_the_fault(architecture, prefix, fault):
    file, right, wrong = fault
    out = failing_check((f"models/layers/{file}", right, wrong), "-k", f"{architecture}/", "--json")
    failed = {r["name"] for r in json.loads(out)["results"] if r["status"] == "failed"}
    assert failed == {f"{architecture}/{prefix}-{type}" for type in ("q8_0", "q4_0", "q4_k")}
