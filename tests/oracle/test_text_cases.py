"""The format of text goldens, what engines are asked, and what a failure says."""

import json
import sys
from pathlib import Path

import pytest

import refengine
from refengine.oracle.compare import suite
from refengine.oracle.engines.jinja import pinned_jinja
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.process import ProcessEngine
from refengine.oracle.formats import goldens
from refengine.oracle.formats.protocol import Reply

SAMPLE = Path(__file__).parent / "samples" / "text-v1.json"
# It knows the protocol as it was before the text requests, and dies of any other.
OLD_ADAPTER = """
import json, sys
for line in sys.stdin:
    assert json.loads(line)["op"] == "hello"
    print(json.dumps({"protocol": 1, "name": "old"}), flush=True)
"""


class Saying(OurEngine):
    def __init__(self, **reply):
        super().__init__()
        self.reply = Reply(**reply)

    def ask(self, request):
        return self.reply


def verdict(case, engine):
    (check,) = suite.collect([SAMPLE], f"samples/text-v1/{case}")
    return suite.run(check, engine)


def test_an_engine_is_sent_no_text_request_that_it_has_not_listed():
    with ProcessEngine([sys.executable, "-c", OLD_ADAPTER]) as engine:
        results = list(suite.run_all(suite.collect([SAMPLE]), engine, None))
    assert [result.status for result in results] == ["unsupported"] * 5


@pytest.mark.parametrize(
    ("case", "reply", "message"),
    [
        ("words", {"tokens": [5, 1, 0]}, "token 1 it gives [1 'a', 0 '<|end|>'], and upstream [3"),
        ("words", {"tokens": [5, 3, 1]}, "token 3 it gives no more, and upstream [0 '<|end|>']"),
        ("words", {"tokens": [-1]}, "[-1 (no such token)]"),
        ("words", {}, "its reply has no tokens"),
        ("pieces", {"text": "ab a"}, "character 4, after 'ab a', it writes '', and upstream '<|e"),
        ("turns", {"text": "user:\x1b"}, r"after 'user:', it writes '\x1b', and upstream ' Hi"),
        ("turns", {"raised": "no"}, "it raises 'no', and upstream writes 'user: Hi</s>'"),
        ("refusal", {"text": ""}, "it writes '', and upstream raises 'no messages'"),
        ("refusal", {"raised": "syntax error"}, "it raises 'syntax error', and upstream raises"),
        ("chain", {"probabilities": {0: 1}}, "after logit_bias, token 0 has probability 1, and"),
        ("chain", {"probabilities": {}}, "(it keeps 0 tokens, and upstream 4)"),
        ("chain", {"probabilities": dict.fromkeys([1, 2, 3, 5], float("nan"))}, "probability nan"),
    ],
)
def test_a_failure_shows_the_first_difference(case, reply, message):
    result = verdict(case, Saying(**reply))
    assert result.status == "failed" and message in result.detail


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version: Input should be 1"),
        ('"name": "pieces"', '"name": "words"', "2 cases are named 'words'"),
        ("[5, 3, 1, 0]", "[6]", "an id beyond the 6 tokens"),
        ('["ab a<|end|>"]', '["a", "b"]', "a list of tokens for each text"),
        ('"dry", "top_k"', '"top_k", "dry"', "must be in the order"),
        ('"top_k": 3', '"top_p": 0.5', "a stage that is not among the samplers"),
        ("[1, 2, 3, 1, 2]", "[6]", "beyond the 6 logits"),
        ("[3.0, ", "[3.0, 3.0, ", "needs 6 logits"),
        ('"dry_multiplier": 0.5', '"dry_multiplier": -1', "dry_multiplier must be from 0"),
        ('"gpt-2"', '"gpt-9"', "'gpt-9' is not implemented"),
        ('"Hi"', r'"\ud800"', "not valid Unicode"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, old, new, message):
    path = tmp_path / "typed.json"
    path.write_text(SAMPLE.read_text().replace(old, new, 1))
    with pytest.raises(refengine.Error, match=f"typed.*{message}"):
        list(suite.run_all(suite.collect([path]), OurEngine(), None))


def test_an_export_has_the_vocabulary_as_a_file_and_every_default(cli, tmp_path):
    assert cli("check", SAMPLE, "-k", "text-v1/w", "--export", tmp_path)[0] == 0
    exported = json.loads((tmp_path / "samples" / "text-v1.json").read_text())
    (case,) = exported["cases"]
    tokenizer = refengine.Tokenizer.load(tmp_path / exported["vocabulary"]["file"])
    flags = case["add_special"], case["parse_special"]
    assert [tokenizer.encode(text, *flags) for text in case["texts"]] == case["expect"]["tokens"]
    assert (tmp_path / "text.schema.json").exists()

    assert cli("check", SAMPLE, "--export", tmp_path)[0] == 0
    assert "5 passed" in cli("check", tmp_path / "samples")[1]


def test_a_case_without_an_answer_is_skipped():
    golden = goldens.load(SAMPLE)
    golden.cases = [golden.cases[0].model_copy(update={"expect": None})]
    assert suite.run(suite.Check("", SAMPLE, golden), OurEngine()).status == "skipped"


def test_recording_a_template_says_what_it_needs(monkeypatch):
    monkeypatch.delenv("LLAMA_CPP_SOURCE", raising=False)
    with pytest.raises(refengine.Error, match="set LLAMA_CPP_SOURCE"):
        pinned_jinja()
