"""Tokens and other text, as a reader can make them out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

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


def token_names(cells: Iterable[Cell], piece: Piece) -> dict[int, str]:
    """The name of each cell's token, by the cell's index."""
    texts = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.pos):
        texts[cell.seqs[0]].append(cell)
    names: dict[int, str] = {}
    for text in texts.values():
        pieces = [b"?" if cell.token is None else piece(cell.token) for cell in text]
        names.update(zip((cell.index for cell in text), readable(pieces), strict=True))
    return names
