"""The text goldens catch mistakes, and nothing that a right engine may do can tip them."""

import inspect
import textwrap
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
import pytest
from support.tokenizer_table import families

from refengine.oracle.compare import suite
from refengine.oracle.engines import our_text, play_text
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.formats import goldens
from refengine.quirks.subclasses import tokenizer_with_quirks
from refengine.text import sampling, stages
from refengine.text.chat import template
from refengine.text.chat.template import Template
from refengine.text.sampling import Sampler
from refengine.vocab import merges, special
from refengine.vocab.byte_bpe import ByteBpe
from refengine.vocab.pre_tokenizers import PRE_TOKENIZERS
from refengine.vocab.sentencepiece import SentencePiece
from refengine.vocab.tokenizer import Tokenizer
from refengine.weights.gguf_file import GgufFile

FOLDER = goldens.BUILT_IN / "text"

COMPILE = template._compiled.__wrapped__

# The file, the case that must fail, a function, a piece of its source, and what replaces that.
FAULTS = [
    ("sentencepiece", "scores", SentencePiece.__init__, "-scores", "scores"),
    ("sentencepiece", "equal-scores", merges.merge, "ranked * n +", "(ranked * n - start) * n +"),
    ("sentencepiece", "byte-fallback", SentencePiece._encode_word, "encode()", "encode()[:1]"),
    (
        "sentencepiece",
        "spaces",
        Tokenizer.encode_after,
        "SPACE + part",
        'SPACE + part.removeprefix(" ")',
    ),
    (
        "sentencepiece",
        "space-after-special",
        Tokenizer.encode_after,
        "starts_afresh or ids",
        "not ids",
    ),
    ("sentencepiece", "pieces", SentencePiece.spell, '" ")', '" ", 1)'),
    ("special", "longest-special", Tokenizer._read_kinds, "-len(", "len("),
    ("special", "control-as-text", Tokenizer._special_in, "if parse_special or", "if True or"),
    ("special", "user-defined-without-parse-special", Tokenizer._special_in, " or not ", " and "),
    ("special", "add-special", Tokenizer.encode, "+= self._closing", "+= []"),
    ("special", "control-hidden", Tokenizer.piece, "and not special", "and False"),
    ("rstrip", "after", special.space_swallowers, "search(phi3", 'search("phi3"'),
    ("rstrip", "exceptions", special.space_swallowers, '"<s>", ', ""),
    ("lstrip", "before", Tokenizer._split, ".rstrip(self._white_space)", ""),
    ("merges", "by-rank", ByteBpe.__init__, "dict.fromkeys(merges)", "sorted(merges)"),
    ("llama-bpe", "unmerged-word", ByteBpe.__init__, "self._how.whole_words", "False"),
]
FAULTS = [(f"tokenizer-{file}", *rest) for file, *rest in FAULTS]
FAULTS += [
    (f"template-{file}", *rest)
    for file, *rest in [
        ("whitespace", "trim-blocks", COMPILE, "trim_blocks=True", "trim_blocks=False"),
        ("whitespace", "lstrip-blocks", COMPILE, "lstrip_blocks=True,", ""),
        ("whitespace", "last-newline", COMPILE, "ment(", "ment(keep_trailing_newline=True,"),
        ("whitespace", "tags-in-strings", COMPILE, "ment(", "ment(autoescape=True,"),
        ("json", "non-ascii", COMPILE, 'ascii": False', 'ascii": True'),
        ("json", "html", COMPILE, '["tojson"]', '["unused"]'),
        ("json", "spacing-and-order", COMPILE, "False}", 'False, "sort_keys": True}'),
        ("json", "indent", COMPILE, " | how", ""),
        ("chat", "bos-and-eos", Template.render, "**self._special_tokens, ", ""),
        ("chat", "raise-exception", COMPILE, "_refuse", "str"),
        ("chat", "no-generation-prompt", Template.render, ": add_generation_prompt}", ": True}"),
        ("chat", "tools", Template.render, "if tools:", "if False:"),
        ("chat", "argument", Template.render, "(arguments or {})", "{}"),
    ]
]
FAULTS += [
    (f"sampler-{file}", *rest)
    for file, *rest in [
        ("truncation", "top-k", stages.top_k, "k = k if", "k = k + 1 if"),
        ("truncation", "top-p", stages.top_p, ")) + 1", "))"),
        ("truncation", "top-p-min-keep", stages.top_p, "max(n, min_keep)", "n"),
        ("truncation", "min-p", stages.min_p, ">= p", ">= p * left.odds().sum() / 2"),
        ("truncation", "typical", stages.typical, "abs(", "("),
        ("truncation", "top-n-sigma-whole-population", stages.top_n_sigma, "std()", "std(ddof=1)"),
        (
            "truncation",
            "top-n-sigma-forbidden",
            stages.top_n_sigma,
            "[logits > -np.inf]",
            ".clip(0)",
        ),
        ("truncation", "xtc", stages.xtc, ") - 1, 0)", "), 0)"),
        ("truncation", "xtc-min-keep", stages.xtc, ">= min_keep", ">= 0"),
        ("truncation", "temperature-low", stages.temperature, "/ temp", "/ (temp + 1e-3)"),
        ("penalties", "logit-bias", stages.logit_bias, "+=", "="),
        ("penalties", "repeat-negative-logits", stages.penalties, "seen * r", "seen / r"),
        ("penalties", "presence", stages.penalties, "- presence", "- counts * presence"),
        ("penalties", "last-n", sampling._last, "- n)", "- n - 1)"),
        ("dry", "allowed-length", stages.dry, ">= allowed_length", "> allowed_length"),
        ("dry", "longest-repetition-counts", stages.dry, "excess.get(token, 0)", "0"),
        ("dry", "breaker-is-not-penalized", stages.dry, "not breakers.is_in(token)", "True"),
        ("dry", "breaker-inside-a-token", stages.SequenceBreakers._tails, "each in t", "each == t"),
        ("dry", "breaker-of-two-tokens", stages.SequenceBreakers._tails, "in begun if", "in [] if"),
        ("chain", "greedy-after-xtc", Sampler.distribution, " and not self._has_xtc", ""),
        ("chain", "temperature-comes-last", Sampler._after_top_k, "top_p(left,", "top_p(HOT,"),
    ]
]
HOT = "left._replace(logits=left.logits / self.temp)"


