import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.models import TOKENS
from support.vocabularies import SPELLINGS, write_vocabulary

import refengine
from refengine import ModelError, Tokenizer
from refengine.quirks.subclasses import tokenizer_with_quirks
from refengine.vocab.pre_tokenizers import PRE_TOKENIZERS

# llama.cpp's `models/ggml-vocab-*` files, which are not ours to ship.
SAMPLES = Path(os.environ.get("LLAMA_CPP_VOCABS", "."))
REAL = ["gpt-2", "starcoder", "llama-spm", "phi-3", "llama-bpe", "qwen2", "gemma-4"]
REAL += ["deepseek-llm", "deepseek-coder", "command-r", "mpt", "refact", "falcon", "qwen35"]


@pytest.fixture(scope="module")
def tokenizer(talking_model):
    return Tokenizer.load(talking_model)


def spelt(ids):
    return [TOKENS[id] for id in ids]


def test_words_merge_and_digits_stay_apart(tokenizer):
    assert spelt(tokenizer.encode("hello we 12")) == ["hello", "Ġw", "e", "Ġ", "1", "2"]


@pytest.mark.parametrize(("name", "character"), [("llama-bpe", " "), ("llama4", "A")])
def test_one_enormous_word_is_cut(name, character):
    assert len(list(PRE_TOKENIZERS[name].words(character * 2**24 + "!"))) == 2


@given(st.text())
def test_any_text_survives_a_round_trip(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_control_tokens_are_text_unless_asked_for(tokenizer):
    assert spelt(tokenizer.encode("he<|im_end|> w", parse_special=True)) == [
        "he",
        "<|im_end|>",
        "Ġw",
    ]
    assert "".join(spelt(tokenizer.encode("<|im_end|>"))) == "<|im_end|>"
    assert tokenizer.eos not in tokenizer.encode("<|im_end|>")
    assert spelt(tokenizer.encode("<note>")) == ["<note>"]
    assert tokenizer.decode([1, 2, 287]) == "<note>"
    assert tokenizer.decode([1], special=True) == "<|im_end|>"
    assert tokenizer.end_of_generation == {0, 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.encode("a\udc80"), "not valid Unicode at character 1"),
        (lambda t: t.encode(b"a"), "not bytes"),
        (lambda t: t.decode([288]), "token id 288"),
        (lambda t: t.decode([-1]), "token id -1"),
    ],
)
def test_bad_input_is_named(tokenizer, call, message):
    with pytest.raises(refengine.Error, match=message):
        call(tokenizer)


def test_a_missing_pre_tokenizer_warns_and_an_unknown_one_fails(talking_model, tmp_path):
    data = talking_model.read_bytes()
    (tmp_path / "missing.gguf").write_bytes(data.replace(b"ggml.pre", b"ggml.xxx"))
    (tmp_path / "unknown.gguf").write_bytes(data.replace(b"smollm", b"novel1"))
    with pytest.warns(UserWarning, match="names no pre-tokenizer"):
        Tokenizer.load(tmp_path / "missing.gguf")
    with pytest.raises(ModelError, match="pre-tokenizer 'novel1'"):
        Tokenizer.load(tmp_path / "unknown.gguf")


@pytest.mark.parametrize("case", SPELLINGS)
def test_tokens_that_end_generation(tmp_path, case):
    spellings, keys, expected = SPELLINGS[case]
    tokenizer = Tokenizer.load(write_vocabulary(tmp_path / "v.gguf", spellings.split(), keys))
    endings = sorted(tokenizer.end_of_generation - {tokenizer.eos})
    assert [tokenizer.piece(id, special=True).decode() for id in endings] == expected.split()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("tekken-num3", "a1234567", ["a", "1", "234", "567"]),
        ("superbpe", "to be 1234", ["to be ", "1", "234"]),
        ("kimi-k2", "It's日本go", ["It's", "日本", "go"]),
        ("mmbert", "a▁b\nc", ["▁a", "▁b", "\n", "▁c"]),
        ("soprano", "A  B1", ["a", " ", "b", "1"]),
    ],
)
def test_where_words_are_cut(name, text, words):
    assert list(PRE_TOKENIZERS[name].words(text)) == words


@pytest.mark.parametrize("name", REAL)
def test_upstreams_own_samples(name):
    path = SAMPLES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("set LLAMA_CPP_VOCABS to llama.cpp's models folder")
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    tokenizer = tokenizer_with_quirks(path)
    assert [tokenizer.encode(text, add_special=False) for text in texts][
        : len(expected)
    ] == expected
