import pytest

from refengine import Context, InvalidArgument, ModelError, tiny_model


def test_metadata_reaches_the_model():
    plain, narrow = tiny_model("gemma3"), tiny_model("gemma3", {"attention.sliding_window": 2})
    same = (Context(model).decode(range(4), logits="all") for model in (plain, narrow))
    assert (next(same) == next(same)).all(axis=1).tolist() == [True, True, False, False]


def test_a_key_with_a_default_can_be_set():
    models = tiny_model("llama"), tiny_model("llama", {"rope.freq_base": 10.0})
    plain, faster = (Context(model).decode(range(4)) for model in models)
    assert (plain != faster).any()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (["lama"], ModelError, "there are deepseek2"),
        ([3], InvalidArgument, "architecture"),
        (["llama", {"block_count": None}], InvalidArgument, "metadata.block_count"),
        (["llama", {"block_count": 10**6}], ModelError, "the limit is 4096"),
        (["gemma3", {"attention.sliding_windw": 4}], InvalidArgument, "'attention.sliding_windw'"),
        (["llama", {"llama.block_count": 1}], InvalidArgument, "not read the key 'llama.block"),
        (["llama", {"ssm.state_size": 4}], InvalidArgument, "not read the key 'ssm.state_size'"),
    ],
)
def test_a_mistake_is_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        tiny_model(*arguments)
