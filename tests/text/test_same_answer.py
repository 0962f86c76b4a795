"""An answer depends on the request, and on nothing else."""

import os
import stat
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
from support.adapters import factors, write_adapter

from refengine import (
    CacheFull,
    Context,
    Embedder,
    Generator,
    InvalidArgument,
    Lookahead,
    Lookup,
    Model,
)
from refengine.kernels.spec.doubles import exp
from refengine.oracle.tiny.model import TinyModel
from refengine.system import digests
from refengine.system.pages import MappedFile
from refengine.text import fingerprint
from refengine.text.sampling import logprobs_of

PROMPT = np.random.default_rng(0).integers(0, 32, 100).tolist()


def finished(generator, prompt=PROMPT, n=4, **options):
    (completion := generator.complete(prompt, n, temp=0, logprobs=0, **options)).read()
    return completion


# --- The platform's libm

SAMPLES = """
import hashlib
import numpy as np
from refengine.text.sampling import Sampler, logprobs_of

rng, digest = np.random.default_rng(0), hashlib.sha256()
sampler = Sampler(top_k=0, typical_p=0.9, top_n_sigma=4, dry_multiplier=0.7, dry_base=1.37, seed=0)
for _ in range(1500):
    logits = (rng.random(300) * 12).astype(np.float32)
    digest.update(sampler.distribution(logits, rng.integers(0, 2, 40).tolist())[1])
    digest.update(repr(logprobs_of(logits, 7, 5)).encode())
print(digest.hexdigest())
"""


def test_sampling_has_the_same_bits_under_other_code_of_libm_and_numpy():
    plain = {
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA",
        "NPY_DISABLE_CPU_FEATURES": " ".join(np.show_config("dicts")["SIMD Extensions"]["found"]),
    }
    command = [sys.executable, "-P", "-c", SAMPLES]
    first, second = (subprocess.check_output(command, env=os.environ | e) for e in ({}, plain))
    assert first == second


def test_exp_is_right_to_the_last_place():
    x = np.random.default_rng(0).uniform(-708, 709, 2000)
    x = np.concatenate([x, x / 1000, [0]])
    expected = np.array([float(Decimal(each).exp()) for each in x])
    assert (abs(exp(x) - expected) <= np.spacing(expected)).all()
    assert exp(np.array([-np.inf, -800, 800])).tolist() == [0, 0, np.inf]


# --- A full context


def test_nothing_is_dropped_unasked(model):
    assert Context(model).n_ctx == 4096
    completion = Generator(Context(model, 256)).complete([5] * 251, 20)
    with pytest.raises(CacheFull, match="context_shift"):
        completion.read()
    assert len(completion.tokens) == 6
    for asked in {"context_shift": True}, {"keep": 8}:
        assert len(finished(Generator(Context(model, 256), **asked), [5] * 251, 20).tokens) == 20


@pytest.mark.parametrize(("flags", "code"), [("", 2), ("--context-shift", 0), ("--keep 3", 0)])
def test_the_command_shifts_only_if_asked(cli, talking_model, flags, code):
    arguments = "run", talking_model, "-p", "x" * 250, "-c", 256, "-n", 20, "--ignore-eos"
    found, _, err = cli(*arguments, *flags.split())
    assert found == code and ("--context-shift" if code else "dropped") in err


# --- State on disk


def changes(tmp_path, monkeypatch):
    """Contexts that each differ from the first in one thing."""
    TinyModel().write(path := tmp_path / "model")
    base = Model.load(path)
    adapter = write_adapter(tmp_path / "adapter", base, factors(base, ["blk.0.attn_k.weight"]))
    yield Context(Model.load(path))
    yield Context(Model.load(path, rope_freq_scale=0.25))
    yield Context(Model.load(path, kv_overrides={"llama.rope.freq_base": 500.0}))
    yield Context(Model.load(path, lora=adapter))
    yield Context(Model.load(path, lora=[(adapter, 0.5)]))
    yield Context(Model.load(path), type_v="f32")
    yield Context(Model.load(path), flash_attn=False)
    yield Context(Model.load(path), quirks="yarn-shift-gain")
    monkeypatch.setattr(fingerprint, "version_of", lambda _: "another")
    yield Context(Model.load(path))
    TinyModel(seed=5).write(path)
    yield Context(Model.load(path))


