"""A basic engine is asked all that fits it and nothing else, and its mistakes show."""

import json
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import mistakes, other_arithmetic

from refengine import Model
from refengine.oracle import documents
from refengine.oracle.compare import suite
from refengine.oracle.compare.scenario_verdicts import answers
from refengine.oracle.engines.basic import require_basic
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.formats import goldens
from refengine.oracle.formats.protocol import Capabilities, Reply
from refengine.oracle.formats.scenario import Scenario
from refengine.oracle.matrix.choices import with_clear_choices
from refengine.oracle.matrix.scripts import decode, run, seq_rm
from refengine.oracle.matrix.table import goldens_of
from refengine.oracle.search.diff import first_divergence

PAGE = Path(__file__).parents[2] / "docs/oracle/check-a-port.md"
SAMPLE = Path(__file__).parent / "samples/scenario-v1-basic.json"  # released: never edit it


class BasicEngine:
    """It asserts what docs/oracle/check-a-port.md promises, and says no more than it must."""

    n_threads = 1

    def __init__(self, **declared):
        self.ours, self.declared = OurEngine(), declared

    def capabilities(self):
        return Capabilities(protocol=1, name="basic", basic=True, **self.declared)

    def ask(self, request):
        if request.op == "open":
            assert Model.load(request.model).tokenizer
            self.n_past = 0
            return self.ours.ask(request)
        assert request.op == "decode" and not any(token.logits for token in request.tokens[:-1])
        for token in request.tokens:
            assert (token.pos, token.seqs) == (self.n_past, [0])
            self.n_past += 1
        reply = self.ours.ask(request)
        assert reply.returns == 0
        return Reply(logits=reply.logits)


def golden(name):
    return goldens.load(goldens.BUILT_IN / f"{name}.json")


def verdict(scenario, engine):
    return suite.run(suite.Check("", None, scenario), engine)


def asking(*steps, model=None, **context):
    """With an answer that any engine gives, so that it is not skipped."""
    steps = [steps[0] | {"expect": {"returns": 0}}, *steps[1:]]
    fields = {"model": model or {}, "context": context, "steps": steps}
    return Scenario.model_validate({"format": "refengine-scenario", "version": 1} | fields)


# --- What it is asked


def test_of_the_older_goldens_it_gets_those_that_fit():
    checks = suite.collect([goldens.BUILT_IN / name for name in ("qwen3", "llama4")])
    results = list(suite.run_all(checks, BasicEngine(cache_types=["f16"]), None))
    played = {result.name: result.status for result in results if result.status != "unsupported"}
    assert played == {"qwen3/own-output-and-yarn": "passed", "qwen3/weights-q8_0": "passed"}


def test_it_gets_only_the_kernels_that_it_lists():
    check = suite.collect([goldens.BUILT_IN / "kernels"], "dequantize")[0]
    assert suite.run(check, BasicEngine()).status == "unsupported"
    engine = BasicEngine(kernels=["dequantize"])
    engine.ask = engine.ours.ask
    assert suite.run(check, engine).status == "passed"


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (asking(decode(run(0, 3)), n_seq_max=2), "several sequences"),
        (asking(decode(run(0, 3)), model={"architecture": "qwen3"}, type_k="q8_0"), "quantized"),
        (asking(decode(run(0, 3)), seq_rm(0)), "calls other than decode"),
        (asking(decode(run(0, 3, pos=1))), "do not count up from 0"),
        (asking(decode(run(0, 3)), decode(run(0, 1, pos=2))), "do not count up from 0"),
        (asking(decode(run(0, 3)), decode()), "must be refused"),
        (asking(decode(run(0, 3)), decode(run(1, 1))), "must be refused"),
        (asking(decode(run(0, 3)), decode({"tokens": [48]})), "must be refused"),
        (asking(decode(run(0, 3)), decode(run(0, 9)), n_batch=8), "must be refused"),
        (asking(decode(run(0, 200)), decode(run(0, 57))), "has room for"),
        (asking(decode(run(0, 9)), model={"metadata": {"context_length": 8}}), "has room for"),
        (asking(decode(run(0, 2, logits="all"))), "other tokens than the last"),
        (asking(decode(run(0, 2), run(0, 2))), "other tokens than the last"),
    ],
)
def test_what_does_not_fit_is_unsupported_with_its_reason(scenario, reason):
    result = verdict(scenario, BasicEngine())
    assert result.status == "unsupported" and reason in result.detail


@pytest.mark.parametrize(
    "scenario",
    [
        asking(decode(run(0, 200)), decode(run(0, 56, pos=200)), n_ubatch=7, type_k="f16"),
        asking(decode(run(0, 2, logits="none"), run(0, 1, pos=2, logits="all"))),
        asking(decode(run(0, 3)), model={"architecture": "mamba"}, type_k="q8_0"),
    ],
)
def test_what_only_just_fits_is_played(scenario):
    assert verdict(scenario, BasicEngine()).status == "passed"


