"""WordPiece, the tokenizer of BERT.

Text is cut into words at spaces, and each punctuation mark and Chinese character is a word of its
own. A word is then spelt from the left, each time with the longest token that fits. In GGUF a token
that begins a word starts with U+2581, where BERT's own files mark the others with ##.
"""

from functools import cache

from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from refengine.weights.gguf_file import GgufFile

from .pre_tokenizers import SPACE


class WordPiece:
    def __init__(self, file: GgufFile, tokens: list[str], unknown: int) -> None:
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._longest_token, self._unknown = max(map(len, tokens)), unknown
        self._lowers = file.get("tokenizer.ggml.normalizer.lowercase", bool, True)
        self._strips = file.get("tokenizer.ggml.normalizer.strip_accents", bool, self._lowers)
        self._longest_word = file.count("refengine.wordpiece.max_input_chars_per_word", 100)

    def encode(self, text: str) -> list[int]:
        encode_word = cache(self._encode_word)
        return [id for word in self._words(text) for id in encode_word(word)]

    def _words(self, text: str) -> list[str]:
        normalizer = BertNormalizer(strip_accents=self._strips, lowercase=self._lowers)
        words = BertPreTokenizer().pre_tokenize_str(normalizer.normalize_str(text))
        return [word for word, _ in words]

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
