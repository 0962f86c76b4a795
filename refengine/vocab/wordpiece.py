"""WordPiece, the tokenizer of BERT.

Text is cut into words at spaces, and each punctuation mark and Chinese character is a word of its
own. A word is then spelt from the left, each time with the longest token that fits. In GGUF a token
that begins a word starts with U+2581, where BERT's own files mark the others with ##.
"""

from collections.abc import Iterable
from functools import lru_cache

from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from refengine.weights.gguf_file import GgufFile

from .long_texts import normalized, slices
from .pre_tokenizers import SPACE


class WordPiece:
    def __init__(self, file: GgufFile, tokens: list[str], unknown: int) -> None:
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._longest_token, self._unknown = max(map(len, tokens)), unknown
        self._lowers = file.get("tokenizer.ggml.normalizer.lowercase", bool, True)
        self._strips = file.get("tokenizer.ggml.normalizer.strip_accents", bool, self._lowers)
        self._longest_word = file.count("refengine.wordpiece.max_input_chars_per_word", 100)

    def encode(self, text: str) -> list[int]:
        encode_word = lru_cache(1 << 16)(self._encode_word)
        return [id for word in self._words(text) for id in encode_word(word)]

    def _words(self, text: str) -> Iterable[str]:
        normalizer = BertNormalizer(strip_accents=self._strips, lowercase=self._lowers)
        begun = ""  # a word that may go on in the next slice, or enough of it to be too long
        for part in slices(normalized(text, normalizer.normalize_str)):
            words = [word for word, _ in BertPreTokenizer().pre_tokenize_str(begun + part)]
            is_open = words and words[-1][-1] == part[-1]
            begun = words.pop()[: self._longest_word + 1] if is_open else ""
            yield from words
        if begun:
            yield begun

    def _encode_word(self, word: str) -> list[int]:
        """A word with any part that cannot be spelt is unknown as a whole."""
        if len(word) > self._longest_word:
            return [self._unknown]
        word, ids, start = SPACE + word, [], 0
        while start < len(word):
            stops = range(min(len(word), start + self._longest_token), start, -1)
            stop = next((each for each in stops if word[start:each] in self._ids), None)
            if stop is None:
                return [self._unknown]
            ids.append(self._ids[word[start:stop]])
            start = stop
        return ids

    def spell(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()
