"""What schemas, expressions and grammars share on their way to llguidance."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from refengine.errors import InvalidArgument

MAX_CHARACTERS = 2**18  # of a schema, an expression or a grammar

# One of llguidance's grammars, or a schema that will become one. In a list, the first refers to the
# others.
Part = dict[str, Any]


def checked_text(source: Any, expected: str = "text") -> str:
    if not isinstance(source, str):
        raise ValueError(f"it must be {expected}")
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_CHARACTERS} characters")
    source.encode()  # which fails on half of a surrogate pair
    return source


def only_part(grammars: str) -> Part:
    return dict(json.loads(grammars)["grammars"][0])


@contextmanager
def blaming(kind: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InvalidArgument(f"{kind}: it is nested too deep") from None
    except (ValueError, TypeError) as error:
        cause = in_one_line(error).removeprefix(f"{kind}: ")  # it may have been blamed already
        raise InvalidArgument(f"{kind}: {cause}") from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's, which no module exports
            raise
        raise InvalidArgument(f"{kind}: llguidance failed on it: {in_one_line(error)}") from None


def in_one_line(error: object) -> str:
    return " ".join(str(error).split())[:300]
