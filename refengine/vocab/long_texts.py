"""Working through a text of any length while other threads go on, and so that it can be cancelled.

Native code holds Python's GIL until it returns, so it is given a long text a slice at a time.
"""

import io
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import regex

from refengine.errors import InvalidArgument
from refengine.system.cancellation import check_cancelled
from refengine.system.confinement import Overrun, confined

SLICE = 2**13  # characters
_LONG_SEARCH = 2**18  # characters times the alternatives that are tried at each
_MAX_SECONDS = 30
# A character that no normalizer drops, moves, or joins to the one before it.
_STANDS_APART = r"[\p{ccc=0}&&\p{NFC_QC=Y}--[\p{C}\ufffd]]"


@lru_cache(256)
def _compiled(pattern: str) -> Any:
    return regex.compile(pattern, regex.VERSION1)


def split(pattern: str, text: str, n_alternatives: int = 1) -> Iterator[str]:
    """As `re.split`. Only a long search lets go of the GIL, since getting it back can take 5 ms."""
    is_long = len(text) * n_alternatives > _LONG_SEARCH
    for piece in _compiled(pattern).splititer(text, concurrent=is_long):
        if piece:  # between two words there is often nothing, and that took no time
            check_cancelled()
        yield piece


def replaced(pattern: str, by: str, text: str) -> str:
    pieces, result = split(pattern, text), io.StringIO()
    result.write(next(pieces))
    result.writelines(by + piece for piece in pieces)
    return result.getvalue()


def slices(text: str) -> Iterator[str]:
    for start in range(0, len(text), SLICE):
        check_cancelled()
        yield text[start : start + SLICE]


def normalized(text: str, normalize: Callable[[str], str]) -> str:
    """normalize: Unicode's NFC or BERT's normalizer, for which slices give the same result."""
    if len(text) <= SLICE:
        return normalize(text)
    results, start = [], 0
    while start < len(text):
        check_cancelled()
        cut = _compiled(_STANDS_APART).search(text, start + SLICE, concurrent=True)
        stop = cut.start() if cut else len(text)
        call = partial(normalize, text[start:stop])
        try:  # one letter can have a million accents, which are sorted as a whole
            results.append(call() if stop - start < 8 * SLICE else confined(call, _MAX_SECONDS))
        except Overrun as error:
            raise InvalidArgument(f"the text cannot be normalized: {error}") from None
        start = stop
    return "".join(results)
