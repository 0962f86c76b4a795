"""10,000 varied strings for each vocabulary and pre-tokenizer, against live upstream."""

import os
import random
from pathlib import Path

import pytest
from support.models import SMOLLM, rewritten

from refengine import Model, Tokenizer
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


def assert_upstreams_ids(upstream, path):
    tokenizer, rng = Tokenizer.load(path), random.Random(0)
    special = [tokenizer._tokens[id] for id in tokenizer._special[:3] + tokenizer._special[-3:]]
    parts = WORDS + CHARACTERS + 2 * SPACES + special

    def part():  # sometimes a letter, mark or sign of any old script
        return rng.choice(parts) if rng.random() < 0.95 else chr(rng.randrange(0xA0, 0x800))

    for parse_special in False, True:
        texts = ["".join(part() for _ in range(rng.randrange(14))) for _ in range(5000)]
        expected = upstream.call("support.in_child:tokenize", path, texts, parse_special)
        for text, ids in zip(texts, expected, strict=True):
            assert tokenizer.encode(text, parse_special=parse_special) == ids, ascii(text)


@pytest.mark.real_model
@pytest.mark.parametrize("name", {how: name for name, how in PRE_TOKENIZERS.items()}.values())
def test_each_pre_tokenizer(upstream, tmp_path, name):
    source, changes = Model.load(SMOLLM, "q8_0").path, {"tokenizer.ggml.pre": name}
    assert_upstreams_ids(upstream, rewritten(source, tmp_path / "v.gguf", changes, tensors=False))


@pytest.mark.parametrize(
    "name",
    ["gpt-2", "starcoder", "llama-spm", "phi-3", "llama-bpe", "qwen2", "gemma-4", "deepseek-llm"],
)
def test_each_vocabulary(upstream, name):
    path = Path(os.environ.get("LLAMA_CPP_VOCABS", "."), f"ggml-vocab-{name}.gguf")
    if not path.exists():
        pytest.skip("set LLAMA_CPP_VOCABS to llama.cpp's models folder")
    assert_upstreams_ids(upstream, path)
