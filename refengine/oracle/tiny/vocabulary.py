"""A vocabulary of any small size, for loaders that refuse a file without one.

It is byte-level BPE, as in Llama 3 and Qwen. Most tiny models have too few tokens for all 256
bytes, so the bytes of plain English come first. Stored scenarios hold the hash of these keys, so
they never change.
"""

from typing import Any

from gguf import TokenType

from refengine.errors import ModelError
from refengine.vocab.byte_bpe import BYTE_OF

_FIRST = "abcdefghijklmnopqrstuvwxyzĠĊ.,"  # Ġ is a space, and Ċ a newline
_MERGES = (
    *("Ġ t", "h e", "Ġt he", "Ġ a", "i n", "e r", "o n", "r e"),
    *("a t", "e n", "Ġ s", "Ġ w", "Ġ o", "i s", "o r", "in g"),
)
_SPECIAL = "<|begin_of_text|>", "<|end_of_text|>"

SMALLEST = len(_FIRST) + 1 + len(_SPECIAL)  # loaders want at least one merge
LARGEST = 2**18


def vocabulary_keys(n_vocab: int) -> dict[str, Any]:
    if not SMALLEST <= n_vocab <= LARGEST:
        raise ModelError(f"a tiny vocabulary has {SMALLEST} to {LARGEST} tokens, not {n_vocab}")
    n_plain = n_vocab - len(_SPECIAL)
    merged = [merge.replace(" ", "") for merge in _MERGES]
    normal = list(dict.fromkeys([*_FIRST, *merged, *BYTE_OF]))[:n_plain]
    special = [*(f"<|reserved_{i}|>" for i in range(n_plain - len(normal))), *_SPECIAL]
    types = [TokenType.NORMAL] * len(normal) + [TokenType.CONTROL] * len(special)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": normal + special,
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": list(_MERGES[: n_plain - len(_FIRST)]),
        "tokenizer.ggml.bos_token_id": n_vocab - 2,
        "tokenizer.ggml.eos_token_id": n_vocab - 1,
        "tokenizer.ggml.padding_token_id": n_vocab - 1,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_eos_token": False,
    }
