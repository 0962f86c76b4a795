"""Faults in DeltaNet's state, in rollback and in the pooled indexer. A golden must see each."""

import re

import pytest
from support.faults import WRONG_ANSWER, faulty_port, first_failure

STATES, POOLED = "memory/recurrent/states.py", "memory/attention/pooled.py"

# The fault's name -> (the goldens to run, the file, its text, the fault).
FAULTS = {
    "value heads meet the wrong key heads": (
        "qwen35/state-unified-f32",
        "models/layers/delta_net.py",
        "value_heads % self.heads.n_key",
        "value_heads // self.heads.n_key",
    ),
    "a state is loaded transposed": (
        "qwen35/state-unified-f32",
        "memory/recurrent/saving.py",
        "by_channel.swapaxes(1, 2)",
        "by_channel.reshape(-1, depth, n_channels)",
    ),
    "a rollback moves only the position": (
        "qwen35/rollback-unified-f32",
        STATES,
        "replace(found[-1], seqs=self.seqs)",
        "replace(found[-1], seqs=self.seqs, row=self.row)",
    ),
    "a shared state rolls back": (
        "lfm2/rollback-unified-f32",
        STATES,
        "found and len(self.seqs) == 1",
        "found",
    ),
    "a tail is split": ("lfm2/rollback-streams-f32", "memory/batch.py", "if n_tail:", "if False:"),
    "a block is rotated to its last position": (
        "qwen4exp/sequences-unified-f32",
        POOLED,
        "positions[blocks[:, 0]]",
        "positions[blocks[:, -1]]",
    ),
    "an n-gram reaches before its sequence": (
        "qwen4exp/sequences-streams-f32",
        POOLED,
        "found < 0",
        "found < -1",
    ),
    "the second conv state is not loaded": (
        "qwen4exp/state-unified-f32",
        "memory/recurrent/saving.py",
        "for tensor, array in tensors]",
        "for tensor, array in tensors if 'PLE' not in tensor.label]",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_a_golden(cli, name):
    keyword, *fault = FAULTS[name]
    detail = first_failure(cli, faulty_port(fault), "-k", keyword, "--exact-layout")
    assert re.match(WRONG_ANSWER, detail)
