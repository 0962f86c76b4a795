"""Break the compressed cache, and see that a golden of deepseek4 fails."""

import re

import pytest
from support.faults import WRONG_ANSWER, faulty_port, first_failure

# The fault -> (the golden that catches it, the text in compressed/cache.py, what replaces it).
FAULTS = {
    "a block is seen a token late": (
        "long",
        "ratio, counts, np",
        "ratio, counts - ends_a_block, np",
    ),
    "a block is rotated by its end": ("long", "pos - pos % shape.ratio", "pos"),
    "streams share their blocks": (
        "copied",
        "lists.append(stream * n_rows + ",
        "lists.append(",
    ),
    "a copy leaves the blocks out": (
        "copied",
        "a[target], a[source]",
        "a[target], a[target]",
    ),
    "a removal leaves blocks behind": ("copied", "seqs if p0 == 0 else ()", "()"),
    "cutting nothing erases": ("copied", "seqs if p0 == 0 else ()", "seqs"),
    "a load leaves the blocks out": (
        "copied",
        "writes + saving.load(self, tables, seq)",
        "writes + saving.load(self, tables[-3:], seq)",
    ),
    "a load leaves the state out": (
        "copied",
        "writes + saving.load(self, tables, seq)",
        "writes + saving.load(self, tables[:-3], seq)",
    ),
    "a tail can be cut": ("sequences-streams-f32", "bool(is_past_the_end)", "True"),
    "a copy is erased": ("sequences-streams-f32", "self.to_erase - {target}", "self.to_erase"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_a_golden(cli, fault):
    golden, right, wrong = FAULTS[fault]
    port = faulty_port(("memory/compressed/cache.py", right, wrong))
    detail = first_failure(cli, port, "-k", f"deepseek4/{golden}")
    assert re.match(WRONG_ANSWER, detail)
