"""A vocabulary as a trie of characters, so that a grammar reads a shared beginning only once."""

import codecs
from weakref import WeakKeyDictionary

import numpy as np

from refengine.system.cancellation import check_cancelled
from refengine.vocab.tokenizer import Tokenizer

_tries: WeakKeyDictionary[Tokenizer, dict[frozenset[int], "TokenTrie"]] = WeakKeyDictionary()


def trie_of(tokenizer: Tokenizer, spelt: frozenset[int]) -> "TokenTrie":
    """spelt: control tokens that count as their spelling. The others have no text."""
    tries = _tries.setdefault(tokenizer, {})
    if spelt not in tries:
        tries[spelt] = TokenTrie(tokenizer, spelt)
    return tries[spelt]


def decoded(data: bytes) -> tuple[str, bytes] | None:
    """The whole characters, and the start of one more. None if it is not UTF-8, or has U+0000."""
    try:
        text, n_bytes = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else (text, data[n_bytes:])


def completions(start: bytes) -> range:
    """The code points whose UTF-8 begins with these bytes."""
    length = 2 if start[0] < 0xE0 else 3 if start[0] < 0xF0 else 4
    code = start[0] & 0x7F >> length
    for byte in start[1:]:
        code = code << 6 | byte & 0x3F
    n_bits = 6 * (length - len(start))
    return range(max(code << n_bits, {2: 0x80, 3: 0x800, 4: 0x10000}[length]), code + 1 << n_bits)


class TokenTrie:
    """Its nodes are numbered level by level. Node 0 is the root."""

    def __init__(self, tokenizer: Tokenizer, spelt: frozenset[int]) -> None:
        n_vocab = tokenizer.n_vocab
        self.pieces = [tokenizer.piece(id, id in spelt) for id in range(n_vocab)]
        self.has_text = np.zeros(n_vocab, bool)  # and begins where a character does
        self.is_control = np.zeros(n_vocab, bool)
        self.unfinished: dict[int, range] = {}  # what the character that a token ends in may be
        self.continuing: list[int] = []  # the tokens that begin within a character
        texts = [""] * n_vocab
        for id, piece in enumerate(self.pieces):
            check_cancelled()
            if id in tokenizer.end_of_generation:
                continue
            if not piece:
                self.is_control[id] = bool(tokenizer.piece(id, special=True))
            elif parts := decoded(piece):
                self.has_text[id], texts[id] = True, parts[0]
                if parts[1]:
                    self.unfinished[id] = completions(parts[1])
            elif 0x80 <= piece[0] < 0xC0:
                self.continuing.append(id)

        codes = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
        self.alphabet = np.unique(codes)
        letters = np.searchsorted(self.alphabet, codes)
        lengths = np.array([len(text) for text in texts])
        starts = np.cumsum(lengths) - lengths

        # For the nodes of each level: their parents, and their letters as places in the alphabet.
        self.levels: list[tuple[np.ndarray, np.ndarray]] = []
        self.node_of = np.zeros(n_vocab, np.intp)  # where each token's whole characters lead
        self.n_nodes, ids = 1, np.arange(n_vocab)
        for depth in range(lengths.max()):
            check_cancelled()
            ids = ids[lengths[ids] > depth]
            edges = self.node_of[ids] * len(self.alphabet) + letters[starts[ids] + depth]
            edges, places = np.unique(edges, return_inverse=True)
            self.levels.append(np.divmod(edges, len(self.alphabet)))
            self.node_of[ids] = self.n_nodes + places
            self.n_nodes += len(edges)
