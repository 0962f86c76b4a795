"""SmolLM2-135M-Instruct itself. With -s these print the figures in the docs."""

import random
from pathlib import Path

import numpy as np
import pytest
from support.checks import assert_same_bits
from support.models import SMOLLM

from refengine import Batch, Context, Model
from refengine.cli import main

pytestmark = pytest.mark.real_model

TEXT = (Path(__file__).parent / "gettysburg.txt").read_text()  # Abraham Lincoln, 1863


def log_softmax(logits):
    logits = np.float64(logits)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("type", "bound"), [("f16", 1e-5), ("q4_0", 5e-3), ("q5_0", 5e-3), ("q8_0", 5e-3)]
)
def test_mean_kl_from_upstream(upstream, type, bound):
    model = Model.load(SMOLLM, type)
    tokens = model.tokenizer.encode(TEXT)[:200]
    ours = log_softmax(Context(model).decode(tokens, logits="all"))
    theirs = log_softmax(upstream.call("support.in_child:all_logits", model.path, tokens))
    kl = (np.exp(theirs) * (theirs - ours)).sum(axis=-1).mean()
    print(f"{type}: mean KL {kl:.1e}")
    assert len(tokens) == 200 and kl <= bound


@pytest.mark.upstream
def test_our_q4_0_file_holds_the_bytes_that_upstream_would_write(upstream, tmp_path):
    source, target = Model.load(SMOLLM, "bf16").path, tmp_path / "theirs.gguf"
    upstream.call("refengine.bench.upstream_runner:quantize", source, target, "q4_0")
    ours, theirs = Model.load(SMOLLM, "q4_0")._file, Model.load(target)._file
    for name in theirs._tensors:
        a, b = (file.tensor(name, *file.shape(name)).data for file in (ours, theirs))
        assert np.array_equal(a, b), name


@pytest.mark.upstream
@pytest.mark.parametrize("parse_special", [False, True])
def test_token_ids_equal_upstreams(upstream, parse_special):
    rng, model = random.Random(0), Model.load(SMOLLM, "q4_0")
    parts = [
        *TEXT.split()[:40],
        *" \n\t\r'.,-1290é中½²٣🦙\xa0\u2003\x01\x04\x7f",
        "  ",
        "'s",
        "'LL",
    ]
    parts += ["<|im_start|>", "<|im_end|>", "<|im_"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(3000)] + [TEXT]
    expected = upstream.call("support.in_child:tokenize", model.path, texts, parse_special)
    for text, ids in zip(texts, expected, strict=True):
        assert model.tokenizer.encode(text, parse_special=parse_special) == ids, repr(text)


def test_it_knows_the_capital_of_france(capfd):
    question = "-p", "The capital of France is", "--temp", "0", "-n", "12"
    assert main(["run", SMOLLM, "-q", "q8_0", *question]) == 0
    assert capfd.readouterr().out.startswith("The capital of France is Paris")


def test_one_answer():
    model = Model.load(SMOLLM, "q4_0")
    tokens = model.tokenizer.encode(TEXT)[:60]
    expected = Context(model, n_threads=1).decode(tokens, logits="all")
    for options in {"n_ubatch": 1}, {"n_ubatch": 7}, {"n_threads": 3}, {"kernels": "spec"}:
        assert_same_bits(Context(model, **options).decode(tokens, logits="all"), expected)
    scattered = Batch()
    for token in tokens:
        scattered.add(token + 1, seq=1, logits="none").add(token)
    assert_same_bits(Context(model, n_seq_max=2, kv_unified=True).decode(scattered), expected)