@cache
def checks_of(file):
    return {check.golden.cases[0].name: check for check in suite.collect([FOLDER / f"{file}.json"])}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault[0]}/{fault[1]}")
def test_a_planted_fault_is_caught(fault, monkeypatch):
    file, case, function, right, wrong = fault
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert right in source
    source = source.replace(right, wrong.replace("HOT", HOT), 1)
    # In a class, since a method may call super().
    exec(f"class Owner:\n{textwrap.indent(source, '    ')}", function.__globals__, scope)
    changed = vars(scope["Owner"])[function.__name__]
    monkeypatch.setattr(function, "__code__", inspect.unwrap(changed).__code__)
    monkeypatch.setattr(template, "confined", lambda call, _: call())  # the child has no fault
    monkeypatch.setattr(template, "_compiled", COMPILE)
    monkeypatch.setattr(our_text, "_tokenizer", tokenizer_with_quirks)  # so that none is remembered
    assert suite.run(checks_of(file)[case], OurEngine()).status == "failed"


def cut_texts(family):
    """Each text that the family's golden cuts, with upstream's ids."""
    for name, check in checks_of(f"tokenizer-{family}").items():
        if name not in ("unmerged-word", "default-bos"):
            (case,) = check.golden.cases
            yield from zip(case.texts, case.expect.tokens, strict=True)


def vocabulary_of(family):
    return checks_of(f"tokenizer-{family}")["default-bos"].golden.vocabulary


@pytest.mark.parametrize("family", [f for f in families() if PRE_TOKENIZERS[f].byte_level])
def test_one_cut_more_or_less_changes_the_ids(family):
    how, vocabulary = PRE_TOKENIZERS[family], vocabulary_of(family)
    encode_word = cache(ByteBpe(how, vocabulary.spellings(), vocabulary.merges)._encode_word)

    def ids(text, cuts):
        return [id for a, b in pairwise(sorted({0, *cuts})) for id in encode_word(text[a:b])]

    for text, expected in cut_texts(family):
        words = list(how.words(text))
        text, cuts = "".join(words), set(accumulate(map(len, words)))
        assert ids(text, cuts) == expected
        assert all(ids(text, cuts ^ {at}) != expected for at in range(1, len(text)))


@pytest.mark.slow
@pytest.mark.parametrize("family", families())
def test_no_other_pre_tokenizer_passes(family):
    cases = [check.golden.cases[0] for check in checks_of(f"tokenizer-{family}").values()]
    file = GgufFile(vocabulary_of(family).path())

    def passes(other):
        model = other if other in ("gemma4", "whitespace") else "gpt2"
        file.metadata |= {"tokenizer.ggml.pre": other, "tokenizer.ggml.model": model}
        encode = Tokenizer(file).encode
        return all(
            encode(text, case.add_special) == ids
            for case in cases
            for text, ids in zip(case.texts, case.expect.tokens, strict=True)
        )

    assert [other for other in families() if passes(other)] == [family]


@pytest.mark.parametrize("file", sorted(path.stem for path in FOLDER.glob("sampler-*")))
def test_neither_rounding_nor_the_order_of_ties_decides_what_is_kept(file):
    """The noise is hundreds of times float32's rounding, and it breaks each tie both ways."""
    rng = np.random.default_rng(0)
    for name, check in checks_of(file).items():
        (case,) = check.golden.cases
        noises = rng.uniform(-1e-3, 1e-3, (4, len(case.logits)))
        for noise in noises.tolist() + (-noises).tolist():
            logits = [x if x == "-inf" else x + e for x, e in zip(case.logits, noise, strict=True)]
            noisy = case.model_copy(update={"logits": logits})
            found = play_text.answer(noisy, check.golden.vocabulary, OurEngine()).probabilities
            kept = [{id for id, p in each.items() if p} for each in found]
            assert kept == [set(each) for each in case.expect.probabilities], name
