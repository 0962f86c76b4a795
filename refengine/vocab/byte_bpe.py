"""Byte-level BPE, the tokenizer of GPT-2, SmolLM and Llama 3.

Text is cut into words by patterns, each word's bytes become symbols, and neighbouring symbols
are merged in the order the vocabulary lists. The `tokenizers` library does the merging.
"""

import warnings
from typing import Any

from refengine.errors import ModelError
from refengine.weights.gguf_file import GgufFile

from .pre_tokenizers import PRE_TOKENIZERS, PreTokenizer


def _byte_symbols() -> dict[str, int]:
    """Vocabularies spell each byte as a visible character: itself, or else the next from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


BYTE_OF = _byte_symbols()


class ByteBpe:
    adds_space = False
    usual_ids: dict[str, int] = {}

    def __init__(self, file: GgufFile, tokens: list[str]) -> None:
        name = file.get("tokenizer.ggml.pre", str, "")
        if not name:
            warnings.warn(
                f"{file.path} names no pre-tokenizer, so its text may not be cut as in training",
                stacklevel=2,
            )
        elif name not in PRE_TOKENIZERS:
            known = ", ".join(PRE_TOKENIZERS)
            raise ModelError(f"the pre-tokenizer {name!r} is not implemented (these are: {known})")
        how = PRE_TOKENIZERS[name or "default"]
        self.adds_bos = how.adds_bos
        # A vocabulary may lack some bytes. Those are dropped, but only after they have kept their
        # neighbours from merging, so the engine is given ids for them.
        self._n_vocab, spare = len(tokens), sorted(BYTE_OF.keys() - set(tokens))
        merges = file.get("tokenizer.ggml.merges", list)
        self._engine = _build(tokens + spare, merges, how)

    def encode(self, text: str) -> list[int]:
        ids = self._engine.encode(text, add_special_tokens=False).ids
        return [id for id in ids if id < self._n_vocab]

    def spell(self, token: str) -> bytes:
        return b"".join(bytes([BYTE_OF[c]]) if c in BYTE_OF else c.encode() for c in token)


def _build(tokens: list[str], merges: list[str], how: PreTokenizer) -> Any:
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    vocab = {token: id for id, token in enumerate(tokens)}
    pairs = [merge.partition(" ")[::2] for merge in merges]
    try:
        engine = Tokenizer(models.BPE(vocab, pairs, ignore_merges=how.whole_words))
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in how.patterns]
        as_symbols = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        engine.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_symbols])
        return engine
    except Exception as error:  # the library raises no narrower class
        raise ModelError(f"the vocabulary and its merges disagree: {error}") from None
