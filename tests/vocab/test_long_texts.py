"""A text that is taken in slices gives the tokens of the whole, and can be cancelled."""

import random
import threading
from functools import partial

import pytest
from support.vocabularies import write_vocabulary
from tokenizers.normalizers import NFC, BertNormalizer

from refengine import Tokenizer
from refengine.system.cancellation import Cancelled, cancellable
from refengine.vocab import byte_bpe, long_texts, merges, sentencepiece
from refengine.vocab.byte_bpe import BYTE_OF, ByteBpe
from refengine.vocab.pre_tokenizers import PreTokenizer

# Accents of several classes, Korean letters that join, controls, and marks that BERT keeps.
AWKWARD = "aeA  .中\u0301\u0316\u0327\u1100\u1161\u11a8\u0f73\u200b\0\U0001d165\U0001d16d\u03a3é"


@pytest.fixture
def slice_by(monkeypatch):
    def change(size):
        for module in long_texts, merges, byte_bpe, sentencepiece:
            monkeypatch.setattr(module, "SLICE", size)

    return change


def random_merges(rng):
    tokens, pairs = ["a", "b"], []
    for _ in range(rng.randrange(1, 25)):
        pairs.append(pair := (rng.choice(tokens), rng.choice(tokens)))
        tokens += ["".join(pair)] * (len("".join(pair)) < 6)
    rng.shuffle(pairs)
    return list(dict.fromkeys(pairs))


@pytest.mark.parametrize("size", [1, 3, 16])
def test_merging_in_slices_with_any_ranks(slice_by, size):
    slice_by(size)
    rng = random.Random(size)
    for _ in range(300):
        ranks = {pair: rng.randrange(6) for pair in random_merges(rng)}  # with ties
        merge = partial(merges.merge, rank=lambda *pair, ranks=ranks: ranks.get(pair))
        word = "".join(rng.choices("ab", [1, rng.random()], k=rng.randrange(80)))
        assert list(merges.merge_in_slices(word, merge)) == merge(word)


@pytest.mark.parametrize("whole_words", [False, True])
def test_a_long_word_of_bytes_of_which_some_are_lacking(slice_by, whole_words):
    rng = random.Random(0)
    for _ in range(150):
        pairs = random_merges(rng)
        tokens = list(
            dict.fromkeys([*sorted(BYTE_OF.keys() - {"c"}), "abba", *map("".join, pairs)])
        )
        bpe = ByteBpe(PreTokenizer((), whole_words), tokens, list(map(" ".join, pairs)))
        words = "".join(rng.choices("aaaabbbcé", k=rng.randrange(90))), "abba", "abcba", "ccccc"
        slice_by(1000)
        expected = list(map(bpe.encode, words))
        slice_by(3)
        assert list(map(bpe.encode, words)) == expected


@pytest.mark.parametrize("normalizer", [NFC(), BertNormalizer(strip_accents=True)], ids=type)
def test_normalizing_in_slices(slice_by, normalizer):
    slice_by(2)
    rng = random.Random(0)
    texts = ["".join(rng.choices(AWKWARD, k=30)) for _ in range(500)]
    for text in [*texts, "a" + "\u0301\u0316" * 40 + "b"]:  # the last has no place to cut
        whole = normalizer.normalize_str(text)
        assert long_texts.normalized(text, normalizer.normalize_str) == whole, ascii(text)


@pytest.fixture(scope="module", params=["qwen2", "soprano", "mmbert", "sentencepiece", "wordpiece"])
def tokenizer(request, tmp_path_factory, encoder):
    if request.param == "wordpiece":
        return Tokenizer.load(encoder)
    keys = {"model": "llama"} if request.param == "sentencepiece" else {"pre": request.param}
    tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    return Tokenizer.load(write_vocabulary(tmp_path_factory.mktemp("v") / "v.gguf", tokens, keys))


def test_slices_change_no_token(tokenizer, slice_by):
    rng = random.Random(0)
    parts = [*AWKWARD, "ab" * 4, "the", "play", "\n", "<mask>", "[SEP]", "a" * 99]
    texts = ["".join(rng.choices(parts, k=20)) for _ in range(40)]
    expected = [tokenizer.encode(text, parse_special=True) for text in texts]
    slice_by(5)
    assert [tokenizer.encode(text, parse_special=True) for text in texts] == expected


class SetAfter(threading.Event):
    """It counts how often it is asked."""

    def __init__(self, n):
        self.n_left = n

    def is_set(self):
        self.n_left -= 1
        return self.n_left < 0


@pytest.mark.parametrize("unit", ["ab a, ", "ab", " ", "<mask>[SEP]"])
def test_a_long_text_is_cancelled_part_of_the_way(tokenizer, slice_by, unit):
    slice_by(64)
    encode = partial(tokenizer.encode, unit * (6400 // len(unit)), parse_special=True)
    cancellable(encode, never := SetAfter(10**9))
    # Looking for special tokens asks 100 times, and what follows must ask too.
    assert 10**9 - never.n_left >= 200 or len(encode()) < 4
    with pytest.raises(Cancelled):
        cancellable(encode, SetAfter((10**9 - never.n_left) // 2))
