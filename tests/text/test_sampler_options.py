"""What the text goldens cannot show of `Sampler`: its draws, its checks, and a `Generator`."""

import random
import re
import warnings
from collections import Counter
from inspect import signature

import numpy as np
import pytest

from refengine import Context, Generator, InvalidArgument, Model, Request
from refengine.text import option_names, stages
from refengine.text.sampling import OPTIONS, Sampler, recommended_sampling

LOGITS = np.log(np.float32([0.05, 0.5, 0.3, 0.15]))


@pytest.mark.parametrize(
    ("options", "released"),
    [
        ({}, [127, 159, 284, 146, 253, 196, 33, 240]),
        ({"temp": 1.5, "top_k": 0, "top_p": 1, "min_p": 0}, [285, 63, 32, 184, 284, 283, 33, 254]),
        ({"repeat_penalty": 1.3, "presence_penalty": 0.5}, [127, 152, 71, 146, 58, 247, 33, 203]),
    ],
)
def test_a_seed_gives_the_tokens_that_it_gave_in_earlier_versions(options, released):
    logits, sample, past = np.sin(np.arange(300, dtype="f4")) * 3, Sampler(seed=7, **options), []
    for _ in released:
        past.append(sample(logits, past))
    assert past == released


def test_xtc_acts_as_often_as_its_probability_says():
    sample = Sampler(temp=0, xtc_probability=0.25, xtc_threshold=0.2, seed=0)
    drawn = Counter(sample(LOGITS) for _ in range(2000))
    assert {id: n / 2000 for id, n in drawn.items()} == pytest.approx({1: 0.75, 2: 0.25}, abs=0.03)
    assert sample.is_random and not Sampler(temp=0, xtc_probability=1).is_random


def test_a_files_xtc_keys_are_honoured():
    keys = {"general.sampling.xtc_probability": 0.5, "general.sampling.xtc_threshold": 0.2}
    with warnings.catch_warnings(action="error"):
        assert recommended_sampling(keys) == {"xtc_probability": 0.5, "xtc_threshold": 0.2}


@pytest.mark.parametrize("base", [1.0000001, 1.75, 1e9])
def test_dry_on_an_endless_repetition_overflows_nothing(base):
    sample = Sampler(dry_multiplier=1e9, dry_base=base, dry_penalty_last_n=-1)
    with np.errstate(over="raise"):
        assert 1 not in sample.distribution(LOGITS, [1] * 500)[0]
        assert sample(LOGITS, [1] * 500, ban=[0, 2, 3]) == 1


def test_typical_passes_over_a_forbidden_token():
    sampler = Sampler(typical_p=0.2, top_p=1, min_p=0)
    assert sampler.distribution(np.float32([*LOGITS, 9]), ban=[4])[0].tolist() == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"typical_p": 2}, "typical_p must be from 0 to 1"),
        ({"top_n_sigma": float("nan")}, "top_n_sigma must be"),
        ({"min_keep": 1.5}, "min_keep must be a whole number"),
        ({"dry_sequence_breakers": "\n"}, "must be a list of str"),
        ({"logit_bias": [1]}, "must map token ids"),
        ({"logit_bias": {-1: 1}}, "a token id in logit_bias"),
        ({"logit_bias": {4: 1}}, "from 0 to 3, not 4"),
        ({"logit_bias": {0: float("inf")}}, "must be -inf or"),
        ({"logit_bias": dict.fromkeys(range(4), -np.inf)}, "leaves no token"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InvalidArgument, match=message):
        Sampler(**options)(LOGITS)


def test_a_generator_gives_dry_its_vocabulary(talking_model):
    model = Model.load(talking_model)
    (a,) = model.tokenizer.encode("a", add_special=False)[-1:]
    generator = Generator(Context(model))

    def tokens(**options):
        completion = generator.complete("hello", 6, temp=0, logit_bias={a: 100}, **options)
        completion.read()
        return completion.tokens

    assert tokens() == tokens(dry_multiplier=1000, dry_sequence_breakers=["a"]) == [a] * 6
    assert tokens(dry_multiplier=1000)[3] != a
    with pytest.raises(InvalidArgument, match="a token id in logit_bias"):
        generator.complete("hello", logit_bias={model.n_vocab: 1})


