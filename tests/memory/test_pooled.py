"""The pooled indexer, where upstream cannot be the witness."""

import pytest
from support.checks import assert_same_bits

from refengine import Context, ModelError
from refengine.oracle.tiny.model import TinyModel


@pytest.fixture
def pooled():
    return TinyModel(architecture="qwen4exp").load()[0]


def test_regrouping_shared_cells_leaves_the_other_sequence_alone(pooled):
    ctx, alone = Context(pooled, n_seq_max=2, kv_unified=True), Context(pooled)
    ctx.decode(range(16), seq=[0, 1])
    alone.decode(range(16))
    assert ctx.memory.seq_rm(1, 1, 5)
    ctx.decode(3, seq=1)
    assert_same_bits(ctx.decode(range(8), logits="all"), alone.decode(range(8), logits="all"))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"attention.indexer.top_k": 6}, "6 cells in blocks of 4"),
        ({"attention.compress_ratios": [0, 0, 0]}, "one compress ratio"),
        ({"ple.layers": [1]}, "one PLE layer"),
        ({"ple.head_vocab_sizes": [53, 0, 61, 67]}, "n-gram table is empty"),
        ({"ple.layer_multipliers": [3, 5]}, "must list 3"),
        ({"ssm.inner_size": 96}, "96 channels"),
    ],
)
def test_impossible_metadata_is_refused(metadata, message):
    with pytest.raises(ModelError, match=message):
        TinyModel(architecture="qwen4exp", metadata=metadata).load()
