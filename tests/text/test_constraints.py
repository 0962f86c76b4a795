"""Structured output, and a caller's own changes to the logits."""

import json
import re

import jsonschema
import numpy as np
import pytest
from support.models import SMOLLM, rewritten
from support.schemas import SCHEMAS

from refengine import Chat, Context, Generator, InvalidArgument, Lookup, Model


@pytest.fixture(scope="module")
def talker(talking_model):
    return Model.load(talking_model)


@pytest.fixture
def generator(talker):
    return Generator(Context(talker, n_ctx=1024, n_seq_max=2))


def assert_valid(completion, schema):
    jsonschema.validate(json.loads(completion.read()), schema)
    assert completion.finish_reason == "eos"


@pytest.mark.parametrize("schema", SCHEMAS)
def test_even_a_model_that_babbles_fits_the_schema(generator, schema):
    for seed in range(3):
        assert_valid(
            generator.complete("hello", 400, json_schema=schema, seed=seed, temp=2), schema
        )


@pytest.mark.real_model
def test_a_hundred_answers_of_a_real_model_validate():
    generator = Generator(Context(Model.load(SMOLLM, "q8_0"), n_ctx=1024))
    for seed in range(100):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        answer = Chat(generator).say(
            "Describe a friend in JSON.", 400, json_schema=schema, seed=seed
        )
        assert_valid(answer, schema)


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r"[a-c]{2}-東京[0-9]"}, r"[a-c]{2}-東京[0-9]"),
        ({"regex": r"<\|im_end\|> <note>"}, r"<\|im_end\|> <note>"),  # as text, not as tokens
        ({"regex": ""}, ""),
        ({"grammar": 'root ::= ("yes" | "no") tail\r\ntail ::= "!"{1,3} # loud\r\n'}, "(yes|no)!+"),
    ],
)
def test_expressions_and_grammars(generator, option, pattern):
    completion = generator.complete("hello", 50, seed=1, **option)
    assert re.fullmatch(pattern, completion.read()) and completion.finish_reason == "eos"


def test_a_sentencepiece_vocabulary_adds_no_space(talking_model, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", "a", "b", "▁a", "ab", *(f"x{i}" for i in range(24))]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [6] * 256 + [1] * 29}
    keys |= {"bos_token_id": 1, "eos_token_id": 2}
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    model = Model.load(rewritten(talking_model, tmp_path / "pieces.gguf", changes))
    completion = Generator(Context(model)).complete("a", regex="ab aé[0-9]", seed=0)
    assert re.fullmatch("ab aé[0-9]", completion.read())
    assert [tokens[id] for id in completion.tokens[:2]] == ["ab", "▁a"]


def test_the_model_may_end_only_a_whole_text(generator, talker):
    eager = {talker.tokenizer.eos: 100}
    assert len(generator.complete("hello", regex="[0-9]{3,9}", logit_bias=eager).read()) in (3, 4)
    assert len(generator.complete("hello", regex="[0-9]{3,9}", ignore_eos=True).read()) == 9


def test_drafts_and_neighbours_leave_the_text_the_same(generator, talker):
    options = {"json_schema": SCHEMAS[2], "seed": 3, "logprobs": 0}
    alone = generator.complete('["a", "a", "a"]', **options)
    alone.read()
    beside, other = generator.complete('["a", "a", "a"]', **options), generator.complete("hello", 9)
    next(iter(other), None)
    drafting = Generator(Context(talker), draft=Lookup()).complete('["a", "a", "a"]', **options)
    for each in beside, drafting:
        assert (each.read(), each.logprobs) == (alone.text, alone.logprobs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": "{"}, "json_schema: "),
        ({"json_schema": {"type": "array", "contains": {}}}, "contains"),
        ({"json_schema": {"$ref": "file:///nowhere.json"}}, "json_schema: "),
        ({"json_schema": {"const": float("nan")}}, "json_schema: "),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema: "),
        ({"json_schema": 3}, "must be text or a dict"),
        ({"regex": "(a"}, "regex: "),
        ({"regex": "\ud800"}, "regex: "),
        ({"regex": "a" * (2**18 + 1)}, "over the limit"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 5000}, "grammar: "),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "only one of regex and grammar"),
        ({"logits_processor": 3}, "must be a function"),
    ],
)
def test_a_mistake_is_named_at_once(generator, options, message):
    with pytest.raises(InvalidArgument, match=message):
        generator.complete("hello", **options)


