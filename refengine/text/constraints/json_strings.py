"""The strings that fit several schemas at once, as a terminal of Lark.

is_wide: bar no valid value, and so ignore what cannot be enforced.
"""

import json

from .formats import format_patterns
from .json_pattern import ANY, CHARACTER, texts_with
from .json_schema import Schema, among, counts
from .lark import literal, starts
from .part import in_one_line


def written(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


def quoted(terms: list[str]) -> str:
    return rf'"\"" ({" & ".join(terms) or ANY}) "\""'


def with_pattern(terms: list[str], pattern: str, is_wide: bool) -> list[str]:
    """The terms, and one for the pattern unless they are wide and it cannot be enforced."""
    try:
        starts(quoted(more := [*terms, texts_with(pattern, is_wide)]), '"')
        return more
    except ValueError as error:
        if is_wide:
            return terms
        cause = in_one_line(error).rpartition("error: ")[2]
        raise ValueError(f"pattern: {cause}, in {pattern!r:.60}") from None


def strings(schemas: list[Schema], is_wide: bool) -> str | None:
    least, most = counts(schemas, "Length")
    if most is not None and least > most:
        return None
    terms = []
    if least or most is not None:
        terms.append(f"/{CHARACTER}{{{least},{'' if most is None else most}}}/")
    patterns = [each["pattern"] for each in schemas if "pattern" in each]
    patterns += format_patterns(schemas, is_wide)
    for pattern in patterns:
        terms = with_pattern(terms, pattern, is_wide)
    if patterns and not starts(quoted(terms), '"'):
        return None
    if (values := among(schemas)) is None:
        return quoted(terms)
    texts = [text for text in map(written, values) if not terms or starts(quoted(terms), text)]
    return " | ".join(map(literal, texts)) or None
