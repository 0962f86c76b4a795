"""Byte-level BPE, the tokenizer of GPT-2, SmolLM and Llama 3.

Text is cut into words by patterns, each word's bytes become symbols, and neighbouring symbols
are merged in the order the vocabulary lists. The `tokenizers` library does the merging.
"""

from codecs import charmap_decode
from functools import lru_cache
from typing import cast

from tokenizers.models import BPE

from refengine.errors import ModelError

from .long_texts import SLICE
from .merges import merge_in_slices
from .pre_tokenizers import PreTokenizer


def _byte_symbols() -> dict[str, int]:
    """Vocabularies spell each byte as a visible character: itself, or else the next from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


BYTE_OF = _byte_symbols()
_SYMBOLS = "".join(sorted(BYTE_OF, key=BYTE_OF.__getitem__))


def _symbols(data: bytes) -> str:
    return charmap_decode(data, "strict", _SYMBOLS)[0]


class ByteBpe:
    def __init__(self, how: PreTokenizer, tokens: list[str], merges: list[str]) -> None:
        self._how = how
        vocab = dict(zip(tokens, range(len(tokens)), strict=True))
        self._lacking = bytes(byte for symbol, byte in BYTE_OF.items() if symbol not in vocab)
        pairs = [merge.partition(" ")[::2] for merge in dict.fromkeys(merges)]
        try:
            self._bpe = BPE(vocab, pairs, ignore_merges=self._how.whole_words)
        except Exception as error:  # the library raises no narrower class
            raise ModelError(f"the vocabulary and its merges disagree: {error}") from None

    def encode(self, text: str) -> list[int]:
        encode_word = lru_cache(1 << 16)(self._encode_word)
        return [id for word in self._how.words(text) for id in encode_word(word)]

    def _encode_word(self, word: str) -> list[int]:
        """A byte that the vocabulary lacks is dropped, as it was in training."""
        symbols = _symbols(data := word.encode())
        if len(symbols) <= SLICE or self._bpe.token_to_id(symbols) is not None:
            return [token.id for token in self._bpe.tokenize(symbols)]
        symbols = _symbols(data.translate(None, self._lacking))
        ids = map(lru_cache(1 << 16)(self._bpe.token_to_id), merge_in_slices(symbols, self._pieces))
        return cast(list[int], list(ids))

    def _pieces(self, symbols: str) -> list[str]:
        """What is added is dropped. It keeps a slice from being taken for a whole word."""
        return [token.value for token in self._bpe.tokenize(symbols + "\U0010ffff")]

    def spell(self, token: str) -> bytes:
        return b"".join(bytes([BYTE_OF[c]]) if c in BYTE_OF else c.encode() for c in token)
