"""Only a template may write special tokens. In a message, their spelling is text.

Before the template sees a text, a mark goes inside each such spelling. The tokenizer then finds
no special token there, and takes the mark out again before it encodes the text.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

MARK = "\ufdd0\ufdd1"  # Unicode sets these aside for a program's own use
_MARK_IN_ASCII = ascii(MARK).strip("'")  # as it comes out of `tojson` or of printing a dict
_LONGEST = 48  # a spelling is known by this many characters


class Escaper:
    def __init__(self, spellings: Iterable[str]) -> None:
        starts = sorted({each[:_LONGEST] for each in (*spellings, _MARK_IN_ASCII) if each[1:]})
        self._first_characters = re.compile(
            "|".join(
                f"{re.escape(first)}(?={_any_of([each[1:] for each in group], False)})"
                for first, group in groupby(starts, lambda each: each[0])
            )
        )

    def __call__(self, value: Any) -> Any:
        """Escape a text, or every text in a list or dict."""
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, str):
            return self._first_characters.sub(rf"\g<0>{MARK}", value)
        return value


def with_marks_restored(rendered: str) -> str:
    return rendered.replace(_MARK_IN_ASCII, MARK)


def _any_of(texts: list[str], may_end: bool = True) -> str:
    """A pattern for sorted texts, as a tree, which is as quick for a thousand as for one.

    It also matches the start of one at the very end, where a template might write the rest.
    """
    if not texts[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([each[1:] for each in group])
        for first, group in groupby(texts, lambda each: each[0])
    ]
    return "(?:" + "|".join(branches + [r"\Z"] * may_end) + ")"
