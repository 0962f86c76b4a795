"""The tokenizer's face, and its special tokens."""

import operator
import re
from collections.abc import Iterable

import numpy as np
import regex

from refengine.errors import InvalidArgument, ModelError
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hub import Source, find_gguf

from .byte_bpe import ByteBpe
from .pre_tokenizers import PRE_TOKENIZERS, SPACE, PreTokenizer, lower_case, pre_tokenizer_of
from .sentencepiece import CharacterBpe, SentencePiece
from .special import Kind, endings_and_kinds, space_swallowers
from .wordpiece import WordPiece

# Each `tokenizer.ggml.model`, with the ids that upstream assumes in a file that names none.
_USUAL_IDS: dict[str, dict[str, int]] = {
    "gpt2": {"bos": 11, "eos": 11},
    "whitespace": {"bos": 11, "eos": 11},
    "llama": {"bos": 1, "eos": 2},
    "gemma4": {},
    "bert": {"bos": 101, "unknown": 100, "seperator": 102},  # upstream's spelling
}
_WITHOUT_USUAL_BOS = "chatglm-bpe", "glm4", "glm5", "inkling2"
_ASCII_SPACES = " \t\n\v\f\r"


class Tokenizer:
    """Get one from `model.tokenizer`, or from `Tokenizer.load`, which needs no weights."""

    def __init__(self, file: GgufFile) -> None:
        with file.blamed():
            model = file.get("tokenizer.ggml.model", str, "no_vocab")
            if model in ("no_vocab", "none"):
                raise ModelError("the file has no vocabulary, so it takes token ids and not text")
            if model not in _USUAL_IDS:
                known = ", ".join(_USUAL_IDS)
                raise ModelError(f"the tokenizer {model!r} is not implemented (these are: {known})")
            self._tokens: list[str] = file.get("tokenizer.ggml.tokens", list)
            self.n_vocab: int = len(self._tokens)
            usual_ids = _USUAL_IDS[model]
            if file.get("tokenizer.ggml.pre", str, "") in _WITHOUT_USUAL_BOS:
                usual_ids = usual_ids | {"bos": -1}

            def named(role: str) -> int | None:
                id = file.get(f"tokenizer.ggml.{role}_token_id", int, -1)
                candidates = id, usual_ids.get(role, -1)
                return next((each for each in candidates if 0 <= each < self.n_vocab), None)

            self.bos: int | None = named("bos")
            self.eos: int | None = named("eos")
            how = self._read_words(file, model, named("unknown"))
            self._adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, how.adds_bos)
            self._adds_bos |= how.forces_bos
            self._read_endings(file, model, named("seperator"))

            ids = dict(zip(self._tokens, range(self.n_vocab), strict=True))
            endings, changed_kinds = endings_and_kinds(ids, named, how.endings)
            self.end_of_generation: frozenset[int] = endings
            self._read_kinds(file, changed_kinds)
            listed = file.get("tokenizer.ggml.suppress_tokens", np.ndarray, np.zeros(0, int))
            self.suppressed: frozenset[int] = frozenset(  # never to be sampled
                int(id) for id in listed if 0 <= id < self.n_vocab
            )
            listed = file.get("refengine.end_of_generation", np.ndarray, np.zeros(0, int))
            self.end_of_generation |= {int(id) for id in listed if 0 <= id < self.n_vocab}

    def _read_endings(self, file: GgufFile, model: str, sep: int | None) -> None:
        """The tokens that follow a text, and those between the two texts of a pair."""
        adds_eos = file.get("tokenizer.ggml.add_eos_token", bool, False)
        adds_sep = file.get("tokenizer.ggml.add_sep_token", bool, False)
        if model == "bert":  # [CLS] text [SEP], whatever the file says
            if self.bos is None or sep is None:
                raise ModelError("a WordPiece vocabulary must name its tokens [CLS] and [SEP]")
            self._closing, self._between = [sep], [sep]
        else:
            self._closing = [self.eos] if adds_eos and self.eos is not None else []
            self._between = self._closing + ([sep] if adds_sep and sep is not None else [])

    def _read_words(self, file: GgufFile, model: str, unknown: int | None) -> PreTokenizer:
        """Set up the encoding of the text between special tokens."""
        self._words: SentencePiece | ByteBpe | CharacterBpe | WordPiece
        self._adds_space = self._drops_spaces = self._lowers = False
        self._opens_with_space: tuple[str, ...] = ()  # if not empty: what counts as one already
        if model == "llama":
            scores = file.get("tokenizer.ggml.scores", np.ndarray, np.zeros(self.n_vocab))
            self._words = SentencePiece(self._tokens, scores)
            self._adds_space = file.get("tokenizer.ggml.add_space_prefix", bool, True)
            return PreTokenizer((), adds_bos=True)
        if model == "bert":
            if unknown is None:
                raise ModelError("a WordPiece vocabulary must name its token [UNK]")
            self._words, self._adds_space = WordPiece(file, self._tokens, unknown), True
            return PreTokenizer((), forces_bos=True)

        how = PRE_TOKENIZERS[model] if model == "gemma4" else pre_tokenizer_of(file)
        if how is PRE_TOKENIZERS["kimi-k2"]:  # some of its files list no merges
            merges = file.get("tokenizer.ggml.merges", list, [])
        else:
            merges = file.get("tokenizer.ggml.merges", list)
        if how.byte_level:
            self._words = ByteBpe(how, self._tokens, merges)
        else:
            self._words = CharacterBpe(how, self._tokens, merges, unknown)
        if model == "whitespace":
            usually = how is not PRE_TOKENIZERS["whitespace"]
            self._lowers = file.get("tokenizer.ggml.normalizer.lowercase", bool, usually)
            self._drops_spaces = True
        scheme = file.get("tokenizer.ggml.metaspace.prepend_scheme", str, "never")
        if scheme == "first":
            self._opens_with_space = (SPACE, " ") if how.escapes_spaces else (SPACE,)
        elif scheme != "never":
            raise ModelError(f"the metaspace prepend_scheme {scheme!r} is not implemented for BPE")
        return how

    def _read_kinds(self, file: GgufFile, changed: dict[int, Kind]) -> None:
        all_normal = np.full(self.n_vocab, Kind.NORMAL)
        kinds = file.get("tokenizer.ggml.token_type", np.ndarray, all_normal).copy()
        if len(kinds) != self.n_vocab:
            raise ModelError(f"{self.n_vocab} tokens have {len(kinds)} token types")
        kinds[list(changed)] = list(changed.values())
        self._kinds = kinds.tolist()
        special = np.isin(kinds, (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED))
        ids = [id for id in np.flatnonzero(special).tolist() if self._tokens[id]]
        self._special = sorted(ids, key=lambda id: -len(self._tokens[id].encode()))
        spellings = [self._tokens[id] for id in ids]
        self._strips_before, self._strips_after = space_swallowers(file, spellings)

    @classmethod
    def load(cls, path: Source) -> "Tokenizer":
        return cls(GgufFile(find_gguf(path)))

    def encode(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """add_special: begin with BOS and end with EOS, if this model was trained that way.

        parse_special: read text that spells a control token, such as <|im_end|>, as that token.
        """
        ids = self._encode(text, parse_special)
        return self._opening() + ids + self._closing if add_special else ids

    def frame(self) -> tuple[list[int], list[int], list[int]]:
        """The special tokens before a text, between the two texts of a pair, and at the end."""
        return self._opening(), list(self._between), list(self._closing)

    def piece(self, token: int, special: bool = False) -> bytes:
        """One token's bytes, which may be part of a character. `special` shows control tokens."""
        if not 0 <= operator.index(token) < self.n_vocab:
            raise InvalidArgument(f"token id {token} is out of range: there are {self.n_vocab}")
        kind, text = self._kinds[token], self._tokens[token]
        if kind == Kind.NORMAL:
            return self._words.spell(text)
        if kind == Kind.BYTE and (byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(byte[1])
        if kind == Kind.UNUSED or (self._is_control(token) and not special):
            return b""
        return text.encode()

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        """The inverse of `encode`, so without the space that SentencePiece puts in front."""
        text = b"".join(self.piece(token, special) for token in tokens).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    # --- For chat, which encodes a conversation a turn at a time

    def _opening(self) -> list[int]:
        return [self.bos] if self._adds_bos and self.bos is not None else []

    def _encode(
        self, text: str, parse_special: bool, after: int | None = None, mark: str = ""
    ) -> list[int]:
        """after: the token before this text, if any. mark: text to take out, once the
        special tokens have been found.
        """
        if not isinstance(text, str):
            raise InvalidArgument(f"only a str can be tokenized, not {type(text).__name__}")
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise InvalidArgument(f"the text is not valid Unicode at character {surrogate.start()}")
        ids: list[int] = []
        starts_afresh = after is None or self._kinds[after] not in (Kind.NORMAL, Kind.BYTE)
        for i, part in enumerate(self._partition(text, parse_special)):
            if isinstance(part, int):
                ids.append(part)
                continue
            part = part.replace(mark, "") if mark else part
            if self._adds_space and (starts_afresh or ids):
                part = " " + part
            if self._opens_with_space and i == 0 and after is None:
                part = part if part.startswith(self._opens_with_space) else SPACE + part
            part = lower_case(part) if self._lowers else part
            for run in regex.findall(r"\S+", part) if self._drops_spaces else [part]:
                ids += self._words.encode(run)
        return ids

    def _partition(self, text: str, parse_special: bool) -> list[str | int]:
        """Cut out the special tokens, the longest first."""
        parts: list[str | int] = [text] if text else []
        characters = set(text)
        for id in self._special:
            token = self._tokens[id]
            is_wanted = parse_special or not self._is_control(id)
            if is_wanted and characters.issuperset(token) and token in text:
                parts = [each for part in parts for each in self._split(part, id)]
        return parts

    def _split(self, part: str | int, id: int) -> list[str | int]:
        if isinstance(part, int):
            return [part]
        token = self._tokens[id]
        texts = part.split(token)
        if token in self._strips_before:
            texts[:-1] = [text.rstrip(_ASCII_SPACES) for text in texts[:-1]]
        if token in self._strips_after:
            texts[1:] = [text.lstrip(_ASCII_SPACES) for text in texts[1:]]
        parts: list[str | int] = [texts[0]]
        for text in texts[1:]:
            parts += id, text
        return [each for each in parts if each != ""]

    def _is_control(self, token: int) -> bool:
        return self._kinds[token] in (Kind.CONTROL, Kind.UNKNOWN)
