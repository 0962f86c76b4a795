from collections import Counter
from itertools import islice

import numpy as np
import pytest

from refengine import CacheFull, Context, ModelError, Tokenizer
from refengine.text.generation import as_text, generate
from refengine.text.sampling import Sampler

LOGITS = np.log(np.float32([0.05, 0.5, 0.3, 0.15]))


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, {0: 0.05, 1: 0.5, 2: 0.3, 3: 0.15}),
        ({"temp": 0}, {1: 1}),
        ({"temp": 1e-320}, {1: 1}),
        ({"temp": 0, "banned": [1]}, {2: 1}),
        ({"top_k": 2}, {1: 0.625, 2: 0.375}),
        ({"top_p": 0.7}, {1: 0.625, 2: 0.375}),
        ({"min_p": 0.5, "temp": 0.5}, {1: 25 / 34, 2: 9 / 34}),
    ],
)
def test_the_sampler_draws_from_what_its_options_leave(options, shares):
    sample = Sampler(**{"temp": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0} | options)
    drawn = Counter(sample(LOGITS) for _ in range(2000))
    assert {id: n / 2000 for id, n in drawn.items()} == pytest.approx(shares, abs=0.03)


def test_nan_logits_are_an_error():
    with pytest.raises(ModelError, match="not finite"):
        Sampler()(np.float32([0, np.nan]))


@pytest.mark.parametrize(("keep", "n_kept"), [(0, 1), (4, 4), (-1, 10), (99, 10)])
def test_a_full_context_keeps_its_start_and_its_newer_half(model, keep, n_kept):
    ctx, prompt = Context(model, n_ctx=256, n_batch=4), list(range(10))
    history = prompt + list(islice(generate(ctx, prompt, Sampler(seed=0), keep), 500))[:-1]
    cells = sorted(ctx.memory.cells(), key=lambda cell: cell.pos)
    assert [cell.pos for cell in cells] == list(range(len(cells)))
    assert [cell.token for cell in cells] == history[:n_kept] + history[n_kept - len(cells) :]


@pytest.mark.parametrize(
    ("n_prompt", "options", "message"),
    [
        (257, {}, "prompt has 257 tokens"),
        (256, {"keep": -1}, "kept tokens fill"),
        (250, {"context_shift": False}, "context of 256 tokens is full"),
    ],
)
def test_what_cannot_fit_is_named(model, n_prompt, options, message):
    with pytest.raises(CacheFull, match=message):
        list(generate(Context(model, n_ctx=256), [1] * n_prompt, Sampler(0), **options))


def test_streaming_never_splits_a_character(talking_model):
    tokenizer = Tokenizer.load(talking_model)
    assert list(as_text(tokenizer, tokenizer.encode("é🦙"))) == ["é", "🦙"]
