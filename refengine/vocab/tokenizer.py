"""The tokenizer's face, and its special tokens."""

import operator
import re
from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from refengine.errors import InvalidArgument, ModelError
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hub import Source, find_gguf

from .byte_bpe import ByteBpe
from .sentencepiece import Gemma4, SentencePiece


class _Kind(IntEnum):
    """`tokenizer.ggml.token_type`"""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_MODELS: dict[str, type[ByteBpe | SentencePiece]] = {
    "gpt2": ByteBpe,
    "llama": SentencePiece,
    "gemma4": Gemma4,
}

# Chat models end a turn with one of these, whichever token the file calls EOS. They count as
# control tokens whatever type the file gives them.
_ENDINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "[EOT]", "[EOS]"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
}
_ASCII_SPACES = " \t\n\v\f\r"


class Tokenizer:
    """Get one from `model.tokenizer`, or from `Tokenizer.load`, which needs no weights."""

    def __init__(self, file: GgufFile) -> None:
        with file.blamed():
            model = file.get("tokenizer.ggml.model", str, "no_vocab")
            if model in ("no_vocab", "none"):
                raise ModelError("the file has no vocabulary, so it takes token ids and not text")
            if model not in _MODELS:
                known = ", ".join(_MODELS)
                raise ModelError(f"the tokenizer {model!r} is not implemented (these are: {known})")
            self._tokens: list[str] = file.get("tokenizer.ggml.tokens", list)
            self.n_vocab: int = len(self._tokens)
            all_normal = np.full(self.n_vocab, _Kind.NORMAL)
            kinds = file.get("tokenizer.ggml.token_type", np.ndarray, all_normal).copy()
            if len(kinds) != self.n_vocab:
                raise ModelError(f"{self.n_vocab} tokens have {len(kinds)} token types")
            self._words = words = _MODELS[model](file, self._tokens)

            self.bos: int | None = self._named(file, "bos")
            self.eos: int | None = self._named(file, "eos")
            self._adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, words.adds_bos)
            self._adds_bos |= model == "gemma4"
            self._adds_eos = file.get("tokenizer.ggml.add_eos_token", bool, False)
            self._adds_space = words.adds_space and file.get(
                "tokenizer.ggml.add_space_prefix", bool, True
            )
            named = {self.eos, self._named(file, "eot"), self._named(file, "eom")}
            is_phi3 = re.search("phi-?3", file.get("general.name", str, "").lower())

        endings = {token: id for id, token in enumerate(self._tokens) if token in _ENDINGS}
        if "<|tool_response>" in endings and "</s>" in endings:  # to Gemma 4 it is an HTML tag
            kinds[endings.pop("</s>")] = _Kind.NORMAL
        kinds[list(endings.values())] = _Kind.CONTROL
        self._kinds = kinds.tolist()
        self.end_of_generation: frozenset[int] = frozenset(
            id for id in (*named, *endings.values()) if id is not None
        )

        special = np.isin(kinds, (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED))
        ids = [id for id in np.flatnonzero(special).tolist() if self._tokens[id]]
        self._special = sorted(ids, key=lambda id: -len(self._tokens[id].encode()))
        # Phi-3 was trained with most of its special tokens swallowing the spaces after them.
        spared = "<unk>", "<s>", "<|endoftext|>"
        self._swallowing = {id for id in ids if is_phi3 and self._tokens[id] not in spared}

    @classmethod
    def load(cls, path: Source) -> "Tokenizer":
        return cls(GgufFile(find_gguf(path)))

    def encode(self, text: str, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """add_special: begin with BOS and end with EOS, if this model was trained that way.

        parse_special: read text that spells a control token, such as <|im_end|>, as that token.
        """
        ids = self._opening() if add_special else []
        ids += self._encode(text, parse_special)
        if add_special and self._adds_eos and self.eos is not None:
            ids.append(self.eos)
        return ids

    def piece(self, token: int, special: bool = False) -> bytes:
        """One token's bytes, which may be part of a character. `special` shows control tokens."""
        if not 0 <= operator.index(token) < self.n_vocab:
            raise InvalidArgument(f"token id {token} is out of range: there are {self.n_vocab}")
        kind, text = self._kinds[token], self._tokens[token]
        if kind == _Kind.NORMAL:
            return self._words.spell(text)
        if kind == _Kind.BYTE and (byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(byte[1])
        if kind == _Kind.UNUSED or (self._is_control(token) and not special):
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
        """after: the token before this text, if any. mark: what `_disarm` put in."""
        if not isinstance(text, str):
            raise InvalidArgument(f"only a str can be tokenized, not {type(text).__name__}")
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise InvalidArgument(f"the text is not valid Unicode at character {surrogate.start()}")
        ids: list[int] = []
        starts_afresh = after is None or self._kinds[after] not in (_Kind.NORMAL, _Kind.BYTE)
        for part in self._partition(text, parse_special):
            if isinstance(part, int):
                ids.append(part)
            else:
                space = " " * (self._adds_space and (starts_afresh or bool(ids)))
                ids += self._words.encode(space + (part.replace(mark, "") if mark else part))
        return ids

    def _disarm(self, text: str, mark: str) -> str:
        """Put a mark inside each spelling of a control token, so that it is read as text."""
        for id in filter(self._is_control, self._special):
            token = self._tokens[id]
            for _ in range(2):  # spellings may overlap
                text = text.replace(token, token[0] + mark + token[1:])
        return text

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
        first, *others = part.split(self._tokens[id])
        parts: list[str | int] = [first]
        for text in others:
            parts += id, text.lstrip(_ASCII_SPACES) if id in self._swallowing else text
        return [each for each in parts if each != ""]

    def _is_control(self, token: int) -> bool:
        return self._kinds[token] in (_Kind.CONTROL, _Kind.UNKNOWN)

    def _named(self, file: GgufFile, role: str) -> int | None:
        id = file.get(f"tokenizer.ggml.{role}_token_id", int, self._words.usual_ids.get(role, -1))
        return id if 0 <= id < self.n_vocab else None
