"""The scheduler takes requests of any kind, does a bounded step, and can cancel any of them."""

import re
from pathlib import Path

import numpy as np
import pytest

from refengine import (
    Batch,
    Context,
    Embedder,
    EmbeddingRequest,
    Generator,
    InvalidArgument,
    Model,
    Request,
    Scheduler,
)
from refengine.text.sampling import OPTIONS

LONG = [token % 40 for token in range(1300)]


def steps_until_idle(scheduler):
    for n in range(1000):
        if not scheduler.jobs:
            return n
        scheduler.step()
    raise AssertionError("it does not end")


def test_generating_scoring_and_embedding_go_on_together(model):
    embedder, alone = Embedder(model, n_ctx=2048), Generator(Context(model))
    scheduler = Generator(Context(model, n_seq_max=2)).scheduler
    written = scheduler.submit(Request([1, 2], 8, sampling={"temp": 0}))
    scored = scheduler.submit(Request(LONG[:50], 0, prompt_logprobs=0))
    embedded = scheduler.submit(EmbeddingRequest(embedder, [LONG, [3]]))
    scheduler.step()
    assert len(written.output) == 1 and len(scored.prompt_logprobs) == 49 and not embedded.vectors
    steps_until_idle(scheduler)

    (expected := alone.complete([1, 2], 8, temp=0)).read()
    assert written.output == expected.tokens
    (expected := alone.complete(LONG[:50], 0, prompt_logprobs=0)).read()
    assert scored.prompt_logprobs == expected.prompt_logprobs
    assert np.array_equal(embedded.vectors, embedder.embed([LONG, [3]]))


def test_a_long_input_takes_several_steps_and_has_the_bits_of_one_pass(model):
    embedder, scheduler = Embedder(model, "none", n_ctx=2048), Scheduler()
    jobs = [scheduler.submit(EmbeddingRequest(embedder, [ids], False)) for ids in (LONG, LONG[5:])]
    assert steps_until_idle(scheduler) > 2 * len(LONG) / 128
    batch = Batch().add(LONG, logits="all")
    assert np.array_equal(jobs[0].vectors[0], Context(model).evaluate(batch, embeddings=True)[0])


def test_a_short_request_for_embeddings_does_not_wait_for_a_long_one(encoder):
    embedder, scheduler = Embedder(Model.load(encoder)), Scheduler()
    many, one = (scheduler.submit(EmbeddingRequest(embedder, ["a"] * n)) for n in (500, 1))
    for _ in range(4):  # two layers for each
        scheduler.step()
    assert one.finish_reason and not many.finish_reason


def test_any_job_can_be_cancelled(model):
    embedder, scheduler = Embedder(model, n_ctx=2048), Generator(Context(model)).scheduler
    requests = Request(LONG), Request([1]), EmbeddingRequest(embedder, [LONG] * 9)
    jobs = [scheduler.submit(request) for request in requests]
    scheduler.step()
    for job in jobs:
        job.cancel()
    assert steps_until_idle(scheduler) == 1 and {job.finish_reason for job in jobs} == {"closed"}
    after = scheduler.submit(EmbeddingRequest(embedder, [[1, 2]]))
    scheduler.step()
    assert np.array_equal(after.vectors, embedder.embed([[1, 2]]))


def test_embeddings_that_fail_take_no_other_job_with_them(model, monkeypatch):
    embedder, scheduler = Embedder(model), Generator(Context(model)).scheduler
    monkeypatch.setattr(embedder, "_passes", lambda *_: 1 / 0)
    failing, other = map(scheduler.submit, (EmbeddingRequest(embedder, [[1]]), Request([1], 3)))
    steps_until_idle(scheduler)
    assert isinstance(failing.error, ZeroDivisionError) and len(other.output) == 3


def test_a_request_that_is_refused_is_not_queued(model):
    scheduler = Generator(Context(model)).scheduler
    for request in Request([10**6]), EmbeddingRequest(Embedder(model), [[1], []]):
        with pytest.raises(InvalidArgument):
            scheduler.submit(request)
    assert not scheduler.jobs
    with pytest.raises(InvalidArgument, match="only embeddings"):
        Scheduler().submit(Request([1]))


def test_the_docs_give_each_sampling_option_with_its_default():
    page = (Path(__file__).parents[2] / "docs/generation.md").read_text()
    found = dict(re.findall(r"`(\w+)=([-.\d]+)`", page.partition("## Structured")[0]))
    assert {name: float(found[name]) for name in OPTIONS} == {
        name: default for name, (_, default) in OPTIONS.items()
    }
