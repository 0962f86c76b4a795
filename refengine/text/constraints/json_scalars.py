"""The strings and the numbers that fit several schemas at once, in Lark. None if there are none.

is_wide: bar no valid value, and so ignore what cannot be enforced.
"""

import json
import math
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from .formats import format_patterns
from .json_pattern import ANY, CHARACTER, texts_with
from .json_schema import BOUNDS, Schema, places
from .lark import literal, new_matcher, starts, trie_of_bytes
from .part import in_one_line

_INTEGER = "-?(0|[1-9][0-9]*)"
_FINITE = rf"/{_INTEGER}(\.[0-9]+)?([eE](-[0-9]{{1,3}}|\+?[0-2]?[0-9]{{1,2}}))?/"
_ONE_LINE = {"whitespace_flexible": False}


def counts(schemas: list[Schema], what: str) -> tuple[int, int | None]:
    """The least and the most. what: "Length", "Items" or "Properties"."""
    least = max([0, *(each.get("min" + what, 0) for each in schemas)])
    most = min([2**30, *(each.get("max" + what, 2**30) for each in schemas)])
    return least, None if most == 2**30 else most  # which no text reaches


def written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def quoted(terms: list[str]) -> str:
    return rf'"\"" ({" & ".join(terms) or ANY}) "\""'


def pattern_term(pattern: str, is_wide: bool) -> str:
    try:
        starts(quoted([term := texts_with(pattern, is_wide)]), '"')
    except ValueError as error:
        cause = in_one_line(error).rpartition("error: ")[2]
        raise ValueError(f"pattern: {cause}, in {pattern!r:.60}") from None
    return term


def strings(schemas: list[Schema], is_wide: bool) -> str | None:
    least, most = counts(schemas, "Length")
    if most is not None and least > most:
        return None
    terms = [f"/{CHARACTER}{{{least},{'' if most is None else most}}}/"] * (
        (least, most) != (0, None)
    )
    patterns = [each["pattern"] for each in schemas if "pattern" in each]
    for pattern in patterns + format_patterns(schemas, is_wide):
        try:
            more = [*terms, pattern_term(pattern, is_wide)]
            if not starts(quoted(more), '"'):
                return None
            terms = more
        except ValueError:
            if not is_wide:
                raise
    if (among := _among(schemas)) is None:
        return quoted(terms)
    texts = [text for text in map(written, among) if not terms or starts(quoted(terms), text)]
    return " | ".join(map(literal, texts)) or None


def numbers(schemas: list[Schema], is_whole: bool, is_wide: bool) -> str | None:
    """llguidance writes the expression for a range."""
    limits = [{key: each[key] for key in BOUNDS if key in each} for each in schemas]
    if steps := [Fraction(str(each["multipleOf"])) for each in schemas if "multipleOf" in each]:
        numerator = math.lcm(*(each.numerator for each in steps))
        step = Decimal(numerator) / math.gcd(*(each.denominator for each in steps))
        if step * 10 ** places(step) < 10**8:
            limits.append({"multipleOf": float(step)})
        elif not is_wide:
            raise ValueError("multipleOf cannot be enforced for these numbers together")
    if (among := _among(schemas)) is not None:
        limits.append({"enum": among})
    if not any(limits) and not is_wide:
        return f"/{_INTEGER}/" if is_whole else _FINITE
    schema = {"type": "integer" if is_whole else "number", "allOf": list(filter(None, limits))}
    text = json.dumps(schema | {"x-guidance": _ONE_LINE})
    return f"%json {text}" if _has_a_value(text) else None


def _among(schemas: list[Schema]) -> list[Any] | None:
    """The values that every enum has, if there is an enum."""
    if not (enums := [each["enum"] for each in schemas if "enum" in each]):
        return None
    common = set.intersection(*map(set, enums))
    return [value for value in enums[0] if value in common]


@lru_cache(maxsize=256)
def _has_a_value(schema: str) -> bool:
    try:
        matcher = new_matcher(f'{{"grammars": [{{"json_schema": {schema}}}]}}', trie_of_bytes())
    except ValueError as error:
        if "Unsatisfiable" in str(error):
            return False
        raise
    return any(matcher.validate_tokens([byte]) for byte in b"-0123456789")
