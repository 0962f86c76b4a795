"""Where upstream gives a model other tokens than its makers' tokenizer does."""

import unicodedata

import numpy as np
import regex

from refengine.vocab.byte_bpe import BYTE_OF, ByteBpe
from refengine.vocab.pre_tokenizers import LONG_S, LOWER, UPPER, PreTokenizer
from refengine.vocab.special import space_swallowers
from refengine.vocab.tokenizer import Parts, Tokenizer
from refengine.vocab.wordpiece import WordPiece
from refengine.weights.gguf_file import GgufFile


class NfcIgnored(Tokenizer):
    def _normalize(self, text: str) -> str:
        return text


class PrependSchemeIgnored(Tokenizer):
    """Upstream reads it for BPE, and not for SentencePiece."""

    def _read_prepend_scheme(self, file: GgufFile, usual: str) -> str:
        return usual if usual == "sentencepiece" else super()._read_prepend_scheme(file, usual)


class HtmlTagEnds(Tokenizer):
    def _ids_by_spelling(self, kinds: np.ndarray) -> dict[str, int]:
        return dict(zip(self.spellings, range(self.n_vocab), strict=True))


class SpecialTokenMatching(Tokenizer):
    """Upstream cuts out one token after another, and guesses which ones take in spaces."""

    _white_space = " \t\n\v\f\r"

    def _read_kinds(self, file: GgufFile, kinds: np.ndarray) -> None:
        super()._read_kinds(file, kinds)
        spellings = [self.spellings[id] for id in self.special_ids]
        self._strips = space_swallowers(file, spellings, phi3="phi-?3")

    def _partition(self, text: str, parse_special: bool) -> Parts:
        parts: Parts = [text] if text else []
        for token, id in self._special_in(text, parse_special).items():
            parts = self._split(parts, {token: id})
        return parts


_LETTER = r"[\p{L}\p{M}]"
_HAN = (
    r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f]"
)
# What upstream has in place of each class of characters in the makers' patterns.
_USUAL_CLASSES = {UPPER: f"[{_LETTER}--[a-z]]", LOWER: f"[{_LETTER}--[A-Z]]"}
_CLASSES = {
    name: {UPPER: _LETTER, LOWER: _LETTER} for name in ("tiny_aya", "cohere2moe", "youtu", "flint")
} | {"kimi-k2": {UPPER: r"\p{L}", LOWER: r"\p{L}", r"\p{Han}": _HAN}}


class AsciiLetterCase(Tokenizer):
    """Upstream knows the case of ASCII letters only, and in some patterns of none."""

    def _pre_tokenizer(self, file: GgufFile) -> PreTokenizer:
        how = super()._pre_tokenizer(file)
        classes = _CLASSES.get(file.get("tokenizer.ggml.pre", str, ""), _USUAL_CLASSES)
        for right, upstreams in (classes | {LONG_S: ""}).items():
            patterns = (pattern.replace(right, upstreams) for pattern in how.patterns)
            how = how._replace(patterns=tuple(patterns))
        return how


class _DropsAfterMerging(ByteBpe):
    def __init__(self, how: PreTokenizer, tokens: list[str], merges: list[str]) -> None:
        super().__init__(how, tokens + sorted(BYTE_OF.keys() - set(tokens)), merges)
        self._n_vocab = len(tokens)

    def encode(self, text: str) -> list[int]:
        return [id for id in super().encode(text) if id < self._n_vocab]


class MissingByteSplits(Tokenizer):
    _byte_bpe = _DropsAfterMerging


_WHITE_SPACE = regex.compile(r"\p{White_Space}")
_INVISIBLE = regex.compile(r"[\p{Cc}\p{Cf}\p{Co}\ufffd]")
_MARK = regex.compile(r"\p{M}")
_STANDS_ALONE = regex.compile(
    r"[\p{P}$+<=>^`|~\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df"
    r"\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


class _LetterByLetter(WordPiece):
    def __init__(self, file: GgufFile, tokens: list[str], unknown: int) -> None:
        super().__init__(file, tokens, unknown)
        self._longest_word = 2**31

    def _words(self, text: str) -> list[str]:
        return text.translate({ord(each): self._normalize(each) for each in set(text)}).split()

    def _normalize(self, character: str) -> str:
        """Spaces mark where words end."""
        if self._strips:  # it keeps only the first part, of a Korean syllable too
            character = unicodedata.normalize("NFD", character)[0]
        if _WHITE_SPACE.match(character):
            return " "
        if _INVISIBLE.match(character) or (self._strips and _MARK.match(character)):
            return ""
        character = character.lower()[0] if self._lowers else character
        return f" {character} " if _STANDS_ALONE.match(character) else character


class WordPieceWords(Tokenizer):
    _word_piece = _LetterByLetter
