import pytest

from refengine import Context, InvalidArgument, ModelError, tiny_model


def test_metadata_reaches_the_model():
    plain, narrow = tiny_model("gemma3"), tiny_model("gemma3", {"attention.sliding_window": 2})
    same = (Context(model).decode(range(4), logits="all") for model in (plain, narrow))
    assert (next(same) == next(same)).all(axis=1).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (["lama"], ModelError, "there are deepseek2"),
        ([3], InvalidArgument, "architecture"),
        (["llama", {"block_count": None}], InvalidArgument, "metadata.block_count"),
        (["llama", {"block_count": 10**6}], ModelError, "the limit is 4096"),
    ],
)
def test_a_mistake_is_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        tiny_model(*arguments)