@pytest.mark.parametrize("kind", ["prompt_cache", "cache_dir"])
def test_a_state_is_reused_only_by_what_computed_it(kind, tmp_path, monkeypatch):
    def run(ctx):
        if kind == "prompt_cache":
            return finished(Generator(ctx), prompt_cache=tmp_path / "kept")
        completion = finished(generator := Generator(ctx, cache_dir=tmp_path / "kept"))
        generator.save_conversations()
        return completion

    for ctx in changes(tmp_path, monkeypatch):
        first, again = run(ctx), run(ctx)
        assert (first.usage.n_reused, again.usage.n_reused) == (0, 99)
        assert first.logprobs == again.logprobs == finished(Generator(ctx)).logprobs


def test_a_prompt_cache_is_private_and_a_miss_once_another_program_has_written_it(tiny, tmp_path):
    model, path = tiny(), tmp_path / "cache"
    expected = finished(Generator(Context(model)), prompt_cache=path).logprobs
    (other := Context(tiny(seed=5))).decode(PROMPT[:-1])
    other.save_state_file(path, PROMPT)
    path.chmod(0o644)
    again = finished(Generator(Context(model)), prompt_cache=path)
    assert again.usage.n_reused == 0 and again.logprobs == expected
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()} == {0o600}
    assert finished(Generator(Context(model, 512)), prompt_cache=path).usage.n_reused == 99


def test_a_kept_digest_does_not_outlive_the_files_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("REFENGINE_CACHE", str(tmp_path))
    monkeypatch.setattr(digests, "_LEAST_BYTES", 0)
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)

    def digest():
        with path.open("rb") as file:
            return digests.digest_of(MappedFile.of(file))

    (path := tmp_path / "model").write_bytes(b"first")
    first, facts = digest(), path.stat()
    assert digest() == first and len([*(tmp_path / "digests").iterdir()]) == 1
    while path.stat().st_ctime_ns == facts.st_ctime_ns:
        path.write_bytes(b"other")
        os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert digest() != first


# --- LongRoPE


@pytest.fixture(scope="module")
def phi():
    metadata = {"rope.scaling.original_context_length": 256, "context_length": 4096}
    tensors = ["rope_factors_long.weight", "rope_factors_short.weight"]
    return TinyModel(architecture="phi3", metadata=metadata, optional_tensors=tensors).load()[0]


def as_its_makers_define(model, prompt, n):
    """Each token from all the text before it, in a context of just that length."""
    text, written = list(prompt), []
    for _ in range(n):
        logits = Context(model, len(text)).decode(text)[0]
        text.append(int(logits.argmax()))
        written.append(logprobs_of(logits, text[-1], 0))
    return written


@pytest.mark.parametrize(
    ("n_ctx", "n_seq_max", "draft"),
    [(512, 1, None), (4096, 4, None), (2048, 4, Lookup()), (2048, 6, Lookahead())],
)
def test_longrope_goes_by_the_length_of_the_text(phi, n_ctx, n_seq_max, draft, tmp_path):
    ctx = Context(phi, n_ctx, n_seq_max=n_seq_max, kv_unified=True)
    generator = Generator(ctx, draft=draft, cache_dir=tmp_path)
    prompts = [(PROMPT[:10] * 30)[:n] for n in (100, 250, 300)]
    expected = [as_its_makers_define(phi, prompt, 12) for prompt in prompts]
    assert (Context(phi, 256).decode(prompts[0]) != Context(phi, 512).decode(prompts[0])).any()
    together = [generator.complete(prompt, 12, temp=0, logprobs=0) for prompt in prompts]
    assert [(each.read(), each.logprobs)[1] for each in together] == expected
    for i in 0, 2, 1, 2, 0:  # each finds the others' tokens in memory, or on disk
        assert finished(generator, prompts[i], 12).logprobs == expected[i]
        cached = finished(generator, prompts[i], 12, prompt_cache=tmp_path / "prompt")
        assert cached.logprobs == expected[i]


def test_an_embedding_goes_by_the_length_of_its_own_text(phi):
    short, long = PROMPT, PROMPT * 3
    found = Embedder(phi).embed([short, long])
    assert (found[0] == Embedder(phi, n_ctx=256).embed([short])[0]).all()
    assert (found[1] == Embedder(phi, n_ctx=300).embed([long])[0]).all()


def test_a_dry_base_below_1_is_refused_everywhere(cli, talking_model):
    code, _, err = cli("run", talking_model, "-p", "a", "--dry-multiplier", 1, "--dry-base", 0.5)
    assert code == 2 and "dry_base must be at least 1" in err
    generator = Generator(Context(Model.load(talking_model)))
    with pytest.raises(InvalidArgument, match="dry_base"):
        generator.complete("a", dry_multiplier=1, dry_base=0.5)
    assert finished(generator, dry_base=0).finish_reason  # DRY is off, so it says nothing
