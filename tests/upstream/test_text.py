"""The text goldens and our samplers against live upstream, and against other witnesses."""

import json
import os
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import regex

from refengine.oracle.compare import suite, text_verdicts
from refengine.oracle.engines import play_text
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.upstream import pinned_engine
from refengine.oracle.formats import goldens
from refengine.oracle.formats.text_cases import Raised, SampleCase
from refengine.oracle.formats.text_requests import STAGES, SamplerOptions
from refengine.vocab.pre_tokenizers import PRE_TOKENIZERS

FOLDER = goldens.BUILT_IN / "text"


def cases_of(keyword):
    return [check.golden.cases[0] for check in suite.collect([FOLDER], keyword)]


@pytest.fixture
def source():
    if not (folder := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("set LLAMA_CPP_SOURCE to llama.cpp's source")
    return Path(folder)


@pytest.mark.upstream
def test_upstream_passes_all_that_it_can_be_asked(upstream, cli):
    code, out, _ = cli("check", FOLDER, "--upstream", "--json")
    n_askable = len(cases_of("")) - len(cases_of("template-"))
    assert (code, json.loads(out)["passed"]) == (0, n_askable)


@pytest.mark.upstream
def test_the_adapter_for_llama_cpp_python_tokenizes(upstream, cli):
    command = f"{sys.executable} -P -m refengine.adapters.llama_cpp_python"
    code, out, _ = cli("check", FOLDER, "--engine", command, "-k", "-sentencepiece", "--json")
    assert (code, json.loads(out)["passed"]) == (0, len(cases_of("-sentencepiece")))


def random_chain(rng, n_vocab):
    stages = [stage for stage in STAGES if rng.random() < 0.5] or ["dry"]
    if "top_n_sigma" in stages and "typ_p" in stages:  # upstream's entropy is NaN beside a -inf
        stages.remove("top_n_sigma")
    options = SamplerOptions(
        logit_bias={rng.randrange(n_vocab): rng.uniform(-3, 3)},
        repeat_last_n=rng.randrange(30),
        repeat_penalty=rng.uniform(0.8, 1.5),
        frequency_penalty=rng.uniform(-0.1, 0.3),
        presence_penalty=rng.uniform(-1, 1),
        dry_multiplier=rng.uniform(0.1, 0.5),
        dry_base=rng.uniform(1, 1.2),
        dry_allowed_length=rng.randrange(4),
        dry_penalty_last_n=rng.randrange(30),
        dry_sequence_breakers=rng.sample(["\n", ":", "#:", "#:a", "a#", "\na"], rng.randrange(3)),
        top_n_sigma=rng.uniform(0.5, 3),
        top_k=rng.randrange(30),
        typical_p=rng.random(),
        top_p=rng.random(),
        min_p=rng.random() / 2,
        xtc_probability=1,
        xtc_threshold=rng.random() * 0.6,
        temp=rng.uniform(0.3, 2),
        min_keep=0 if "top_n_sigma" in stages else rng.randrange(4),  # upstream counts a -inf
    )
    phrase = rng.choices([1, 1, 1, 2, 2, 19, 20, 23], k=rng.randrange(1, 7))
    past = [id if rng.random() < 0.9 else 3 for id in (phrase * 30)[: rng.randrange(30)]]
    logits = [rng.uniform(-4, 4) for _ in range(n_vocab)]
    fields = {"samplers": stages, "options": options.only(stages), "past": past, "logits": logits}
    return SampleCase(name="random", op="sample", **fields)


@pytest.mark.upstream
def test_random_chains_of_samplers(upstream):
    """Prints the figure behind `text_verdicts.BOUND`, with -s."""
    golden, rng, distances = goldens.load(FOLDER / "sampler-dry.json"), random.Random(0), []
    with pinned_engine() as pinned:
        for _ in range(1000):
            golden.cases = [case := random_chain(rng, len(golden.vocabulary.spellings()))]
            case.expect = play_text.answer(case, golden.vocabulary, pinned)
            assert text_verdicts.run_text("", golden, OurEngine()).detail == "", case
            ours = play_text.answer(case, golden.vocabulary, OurEngine()).probabilities
            for p, q in zip(ours, case.expect.probabilities, strict=True):
                distances += [abs(p[id] / q[id] - 1) for id in q if q[id] > 1e-12]
    print(f"largest relative distance: {max(distances):.2g}")
    assert max(distances) < text_verdicts.BOUND / 10


@pytest.mark.upstream
def test_transformers_renders_every_template_as_upstream_did():
    """Where the two differ, a right port could follow either, so no case may go there."""
    utils = pytest.importorskip("transformers.utils.chat_template_utils")

    def render(case):
        fields = case.model_dump(
            include={"tools", "add_generation_prompt", "bos_token", "eos_token"}
        )
        fields |= {"chat_template": case.template} | case.arguments
        return utils.render_jinja_template([case.messages], **fields)[0][0]

    for case in cases_of("template-"):
        if isinstance(case.expect, Raised):
            with pytest.raises(Exception, match=case.expect.raised):
                render(case)
        else:
            assert render(case) == case.expect.text, case.name


@pytest.mark.witness
def test_recording_again_gives_the_same_ids_and_text(source, cli, tmp_path):
    for path in FOLDER.glob("t*.json"):  # not the samplers, whose last bits depend on the CPU
        shutil.copy(path, tmp_path)
    assert cli("record", tmp_path)[0] == 0
    for again in goldens.find([tmp_path]):
        assert goldens.load(again).cases == goldens.load(FOLDER / again.name).cases, again.name


# Upstream had to adapt some models' own patterns, and quotes them in comments under these labels.
QUOTED = {"llama-bpe": "LLAMA3", "jais-2": "JAIS2", "qwen2": "QWEN2", "qwen35": "QWEN35"}
QUOTED |= {"tekken": "TEKKEN", "gpt-4o": "GPT4O", "tiny_aya": "TINY_AYA"}
QUOTED |= {"seed-coder": "SEED_CODER", "exaone-moe": "EXAONE_MOE"}


@pytest.mark.witness
@pytest.mark.parametrize("family", QUOTED)
def test_the_models_own_patterns_cut_the_texts_as_upstream_does(source, family):
    code = (source / "src" / "llama-vocab.cpp").read_text()
    block = code.partition(f"case LLAMA_VOCAB_PRE_TYPE_{QUOTED[family]}:")[2].partition("break;")[0]
    patterns = list(map(json.loads, re.findall(r'^ *//[^"\n]*(".*")', block, re.MULTILINE)))
    assert patterns
    for text in (text for case in cases_of(f"tokenizer-{family}/") for text in case.texts):
        words = [text]
        for pattern in patterns:
            words = [part for word in words for part in regex.split(f"({pattern})", word) if part]
        assert words == list(PRE_TOKENIZERS[family].words(text))
