"""Varied strings for each vocabulary and pre-tokenizer, against live upstream."""

import os
import random
import re
import unicodedata
from pathlib import Path

import pytest
from support.models import SMOLLM
from support.vocabularies import SPELLINGS, write_revealing_vocabulary, write_vocabulary

from refengine import Model
from refengine.quirks.subclasses import tokenizer_with_quirks
from refengine.vocab.pre_tokenizers import PRE_TOKENIZERS

pytestmark = pytest.mark.upstream

WORDS = (Path(__file__).parent / "gettysburg.txt").read_text().split()[:60]
WORDS += [
    "CamelCaseHTTP",
    "naïve",
    "ÉCOLE",
    "Привет",
    "日本語",
    "かなカナ",
    "한국어",
    "नमस्ते",
    "مرحبا",
]
WORDS += [
    "'s",
    "'LL",
    "'Re",
    "12345",
    "3.14",
    "e\u0301",
    "👩‍👩‍👧",
    "a/b",
    "://",
    "</s>",
    "<s>",
    "<|im_",
]
CHARACTERS = [*" \n\t\r'.,-_+=<>^~|$`!?/1290é中½²٣🦙▁\xa0\u2003\u3000\x00\x01\x1c\x7f\x85\u017f"]
SPACES = [" "] * 12 + ["  ", "   ", "\n\n", "\r\n", " \n"]
WORDS += ["1234567", "[\u200c", "<\u200c", "'\u017f", "ΟΔΟΣ", "İ", "ไทย", "ㄅㄆ", "。", "…", "("]
WORDS += ["IMGIMGABZ", "<sentinel:12>", "<mask>", " " * 9]
# Not characters so new that `regex` has a category for them and upstream has none.
SCRIPTS = [c for c in map(chr, range(0xA0, 0x800)) if unicodedata.ucd_3_2_0.category(c) != "Cn"]
VOCABS = Path(os.environ.get("LLAMA_CPP_VOCABS", "."))
REAL = (
    "aquila baichuan bert-bge command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 gpt-neox"
)
REAL += " llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"


def varied_texts(n, special=()):
    rng, parts = random.Random(0), WORDS + CHARACTERS + 2 * SPACES + list(special)

    def part():  # sometimes a letter, mark or sign of any old script
        return rng.choice(parts) if rng.random() < 0.95 else rng.choice(SCRIPTS)

    return ["".join(part() for _ in range(rng.randrange(14))) for _ in range(n)]


def assert_upstreams_ids(upstream, path, texts=None):
    tokenizer = tokenizer_with_quirks(path)
    special = [
        tokenizer.spellings[id] for id in tokenizer.special_ids[:3] + tokenizer.special_ids[-3:]
    ]
    texts = texts or varied_texts(5000, special)
    for parse_special in False, True:
        expected = upstream.call("support.in_child:tokenize", path, texts, parse_special)
        for text, ids in zip(texts, expected, strict=True):
            assert tokenizer.encode(text, parse_special=parse_special) == ids, ascii(text)
    endings, shown = upstream.call("support.vocabularies:upstreams_special_tokens", path)
    assert tokenizer.end_of_generation == set(endings)
    assert {id for id in range(tokenizer.n_vocab) if tokenizer.piece(id)} == set(shown)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer(upstream, tmp_path, name):
    texts = varied_texts(600)
    if name == "whitespace":  # upstream aborts on two spaces, which its own tokenizer model drops
        texts = [re.sub(r"\s+", " ", text).replace(" ", "\t") for text in texts]
    path = write_revealing_vocabulary(tmp_path / "v.gguf", texts, name)
    assert_upstreams_ids(upstream, path, texts)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("whitespace", {"model": "whitespace"}),
        ("whitespace", {"model": "whitespace", "normalizer.lowercase": True}),
        ("domyn-small", {"metaspace.prepend_scheme": "first"}),
    ],
)
def test_keys_that_change_the_cut(upstream, tmp_path, name, keys):
    texts = [text.replace("İ", "") for text in varied_texts(600)]  # upstream drops its dot
    path = write_revealing_vocabulary(tmp_path / "v.gguf", texts, name, keys)
    assert_upstreams_ids(upstream, path, texts)


def test_the_table_has_upstreams_names():
    source = VOCABS.resolve().parent / "src" / "llama-vocab.cpp"
    if not source.exists():
        pytest.skip("set LLAMA_CPP_VOCABS to llama.cpp's models folder")
    assert set(re.findall(r'tokenizer_pre == "(.+?)"', source.read_text())) == set(PRE_TOKENIZERS)


@pytest.mark.parametrize("case", SPELLINGS)
def test_tokens_that_are_known_by_their_spelling(upstream, tmp_path, case):
    spellings, keys, _ = SPELLINGS[case]
    path = write_vocabulary(tmp_path / "v.gguf", spellings.split(), keys)
    assert_upstreams_ids(upstream, path, [spellings])


@pytest.mark.real_model
def test_smollm(upstream):
    assert_upstreams_ids(upstream, Model.load(SMOLLM, "q8_0").path)


@pytest.mark.filterwarnings("ignore:.*names no pre-tokenizer")
@pytest.mark.parametrize("name", REAL.split())
def test_each_vocabulary(upstream, name):
    path = VOCABS / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("set LLAMA_CPP_VOCABS to llama.cpp's models folder")
    assert_upstreams_ids(upstream, path)
