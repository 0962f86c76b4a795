"""A schema's `pattern`, as a terminal of Lark for the text between a JSON string's quotes.

A pattern speaks of characters, and JSON writes some of those with an escape. Each character gets
one spelling, that of `json.dumps`, so what a terminal leaves out cannot come in another. Lark's
expressions have no anchors or lookaheads, but its `&` and `~` can say what those say of the rest.
"""

import json
import re
from dataclasses import dataclass
from functools import lru_cache

from .expression import AS_IN_PYTHON, LOOKAHEADS, pieces_of, respelt
from .lark import expression, starts
from .part import MAX_CHARACTERS

CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))'
ANY = f"/{CHARACTER}*/"

# Unlike with ANY, llguidance sees at once that nothing is outside this, and needs no long search.
_ANY_BYTES = r"~/[^\s\S]/"
_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_SPACE = r"[\s\ufeff--\x85]"
_AS_IN_JAVASCRIPT = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", r"\s": _SPACE}
_AS_IN_JAVASCRIPT |= {key.upper(): "[^" + value[1:] for key, value in _AS_IN_JAVASCRIPT.items()}
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\Z": "$", r"\z": "$"}


@dataclass
class _Group:
    """One that has an anchor or a lookahead in it. Any other becomes part of an expression."""

    opening: str
    branches: list[list["str | _Group"]]


@lru_cache(maxsize=256)
def texts_with(pattern: str, is_wide: bool) -> str:
    r"""The texts in which the pattern is found.

    Python, JavaScript and Rust, which pydantic uses, differ on `.`, `\d`, `\s` and `\w`.
    is_wide: a character that any of them takes will do. Otherwise all must take it.
    """
    whole = _parsed(pattern, is_wide)
    later = _terminal(whole, rest=ANY, is_at_start=False)
    first = _terminal(whole, rest=ANY, is_at_start=True)
    if later == first:
        return f"({ANY} {first})"
    return f"({first} | /{CHARACTER}+/ {later})" if later else first


def _parsed(pattern: str, is_wide: bool) -> _Group:
    group, flags = _Group("(", [[]]), ""
    around: list[tuple[_Group, str]] = []
    for kind, piece in pieces_of(pattern, may_look_ahead=True):
        items = group.branches[-1]
        if kind == "group":
            around.append((group, flags))
            group = _Group(piece, [[]])
            is_wide ^= piece == "(?!"  # the more it matches, the less the pattern does
            flags += piece[:-1] + ")" if re.fullmatch(r"\(\?.+:", piece) else ""
        elif piece == ")":
            if not around:
                raise ValueError("it has a ) that closes nothing")
            inner, (group, flags) = group, around.pop()
            is_wide ^= inner.opening == "(?!"
            group.branches[-1].append(_as_expression(inner) or inner)
        elif kind == "flags":
            flags += piece
        elif piece == "|":
            group.branches.append([])
        elif piece in _ANCHORS:
            if "m" in flags:
                raise ValueError("of the flags, only i and s are supported")
            items.append(_Group(_ANCHORS[piece], []))
        elif kind != "repeat":
            items.append(_character(piece, flags, is_wide))
        elif not items:
            raise ValueError(f"there is nothing before {piece} to repeat")
        elif isinstance(items[-1], str):
            items[-1] += piece
        elif piece.startswith("?"):
            items[-1] = _Group("(", [[items[-1]], []])
        else:
            raise ValueError(f"{piece} cannot repeat an anchor or a lookahead")
    if around:
        raise ValueError("it has a ( that is never closed")
    return group


def _as_expression(group: _Group) -> str | None:
    items = [item for branch in group.branches for item in branch]
    if group.opening in LOOKAHEADS or any(isinstance(item, _Group) for item in items):
        return None
    return f"(?:{'|'.join(''.join(map(str, branch)) for branch in group.branches)})"


def _character(piece: str, flags: str, is_wide: bool) -> str:
    """An expression for the ways in which JSON writes a character that the piece matches."""
    if piece.isalnum():
        return f"(?:{flags}{piece})" if flags else piece
    if piece == ".":
        takes_all = re.search(r"\?[a-z]*s[^s]*$", flags)  # the last s is not after a minus
        readings = [r"[\s\S]"] if takes_all else [r"[^\n]", r"[^\n\r\u2028\u2029]"]
    elif len(piece) == 1:
        readings = [rf"\x{{{ord(piece):x}}}"]
    else:
        readings = [respelt(piece, each) for each in (AS_IN_PYTHON, _AS_IN_JAVASCRIPT, {})]
    characters = f"[{('' if is_wide else '&&').join(dict.fromkeys(readings))}]"
    terminal = expression(characters)
    try:
        escaped = [each for each in _ESCAPED if starts(terminal, each)]
    except ValueError:
        raise ValueError(f"{piece:.60} is not supported") from None
    escapes = [re.escape(json.dumps(each)[1:-1]) for each in escaped]
    plain = rf'(?:{flags}[{characters}--["\\\x00-\x1f]])'
    return f"(?:{'|'.join([plain, *escapes])})" if escapes else plain


def _terminal(group: _Group, rest: str, is_at_start: bool | None) -> str:
    """What matches the group and then `rest`, or "" if nothing does.

    is_at_start: whether the text starts here. None if that depends on the text.
    """
    if group.opening == "$":
        return f'("" & {rest})'
    if group.opening == "^":
        if is_at_start is None:
            raise ValueError("^ is supported only at the start")
        return rest if is_at_start else ""
    if group.opening in LOOKAHEADS:
        ahead = _terminal(_Group("(", group.branches), _ANY_BYTES, is_at_start)
        if group.opening == "(?=":
            return ahead and f"({ahead} & {rest})"
        return f"(~({ahead}) & {rest})" if ahead else rest
    choices = [_sequence(branch, rest, is_at_start) for branch in group.branches]
    choices = [each for each in choices if each]
    if sum(map(len, choices)) > 4 * MAX_CHARACTERS:  # each has a copy of the rest
        raise ValueError("it has too many choices with anchors or lookaheads")
    return f"({' | '.join(choices)})" if len(choices) > 1 else "".join(choices)


def _sequence(items: list[str | _Group], rest: str, is_at_start: bool | None) -> str:
    runs: list[tuple[str | _Group, bool | None]] = []
    for item in items:
        if isinstance(item, str) and runs and isinstance(runs[-1][0], str):
            item = f"{runs.pop()[0]}{item}"
        runs.append((item, is_at_start))
        if is_at_start and (isinstance(item, str) or item.opening not in ("^", "$", *LOOKAHEADS)):
            is_at_start = None
    for item, is_at_start in reversed(runs):
        if rest and isinstance(item, str):
            rest = f"{expression(item)} {rest}"
        elif rest and isinstance(item, _Group):
            rest = _terminal(item, rest, is_at_start)
    return rest