def test_a_model_without_a_vocabulary_is_refused(model):
    with pytest.raises(InvalidArgument, match="regex needs a model that has a vocabulary"):
        Generator(Context(model)).complete([1], regex="a")


def test_a_processor_sees_the_tokens_and_can_forbid(generator):
    def counting(tokens, logits):
        return np.where(np.arange(len(logits)) == tokens[-1] + 1, 0, -np.inf)

    completion = generator.complete([40], 3, logits_processor=counting)
    completion.read()
    assert completion.tokens == [41, 42, 43]


@pytest.mark.parametrize(
    ("processor", "error", "message"),
    [
        (lambda _, logits: 1 / 0, ZeroDivisionError, "division"),
        (lambda _, logits: None, InvalidArgument, "must return 288 logits"),
        (lambda _, logits: logits * np.nan, InvalidArgument, "finite or -inf"),
        (lambda _, logits: logits - np.inf, InvalidArgument, "no token is allowed"),
    ],
)
def test_a_bad_processor_fails_only_its_own_completion(generator, processor, error, message):
    expected = generator.complete("hello", 5, temp=0).read()
    bad, good = (
        generator.complete("we", logits_processor=processor),
        generator.complete("hello", 5, temp=0),
    )
    assert good.read() == expected
    with pytest.raises(error, match=message):
        bad.read()


def test_the_flags(cli, talking_model, tmp_path):
    run = "run", talking_model, "-p", "hello", "--no-display-prompt"
    (tmp_path / "schema.json").write_text('{"enum": ["é"]}\r\n', "utf-8-sig")
    assert cli(*run, "-jf", tmp_path / "schema.json")[:2] == (0, '"é"\n')
    assert cli(*run, "--grammar", 'root ::= "ok"')[:2] == (0, "ok\n")
    code, _, err = cli(*run, "-j", "{}", "-jf", tmp_path / "schema.json")
    assert code == 2 and "only one of --json-schema and --json-schema-file" in err

    out = cli(*run, "-n", 2, "-l", "50+100", "-l", "51+200", "-l", "51-inf", "--json")[1]
    assert json.loads(out)["tokens"] == [50, 50]
    code, _, err = cli(*run, "-l", "50")
    assert code == 2 and "is not like 15043+1" in err


def test_each_samplers_flag_reaches_it(cli, talking_model, monkeypatch):
    seen, complete = {}, Generator.complete
    monkeypatch.setattr(Generator, "complete", lambda *a, **k: seen.update(k) or complete(*a, **k))
    flags = "--typical 0.5 --top-nsigma 2 --xtc-probability 0.3 --xtc-threshold 0.2 "
    flags += "--dry-multiplier 0.8 --dry-base 2 --dry-allowed-length 3 --dry-penalty-last-n 9 "
    flags += r"--dry-sequence-breaker x --dry-sequence-breaker none --dry-sequence-breaker é\n\\n"
    assert cli("run", talking_model, "-p", "hello", "-n", 2, *flags.split())[0] == 0
    expected = {"typical_p": 0.5, "top_n_sigma": 2, "xtc_probability": 0.3, "xtc_threshold": 0.2}
    expected |= {"dry_multiplier": 0.8, "dry_base": 2, "dry_allowed_length": 3}
    expected |= {"dry_penalty_last_n": 9, "dry_sequence_breakers": ["é\n\\n"]}
    assert {name: seen[name] for name in expected} == expected