def dry_by_its_definition(past, breakers, tokenizer, base, allowed):
    """The penalty of each token that has one."""

    def tails(token):
        text = tokenizer.decode([token], special=True)
        for each in breakers:
            begun = [each[n:] for n in range(1, len(each)) if text.endswith(each[:n])]
            yield from (tokenizer.encode(x, False) for x in ([""] if each in text else begun))

    limit = len(past)
    for end in range(1, len(past) + 1):
        if found := [len(t) for t in tails(past[end - 1]) if past[end : end + len(t)] == t]:
            limit = len(past) - end - max(found)
    penalties = {}
    for i in range(1, len(past)):
        n = max(n for n in range(min(i, limit) + 1) if past[i - n : i] == past[len(past) - n :])
        if n >= allowed and [] not in tails(past[i]):
            penalties[past[i]] = max(penalties.get(past[i], 0), base ** (n - allowed))
    return penalties


def test_dry_follows_its_definition(talking_model):
    tokenizer, rng = Model.load(talking_model).tokenizer, random.Random(0)
    ids = tokenizer.encode("a", False) + tokenizer.encode("b", False)
    ids += tokenizer.encode("hello", False)
    for _ in range(400):
        past = rng.choices(ids, [5, 2, 1], k=rng.randrange(7)) * rng.randrange(1, 5)
        past += rng.choices(ids, k=rng.randrange(3))
        strings = rng.sample(["ll", "loa", "oab", "ba", "bab", "bbhello", "x"], rng.randrange(3))
        base, allowed = rng.choice([1, 1.25]), rng.randrange(4)
        logits = np.zeros(tokenizer.n_vocab, np.float32)
        stages.dry(logits, past, 1, base, allowed, stages.SequenceBreakers(strings, tokenizer))
        expected = dry_by_its_definition(past, strings, tokenizer, base, allowed)
        assert {id: -logits[id] for id in np.flatnonzero(logits)} == pytest.approx(expected)


def test_the_rest_of_a_breaker_is_tokenized_once(talking_model, monkeypatch):
    tokenizer, asked = Model.load(talking_model).tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, **how: asked.append(x) or encode(x, **how))
    breakers = stages.SequenceBreakers(["o" + "x" * 1000], tokenizer)
    assert sum(tokenizer.piece(id).endswith(b"o") for id in range(tokenizer.n_vocab)) > 1
    assert breakers.n_after_last(np.arange(tokenizer.n_vocab)) == tokenizer.n_vocab
    assert asked == ["x" * 1000]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("temperature", "use temp$"),
        ("repetition_penalty", "use repeat_penalty$"),
        ("max_tokens", "use n_predict$"),
        ("max_new_tokens", "use n_predict$"),
        ("max_completion_tokens", "use n_predict$"),
        ("response_format", "use json_schema"),
        ("top_logprobs", "use logprobs"),
        ("stop_sequences", "use stop"),
        ("n", "make a completion for each"),
        ("stream", "iterate over the completion"),
        ("temprature", "use temp$"),
        ("topk", r"did you mean top_k\?"),
        ("ignore_eso", r"did you mean ignore_eos\?"),
        ("colour", "the options are n_predict, stop, .*, temp, seed"),
    ],
)
def test_an_unknown_option_leads_to_ours(model, name, advice):
    with pytest.raises(InvalidArgument, match=f"there is no option '{name}': {advice}"):
        Generator(Context(model)).complete([1], **{name: 1})


def test_the_options_that_are_advised_exist():
    known = {*signature(Generator.request).parameters, *signature(Request).parameters}
    assert set(option_names.REQUEST_OPTIONS) <= known
    advised = re.findall(r"\buse (\w+)", " ".join(option_names._INSTEAD.values()))
    assert set(advised) <= known | OPTIONS.keys()
