"""A regular expression, as one of llguidance's grammars.

Users write expressions as Python and JavaScript read them, and llguidance reads them as Rust does.
Where those differ, the expression is spelt anew or refused.
"""

import re

from .part import Part, blaming, checked_text, only_part

MAX_DEPTH = 64  # of groups in one another
MAX_OPERATORS = 2000  # groups and repetitions. In a run such as a?a?a?, work grows as their square.

_PIECE = re.compile(
    r"""
      (?P<set>     \[ \^? \]? (?: \\. | [^]\\] )*+ \]? )
    | (?P<group>   \( (?: \? (?: P?<\w+> | <?[=!] | [a-zA-Z-]* ) )? )
    | (?P<repeat>  (?: [*+?] | \{ [0-9,\s]++ \} ) \?? )
    | \\[pPxuU] \{ [\w =]*+ \} | \\. | .
    """,
    re.VERBOSE | re.DOTALL,
)
# These must be Rust's sets, which can stand inside another set.
_SPACE = {r"\s": r"[\s\x1c-\x1f]", r"\S": r"[^\s\x1c-\x1f]"}
_WORD = {r"\w": r"[\pL\pN_]", r"\W": r"[^\pL\pN_]"}


def regex_part(source: str) -> Part:
    import llguidance

    with blaming("regex"):
        return only_part(llguidance.grammar_from("regex", respelt(checked_text(source))))


def respelt(source: str, is_in_schema: bool = False) -> str:
    r"""The same expression in Rust's syntax.

    is_in_schema: JSON Schema defines \w and \d as ASCII, which llguidance sees to.
    """
    spellings = _SPACE | {r"\Z": r"\z"} | ({} if is_in_schema else _WORD)
    pieces: list[str] = []
    depth, n_operators, previous = 0, 0, None
    for found in _PIECE.finditer(source):
        piece, kind = found[0], found.lastgroup
        if kind == "set":
            piece = _set(piece, spellings)
        elif kind == "group" and piece.endswith(("=", "!")):
            raise ValueError(f"lookaround, as in {piece}, is not supported")
        elif kind == "group" and re.fullmatch(r"\(\?.*[xUR][a-zA-Z-]*", piece):
            raise ValueError(f"of the flags in {piece}), only i and s are supported")
        elif kind == "repeat":
            if previous == "repeat":  # Python reads a*+ as possessive, and Rust as (a*)+
                raise ValueError(f"{pieces[-1]}{piece} is possessive, or repeats a repetition")
            if re.search(r"\s", piece):  # Python reads it as text, and Rust as a count
                raise ValueError(f"{piece} has a space in it: take that out, or escape the brace")
            piece = piece.replace("{,", "{0,")
        elif piece == "\\":
            raise ValueError("it ends in a backslash that escapes nothing")
        depth += (kind == "group") - (piece == ")")
        n_operators += kind in ("group", "repeat")
        if depth > MAX_DEPTH:
            raise ValueError(f"its groups are nested more than {MAX_DEPTH} deep")
        if n_operators > MAX_OPERATORS:
            raise ValueError(f"it is over the limit of {MAX_OPERATORS} groups and repetitions")
        pieces.append(spellings.get(piece, piece))
        previous = kind
    return "".join(pieces)


def _set(source: str, spellings: dict[str, str]) -> str:
    """In Rust, a set may hold other sets, and operators on them. Elsewhere those are characters."""

    def spelling(found: re.Match[str]) -> str:
        if found["operator"]:
            raise ValueError(f"{found[0]} in a set is not supported; escape it, if it is text")
        return "\\" + found[0] if found["bracket"] else spellings.get(found[0], found[0])

    start = 2 if source.startswith("[^") else 1
    inner = r"(?s)\\.|(?P<operator>&&|--|~~|\[:\^?[a-z]+:\])|(?P<bracket>\[|^\])"
    return source[:start] + re.sub(inner, spelling, source[start:])
