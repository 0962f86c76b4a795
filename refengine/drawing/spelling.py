"""Tokens and other text, as a reader can make them out."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import regex

from refengine.memory.protocol import Cell

Piece = Callable[[int], bytes]  # a token's bytes

NO_CHARACTER = "\ufffd"
_LONGEST = 24  # characters of a token
# Joiners and tags are parts of emoji and of some scripts' words, and then they do show.
_UNSEEN = regex.compile(
    r"(?!(?<=[^\x00-\x7f])[\u200c\u200d\U000e0020-\U000e007f])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]"
)


def visible(text: str) -> str:
    """Spell out line breaks, escapes and whatever else would act on a terminal or not show."""
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def readable(pieces: Sequence[bytes]) -> list[str]:
    """A name for each of the tokens of a text.

    A token is a run of bytes, and can start or end inside a character. So each token that has a
    part of one is named after the whole: three tokens may be 猫[1/3], 猫[2/3] and 猫[3/3].
    """
    text = b"".join(pieces).decode(errors="surrogateescape")
    owners = [i for i, piece in enumerate(pieces) for _ in piece]  # of each byte
    names, start = [""] * len(pieces), 0
    for character in regex.findall(r"\X", text):  # as a reader counts them: a flag is one
        data = character.encode(errors="surrogateescape")
        sharers = dict.fromkeys(owners[start : start + len(data)])
        shown = data.decode(errors="replace")[:_LONGEST]
        for part, i in enumerate(sharers, 1):
            names[i] += f"{shown}[{part}/{len(sharers)}]" if len(sharers) > 1 else shown
        start += len(data)
    return list(map(_tidy, names))


def _tidy(name: str) -> str:
    name = regex.sub(r"\p{Zs}", "␣", name)
    return name if len(name) <= _LONGEST else f"{name[:_LONGEST]}..."


class TokenNames:
    """The names of the tokens in a stream's cells. A cache is large, and few of them are drawn."""

    def __init__(self, cells: Mapping[int, Cell], piece: Piece) -> None:
        self._cells, self._piece = cells, piece
        self._names: dict[int, str] = {}

    @cached_property
    def _in_order(self) -> list[Cell]:
        return sorted(self._cells.values(), key=_place)

    def of(self, index: int) -> str:
        if index not in self._names:
            first = last = bisect_left(self._in_order, _place(self._cells[index]), key=_place)
            while self._may_join(first - 1):
                first -= 1
            while self._may_join(last):
                last += 1
            cells = self._in_order[first : last + 1]
            names = readable(list(map(self._bytes, cells)))
            self._names.update(zip((cell.index for cell in cells), names, strict=True))
        return self._names[index]

    def _may_join(self, i: int) -> bool:
        """Whether a character may go on from the ith token to the next. ASCII starts a new one."""
        pair = self._in_order[i : i + 2] if i >= 0 else []
        is_one_text = len(pair) == 2 and pair[0].seqs[0] == pair[1].seqs[0]
        return is_one_text and not self._bytes(pair[1])[:1].isascii()

    def _bytes(self, cell: Cell) -> bytes:
        return b"?" if cell.token is None else self._piece(cell.token)


def _place(cell: Cell) -> tuple[int, int, int]:
    return cell.seqs[0], cell.pos, cell.index
