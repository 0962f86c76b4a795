"""SmolLM2-135M-Instruct itself. With -s these print the figures in the docs."""

import json
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.checks import assert_same_bits
from support.models import SMOLLM
from support.terminal import ChatTerminal

from refengine import Batch, Chat, Context, DraftModel, Generator, Model
from refengine.bench.models import REAL, model_file
from refengine.cli import main

pytestmark = pytest.mark.real_model

TEXT = (Path(__file__).parent / "gettysburg.txt").read_text()  # Abraham Lincoln, 1863
MANUAL = " ".join(topics["specialnames"].split())[:36_000]  # Python's


def log_softmax(logits):
    logits = np.float64(logits)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def mean_kl(theirs, ours):
    theirs, ours = log_softmax(theirs), log_softmax(ours)
    return (np.exp(theirs) * (theirs - ours)).sum(axis=-1).mean()


@pytest.fixture
def distances(upstream):
    def measure(size, type, text=TEXT, n_tokens=200):
        """Ours from upstream, and upstream's from itself when it takes one token at a time."""
        model = Model.load(model_file(size, type, upstream))
        tokens = model.tokenizer.encode(text)[:n_tokens]
        ask = partial(upstream.call, "support.in_child:all_logits", model.path, tokens)
        theirs, singly, ours = ask(), ask("f16", 1), Context(model).decode(tokens, logits="all")
        assert len(tokens) == n_tokens
        kl, noise = mean_kl(theirs, ours), mean_kl(theirs, singly)
        print(f"{size} {type}: mean KL {kl:.1e}, and upstream is {noise:.1e} from itself")
        return kl, noise

    return measure


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("type", "bound"), [("f16", 1e-5), ("q4_0", 5e-3), ("q5_0", 5e-3), ("q8_0", 5e-3)]
)
def test_mean_kl_from_upstream(distances, type, bound):
    assert distances("135M", type)[0] <= bound


@pytest.mark.upstream
def test_mean_kl_with_k_quants(distances):
    """On this text upstream is more than 5e-3 from itself, so no engine can be held to that."""
    kl, noise = distances("360M", "q4_k_m")
    assert kl <= 1.5 * noise


@pytest.mark.upstream
def test_mean_kl_with_k_quants_on_the_manual(distances):
    assert distances("360M", "q4_k_m", MANUAL, 512)[0] <= 5e-3


@pytest.mark.upstream
def test_our_q4_0_file_holds_the_bytes_that_upstream_would_write(upstream, tmp_path):
    source, target = Model.load(SMOLLM, "bf16").path, tmp_path / "theirs.gguf"
    upstream.call("refengine.bench.upstream_runner:quantize", source, target, "q4_0")
    ours, theirs = Model.load(SMOLLM, "q4_0").file, Model.load(target).file
    for name in theirs.entries:
        a, b = (file.tensor(name, *file.shape(name)).data for file in (ours, theirs))
        assert np.array_equal(a, b), name


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("type", "cache"),
    [
        ("q4_0", "f16"),
        pytest.param("f16", "f16", marks=pytest.mark.witness),
        pytest.param("q8_0", "q8_0", marks=pytest.mark.witness),
    ],
)
def test_perplexity_is_upstreams(upstream, cli, type, cache):
    # Quantized activations put about 0.1 of noise on each token's surprise, in upstream too. It
    # takes some thousands of tokens to bring the mean's well under 0.005: Python's manual has them.
    model, text = Model.load(SMOLLM, type), MANUAL
    tokens, surprises = model.tokenizer.encode(text), []
    assert len(tokens) > 7000
    for start in range(0, len(tokens) - 127, 128):
        chunk = tokens[start : start + 128]
        logits = upstream.call("support.in_child:all_logits", model.path, chunk, cache)
        surprises += [-log_softmax(logits[i])[chunk[i + 1]] for i in range(64, 127)]
    flags = "-p", text, "-c", 128, "-ctk", cache, "-ctv", cache, "--json"
    ours = json.loads(cli("perplexity", model.path, *flags)[1])["perplexity"]
    print(f"{type}: perplexity {ours:.3f}, upstream's {np.exp(np.mean(surprises)):.3f}")
    assert ours == pytest.approx(np.exp(np.mean(surprises)), rel=0.005)


def test_a_long_chat_remembers_its_system_prompt():
    system = "You are a helpful assistant. Your name is Marigold."
    flags = "-q", "q8_0", "-c", 512, "--temp", 0, "-n", 40, "-sys", system, "--context-shift"
    terminal, n_template = ChatTerminal(SMOLLM, *flags), 11
    terminal.type("Hello!\r")
    for turn in range(29):
        question, n_question = f"Tell me something about the number {turn}.", 8 + len(str(turn))
        # An answer that -n cut short leaves its last token for the next turn to decode.
        assert terminal.type(f"{question}\r")[1] - n_template - n_question in (0, 1)
    assert "Marigold" in terminal.type("What is your name?\r")[0]
    assert terminal.leave() == 0


def test_a_smaller_model_drafts_for_a_larger():
    larger, smaller = (Model.load(name, "q8_0") for name in (REAL["360M"], SMOLLM))
    answers = [
        Chat(Generator(Context(larger), draft=draft)).say("Count to ten.", 40, temp=0)
        for draft in (None, DraftModel(Context(smaller)))
    ]
    assert answers[0].read() == answers[1].read() and answers[1].usage.n_accepted > 10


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
