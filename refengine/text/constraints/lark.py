"""Writing llguidance's Lark, and asking llguidance what a piece of it matches."""

import json
from functools import cache, lru_cache
from itertools import count
from typing import Any

# No text has this token. A grammar allows it after the bracket of a list or an object whose items
# or keys must differ. The name is one that llguidance's vocabulary of bytes has.
NO_REPEATS = "<|system|>"

# llguidance's own limits are for a few hundred properties, and for a few large patterns.
_LIMITS = {"max_items_in_row": 2**15, "step_max_items": 2**20, "initial_lexer_fuel": 2**24}


class Lark:
    """A grammar as it is written. Each rule and terminal gets a name of its own."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._numbers = count()

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def rule(self, body: str, name: str = "") -> str:
        name = name or self.new_name()
        self._lines.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, self.new_name().upper())

    def source(self, start: str) -> str:
        # With this option a %json shares the lexer, so that it can be one choice among others.
        return "\n".join(['%llguidance {"ignore_once": true}', f"start: {start}", *self._lines])


def repeated(item: str, least: int, most: int | None) -> str:
    """At least one, with commas between them."""
    counts = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
    return item if most == 1 else f'{item} (", " {item}){{{counts}}}'


def new_matcher(grammar: str, trie: Any, has_room: bool = True) -> Any:
    import llguidance

    limits: dict[str, Any] = _LIMITS if has_room else {}
    limits_given = llguidance.LLParserLimits(verbose_errors=False, **limits)
    matcher = llguidance.LLMatcher(trie, grammar, log_level=0, limits=limits_given)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


@cache
def trie_of_bytes() -> Any:
    import llguidance

    return llguidance.LLTokenizer("byte")


def literal(text: str) -> str:
    return json.dumps(text)


def expression(source: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(source, '')}/"


def starts(terminal: str, text: str) -> bool:
    """Whether something that the terminal matches starts with the text."""
    matcher, data = _matcher_of(terminal), list(text.encode())
    n_taken = matcher.validate_tokens(data)
    matcher.compute_bitmask()  # only this renews the lexer's fuel, or reports that it ran out
    if "lexer error" in matcher.get_error():
        raise ValueError("it is too complex")
    return bool(n_taken == len(data))


@lru_cache(maxsize=256)
def _matcher_of(terminal: str) -> Any:
    return new_matcher(f"start: IT\nIT: {terminal}", trie_of_bytes(), has_room=False)
