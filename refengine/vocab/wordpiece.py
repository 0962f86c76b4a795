"""WordPiece, the tokenizer of BERT.

Text is cut into words at spaces, and each punctuation mark and Chinese character is a word of its
own. A word is then spelt from the left, each time with the longest token that fits. In GGUF a token
that begins a word starts with U+2581, where BERT's own files mark the others with ##.
"""

import unicodedata
from functools import cache

import regex
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from refengine.weights.gguf_file import GgufFile

from .pre_tokenizers import SPACE

_WHITE_SPACE = regex.compile(r"\p{White_Space}")
_INVISIBLE = regex.compile(r"[\p{Cc}\p{Cf}\p{Co}\ufffd]")
_MARK = regex.compile(r"\p{M}")
_STANDS_ALONE = regex.compile(
    r"[\p{P}$+<=>^`|~\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df"
    r"\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


class WordPiece:
    def __init__(self, file: GgufFile, tokens: list[str], unknown: int) -> None:
        self._ids = dict(zip(tokens, range(len(tokens)), strict=True))
        self._longest_token, self._unknown = max(map(len, tokens)), unknown
        self._lowers = file.get("tokenizer.ggml.normalizer.lowercase", bool, True)
        self._strips = file.get("tokenizer.ggml.normalizer.strip_accents", bool, self._lowers)
        # Our converter writes these two keys, which upstream ignores, so that a model gets the
        # tokens that it was trained on. docs/embeddings.md says where they make a difference.
        self._as_trained = file.get("refengine.wordpiece.bert_normalizer", bool, False)
        self._longest_word = file.count("refengine.wordpiece.max_input_chars_per_word", 2**31 - 1)

    def encode(self, text: str) -> list[int]:
        encode_word = cache(self._encode_word)
        return [id for word in self._words(text) for id in encode_word(word)]

    def _words(self, text: str) -> list[str]:
        if self._as_trained:
            normalizer = BertNormalizer(strip_accents=self._strips, lowercase=self._lowers)
            words = BertPreTokenizer().pre_tokenize_str(normalizer.normalize_str(text))
            return [word for word, _ in words]
        return text.translate({ord(each): self._normalize(each) for each in set(text)}).split()

    def _normalize(self, character: str) -> str:
        """What upstream makes of one character. Spaces mark where words end."""
        if self._strips:  # it keeps only the first part, of a Korean syllable too
            character = unicodedata.normalize("NFD", character)[0]
        if _WHITE_SPACE.match(character):
            return " "
        if _INVISIBLE.match(character) or (self._strips and _MARK.match(character)):
            return ""
        character = character.lower()[0] if self._lowers else character
        return f" {character} " if _STANDS_ALONE.match(character) else character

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