def test_every_golden_of_the_folder_fits():
    for check in suite.collect([goldens.BUILT_IN / "basic"]):
        require_basic(check.golden, check.golden.model.load()[0])
        assert not check.golden.quirks, check.name


def test_an_exported_golden_gets_a_vocabulary_too(cli, tmp_path):
    assert cli("check", "-k", "qwen3/weights-q8_0", "--export", tmp_path)[0] == 0
    scenario = goldens.load(tmp_path / "qwen3/weights-q8_0.json")
    assert scenario.model.file and verdict(scenario, BasicEngine()).status == "passed"


def test_an_engine_with_every_call_can_ask_for_a_vocabulary():
    ours, opened = OurEngine(), []
    offers = Capabilities(protocol=1, name="full", needs_vocabulary=True)
    engine = SimpleNamespace(n_threads=1, capabilities=lambda: offers)
    engine.ask = lambda request: opened.append(request) or ours.ask(request)
    assert verdict(golden("gemma3/state-unified-q8_0"), engine).status == "passed"
    assert Model.load(opened[0].model).tokenizer


def test_other_weights_come_with_a_vocabulary_too():
    """A numeric failure is tried again on other weights, and `BasicEngine` checks each file."""
    engine = BasicEngine()
    right, requests = engine.ask, []

    def enlarging(request):
        requests.append(request.op)
        reply = right(request)
        reply.logits = [[1.1 * logit for logit in row] for row in reply.logits or ()]
        return reply

    engine.ask = enlarging
    assert verdict(golden("qwen3/own-output-and-yarn"), engine).status == "failed"
    assert requests.count("open") > 1


def test_diff_compares_the_last_token_of_each_batch():
    scenario = golden("qwen3/own-output-and-yarn")
    model = scenario.model.load()[0]
    assert first_divergence(scenario, BasicEngine(), model).step is None


def test_the_released_sample_opens_whole(tmp_path):
    assert verdict(goldens.load(SAMPLE), BasicEngine()).status == "passed"
    documents.save(goldens.load(SAMPLE), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAMPLE.read_text())


# --- What its goldens catch

SHOWN_BY = {
    "base of 10000": "llama-steps",
    "other pairing": "qwen3-steps",
    "whole head rotated": "glm4-steps",
    "no scaling": "llama-rope-linear-steps",
    "YaRN as linear": "llama-rope-yarn-steps",
    "no attention factor": "phi3-short-factors-prompt",
    "no frequency factors": "llama-rope-factors-prompt",
    "short factors only": "phi3-long-factors-steps",
    "one base for all layers": "gemma3-steps",
    "no window": "gpt-oss-prompt",
    "window one too wide": "gemma2-steps",
    "no norm weights": "mamba2-steps",
    "1 added to norm weights": "gemma3-prompt",
    "epsilon of 1e-5": "llama-norm-epsilon-prompt",
    "experts normalized or not": "qwen3moe-steps",
    "no bias on experts": "glm4moe-steps",
}


@pytest.mark.parametrize("mistake", mistakes.MISTAKES)
def test_a_mistake_moves_the_logits_far(mistake):
    scenario = golden(f"basic/{SHOWN_BY[mistake]}")
    assert mistakes.error(scenario) < 1e-5 and mistakes.error_with(mistake, scenario) > 5e-2


def test_the_tokens_picked_keep_bf16_from_tipping_a_choice(monkeypatch):
    name = "basic/deepseek32-steps"
    recorded, seeded = golden(name), goldens_of("deepseek32")[name]
    picked = with_clear_choices(seeded)
    assert [step.batch for step in picked.steps] == [step.batch for step in recorded.steps]

    for step, reply in zip(seeded.steps, answers(seeded, seeded.model.load()[0]), strict=True):
        step.expect = reply
    monkeypatch.setattr("refengine.context.kernel_set", other_arithmetic.kernel_sets("bf16"))
    assert mistakes.error(recorded) < 2e-3 and mistakes.error(seeded) > 1e-2


def test_the_adapter_of_the_docs_fails_if_it_forgets_its_cache(cli, tmp_path):
    """The docs' own test runs it as it is."""
    (adapter,) = re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL)
    forgetful = adapter.replace("        logits = ", "        context.memory.clear(); logits = ")
    (tmp_path / "adapter.py").write_text(forgetful)
    command = shlex.join([sys.executable, str(tmp_path / "adapter.py")])
    code, out, _ = cli("check", "--engine", command, "-k", "basic/qwen3-prompt")
    assert code == 1 and "step 1 (decode): sequence 0, position 134: the logits are off" in out
