"""Converted vocabularies against transformers, on seeded texts, and the quirks against upstream."""

import json
import os
import random
from pathlib import Path

import pytest
import tokenizers
from support.checkpoints import SIZES, import_transformers, write_byte_level, write_sentencepiece
from support.vocabularies import convert_vocabulary, edit_json
from tokenizers import Regex, normalizers, pre_tokenizers

from refengine import Tokenizer
from refengine.quirks.subclasses import tokenizer_with_quirks
from refengine.vocab.pre_tokenizers import PRE_TOKENIZERS
from refengine.weights import hf_tokenizer
from refengine.weights.gguf_file import GgufFile

pytestmark = pytest.mark.upstream

PARTS = "the nation We 1863 's 'LL '\u017f . ! / > ▁ e\u0301 é \u0338 \u212b".split()
PARTS += ["\u1112\u1161\u11ab", "한"]
PARTS += "ПриветМир ÉcoleÉté ǅ 日本語 🦙 ﬁ नमस्ते ½ <s> </s> <|user|> <think> <a> <a>b b<c>de".split()
PARTS += [" "] * 8 + ["  ", "\n", "\r\n", "\t", "\xa0", "\u3000", "\x1c", "\x85", "\x04"]
# Two that overlap, and each flag.
ADDED = [
    {"content": "<a>", "lstrip": True, "normalized": False},
    {"content": "<a>b", "rstrip": True, "normalized": False},
    {"content": "b<c>de", "normalized": False},
]


def texts(n=1500):
    rng = random.Random(0)
    return ["".join(rng.choices(PARTS, k=rng.randrange(9))) for _ in range(n)]


def assert_same_ids(tokenizer, expected):
    for text, ids in zip(texts(), expected, strict=True):
        assert tokenizer.encode(text, parse_special=True) == ids, ascii(text)


def assert_converts(folder, model_type, upstream):
    config = SIZES | {"model_type": model_type}
    path = convert_vocabulary(folder, config)
    expected = import_transformers().AutoTokenizer.from_pretrained(folder)(texts()).input_ids
    assert_same_ids(Tokenizer.load(path), expected)
    expected = upstream.call("support.in_child:tokenize", path, texts(), True)
    assert_same_ids(tokenizer_with_quirks(path), expected)


def add_tokens(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(**token) for token in ADDED])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("model_type", "pre"),
    [("qwen2", "qwen2"), ("qwen3", "qwen2"), ("llama", "llama-bpe"), ("smollm3", "gpt-2")],
)
def test_byte_level(upstream, tmp_path, model_type, pre):
    write_byte_level(tmp_path, pre)
    add_tokens(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", pad_token="ion", extra_special_tokens=["We"])
    assert_converts(tmp_path, model_type, upstream)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"legacy": True}),
        ("llama", {"legacy": False}),
        ("llama", {"add_prefix_space": False}),
        ("phi3", {"legacy": True}),
        ("phi3", {"legacy": False}),
        ("gemma3_text", {"tokenizer_class": "GemmaTokenizer", "add_prefix_space": False}),
    ],
)
def test_a_sentencepiece_model(upstream, tmp_path, model_type, options):
    write_sentencepiece(tmp_path, adds_space=options.get("add_prefix_space", True))
    added = dict(enumerate([{"content": "<|user|>", "special": True}, *ADDED], 480))
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added, **options)
    assert_converts(tmp_path, model_type, upstream)


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
@pytest.mark.parametrize("scheme", ["Prepend", "always", "first", "never"])
def test_sentencepiece_in_tokenizer_json(upstream, tmp_path, model_type, scheme):
    write_sentencepiece(tmp_path)
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    if scheme == "Prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    add_tokens(tmp_path)
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    options = {"added_tokens_decoder": {token.pop("id"): token for token in added}}
    options |= {"legacy": False, "add_prefix_space": scheme != "never"}
    edit_json(tmp_path / "tokenizer_config.json", **options)
    assert_converts(tmp_path, model_type, upstream)


@pytest.mark.parametrize("steps", [s for s in hf_tokenizer._PRE_TOKENIZERS if s[1:] == ("bytes",)])
def test_words_are_cut_as_by_the_patterns_that_convert(steps):
    split = pre_tokenizers.Split(Regex(steps[0]), "isolated")
    for name in hf_tokenizer._PRE_TOKENIZERS[steps]:
        for text in texts():
            words = [word for word, _ in split.pre_tokenize_str(text)]
            assert list(PRE_TOKENIZERS[name].words(text)) == words, ascii(text)


@pytest.mark.parametrize(
    ("name", "makers"),
    [
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen35", "Qwen3_5Tokenizer"),
        ("mpt", "GPTNeoXTokenizer"),
        ("command-r", "CohereTokenizer"),
    ],
)
def test_a_file_from_upstreams_converter(name, makers):
    path = Path(os.environ.get("LLAMA_CPP_VOCABS", ".")) / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("set LLAMA_CPP_VOCABS to llama.cpp's models folder")
    tokens, kinds, merges = (
        GgufFile(path).metadata[f"tokenizer.ggml.{key}"]
        for key in ("tokens", "token_type", "merges")
    )
    theirs = getattr(import_transformers(), makers)(
        vocab={token: id for id, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in merges],
    )
    theirs.add_tokens([token for token, kind in zip(tokens, kinds, strict=True) if kind in (3, 4)])
    tokenizer = Tokenizer.load(path)
    expected = theirs(texts(), add_special_tokens=False).input_ids
    assert_same_ids(tokenizer, [tokenizer.encode("") + ids for ids in expected])
