"""Keeping a list from having an item twice, and an object from having a key twice.

No grammar can do that, so the grammar only marks such a list, and its text is followed here. It is
not enough to bar the token that would end a repeat: after `[true, false` the comma must be barred.
So a token is allowed only if some way leads on from it. For most tokens that is plain at once,
since they make a word, which is a string or a number, that the list has not had.
"""

import json
import re
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from .lark import NO_REPEATS, trie_of_bytes

MAX_STEPS = 20_000  # of the search for one token. Past them, a way is taken to lead on.


class Pieces:
    """The bytes of each token, and which tokens need a look."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.of = pieces
        self.may_end_string = np.array([b'"' in each for each in pieces])
        self.may_end_first_item = np.array([bool(re.search(rb"[\[{].*,", each)) for each in pieces])


class _Open(NamedTuple):
    """A list or an object that has not ended."""

    ends: bytes  # what can follow the things that must differ. Empty if nothing must.
    start: int  # of its last item, in the text
    had: frozenset[str] = frozenset()


class _Place(NamedTuple):
    text: bytes = b""  # from the outermost marked bracket on
    opens: tuple[_Open, ...] = ()
    word: int = 0  # where the last word starts
    quoting: bytes = b""  # within a string a quote, or a backslash if one came last

    def stem(self) -> bytes:
        """The last word. Of a number, what all of its plain spellings share."""
        if (word := self.text[self.word :]).startswith(b'"'):
            return word
        digits = word.lstrip(b"-").lower().partition(b"e")[0]
        return digits.rstrip(b"0").rstrip(b".") if b"." in digits else digits

    def is_new(self) -> bool:
        return not self.opens or self.text.find(self.stem(), 0, self.word) < 0

    def key(self) -> tuple[Any, ...]:
        """The same for places from which the same ways lead on, or nearly.

        Otherwise a search would try every exponent of a number, and zeros for ever.
        """
        _, start, had = self.opens[0]
        length = min(len(self.text) - self.word, 24)
        return had, self.text[start : self.word], self.stem(), self.text[-1], length


class Repeats:
    """matcher: for the same grammar, over llguidance's vocabulary of bytes."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._place = matcher, _Place()
        (self._mark,) = trie_of_bytes().tokenize_bytes(b"\xff" + NO_REPEATS.encode())
        self._begin_token()

    def _begin_token(self) -> None:
        self._verdicts: dict[Any, bool] = {}  # whether a way leads on, by the place's key
        self._steps_left = MAX_STEPS

    def bar(self, allowed: np.ndarray, pieces: Pieces) -> None:
        place = self._place
        if not place.opens:
            doubtful = pieces.may_end_first_item
        elif not place.quoting:
            doubtful = allowed
        elif place.is_new():
            doubtful = pieces.may_end_string
        else:
            found = re.finditer(re.escape(place.stem()), place.text[: place.word])
            starts = {place.text[each.end() : each.end() + n] for each in found for n in range(17)}
            doubtful = pieces.may_end_string | np.array([each[:16] in starts for each in pieces.of])
        for id in np.flatnonzero(allowed & doubtful).tolist():
            allowed[id] = self.takes(pieces.of[id])

    def takes(self, piece: bytes) -> bool:
        """For a piece that the grammar allows."""
        place = self._through(piece)
        if place is None or place.is_new():
            return place is not None
        if place.key() not in self._verdicts:
            self._verdicts[place.key()] = self._leads_on(place, piece)
        return self._verdicts[place.key()]

    def accept(self, piece: bytes) -> None:
        if (place := self._through(piece)) is None:
            raise ValueError(f"{piece!r} ends an item that has come before")
        self._matcher.consume_tokens(list(piece))
        self._next_bytes(b"")  # only a mask renews the lexer's fuel, or reports that it ran out
        self._place = place
        self._begin_token()

    def fork(self) -> "Repeats":
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        other._begin_token()
        return other

    def _through(self, piece: bytes) -> _Place | None:
        place: _Place | None = self._place
        for length in range(1, len(piece) + 1):
            place = place and self._after(place, piece[:length])
        return place

    def _after(self, place: _Place, path: bytes) -> _Place | None:
        """None for a repeat. path: what follows the accepted text. Its last byte is read here."""
        (text, opens, word, quoting), byte = place, path[-1:]
        if not opens and byte not in b"[{":
            return place
        text += byte
        if quoting:
            quoting = b'"' if quoting == b"\\" else {b'"': b"", b"\\": byte}.get(byte, quoting)
            return _Place(text, opens, word, quoting)
        if byte not in b"[]{},: ":
            return _Place(text, opens, word, byte if byte == b'"' else b"")
        if byte in b"[{":
            is_marked = self._matcher.validate_tokens([*path, self._mark]) > len(path)
            if is_marked or opens:
                opens += (_Open((b",]" if byte == b"[" else b":") * is_marked, len(text)),)
        else:
            ends, start, had = opens[-1]
            if byte in ends and (item := text[start:-1]):
                if (value := _value_of(item)) in had:
                    return None
                had |= {value}
            last = _Open(ends, len(text) if byte == b"," else start, had)
            opens = opens[:-1] if byte in b"]}" else (*opens[:-1], last)
        return _Place(text, opens, len(text)) if opens else _Place()

    def _leads_on(self, start: _Place, piece: bytes) -> bool:
        """Whether a new word can follow, or the end of an item of the outermost list."""
        todo, seen = [(start, piece)], set()
        while todo and self._steps_left:
            place, path = todo.pop()
            if (key := place.key()) in seen or self._verdicts.get(key) is False:
                continue
            seen.add(key)
            self._steps_left -= 1
            for byte in self._next_bytes(path):
                if after := self._after(place, longer := path + bytes([byte])):
                    if after.is_new() or after.opens[0].start > place.opens[0].start:
                        return True
                    todo.append((after, longer))
        self._verdicts |= dict.fromkeys(() if todo else seen, False)
        return bool(todo)

    def _next_bytes(self, path: bytes) -> list[int]:
        self._matcher.consume_tokens(list(path))
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, count=255)
        if not self._matcher.rollback(len(path)):
            raise ValueError(self._matcher.get_error())
        return list(np.flatnonzero(allowed).tolist())


def _value_of(item: bytes) -> str:
    """The same for items that are equal, such as 1 and 1.0."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    try:
        return json.dumps(json.loads(item, parse_float=number), sort_keys=True)
    except ValueError:  # the same bracket may also open a tool's list in another notation
        return repr(item)
