"""A regular expression, as one of llguidance's grammars.

Users write expressions as Python and JavaScript read them, and llguidance reads them as Rust does.
Where those differ, the expression is spelt anew or refused.
"""

import re
from collections.abc import Iterator

from refengine.system.cancellation import check_cancelled

from .part import Part, blaming, checked_text, only_part

MAX_DEPTH = 64  # of groups in one another
MAX_OPERATORS = 2000  # groups and repetitions. In a run such as a?a?a?, work grows as their square.

_PIECE = re.compile(
    r"""
      (?P<set>     \[ \^? \]? (?: \\. | [^]\\] )*+ \]? )
    | (?P<flags>   \( \? [a-zA-Z-]+ \) )
    | (?P<group>   \( (?: \? (?: P?<\w+> | <?[=!] | [a-zA-Z-]* : ) )? )
    | (?P<repeat>  (?: [*+?] | \{ [0-9,\s]++ \} ) \?? )
    | \\[pPxuU] \{ [\w =]*+ \} | \\ (?: [pP] \w | x \w{2} | u \w{4} | U \w{8} | . ) | .
    """,
    re.VERBOSE | re.DOTALL,
)
LOOKAHEADS = "(?=", "(?!"
# These must be Rust's sets, which can stand inside another set.
AS_IN_PYTHON = {r"\s": r"[\s\x1c-\x1f]", r"\S": r"[^\s\x1c-\x1f]", r"\Z": r"\z"}
AS_IN_PYTHON |= {r"\w": r"[\pL\pN_]", r"\W": r"[^\pL\pN_]"}


def regex_part(source: str) -> Part:
    import llguidance

    with blaming("regex"):
        pieces = [respelt(piece, AS_IN_PYTHON) for _, piece in pieces_of(checked_text(source))]
        return only_part(llguidance.grammar_from("regex", "".join(pieces)))


def pieces_of(source: str, may_look_ahead: bool = False) -> Iterator[tuple[str | None, str]]:
    """Each with its kind: "set", "flags", "group", "repeat", or None for any other."""
    depth, n_operators, previous, repetition = 0, 0, None, ""
    for found in _PIECE.finditer(source):
        check_cancelled()
        piece, kind = found[0], found.lastgroup
        if piece in ("(?<=", "(?<!") or (piece in LOOKAHEADS and not may_look_ahead):
            raise ValueError(f"lookaround, as in {piece}, is not supported")
        if kind in ("flags", "group") and re.fullmatch(r"\(\?.*[xUR].*[:)]", piece):
            raise ValueError(f"of the flags in {piece}, only i and s are supported")
        if kind == "repeat":
            if previous == "repeat":  # Python reads a*+ as possessive, and Rust as (a*)+
                raise ValueError(f"{repetition}{piece} is possessive, or repeats a repetition")
            if re.search(r"\s", piece):  # Python reads it as text, and Rust as a count
                raise ValueError(f"{piece} has a space in it: take that out, or escape the brace")
            repetition = piece = piece.replace("{,", "{0,")
        if piece == "\\":
            raise ValueError("it ends in a backslash that escapes nothing")
        depth += (kind == "group") - (piece == ")")
        n_operators += kind in ("flags", "group", "repeat")
        if depth > MAX_DEPTH:
            raise ValueError(f"its groups are nested more than {MAX_DEPTH} deep")
        if n_operators > MAX_OPERATORS:
            raise ValueError(f"it is over the limit of {MAX_OPERATORS} groups and repetitions")
        yield kind, piece
        previous = kind


def respelt(piece: str, spellings: dict[str, str]) -> str:
    """In Rust, a set may hold other sets, and operators on them. Elsewhere those are characters."""

    def spelling(found: re.Match[str]) -> str:
        if found["operator"]:
            raise ValueError(f"{found[0]} in a set is not supported; escape it, if it is text")
        return "\\" + found[0] if found["bracket"] else spellings.get(found[0], found[0])

    if not piece.startswith("["):
        return spellings.get(piece, piece)
    start = 2 if piece.startswith("[^") else 1
    inner = r"(?s)\\.|(?P<operator>&&|--|~~|\[:\^?[a-z]+:\])|(?P<bracket>\[|^\])"
    return piece[:start] + re.sub(inner, spelling, piece[start:])
