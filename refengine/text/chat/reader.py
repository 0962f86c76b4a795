"""Reading a text while it is being written.

A reading is a generator, which yields when it needs more text. It decides nothing that further
text could change, so its result does not depend on how the text was cut into tokens.
"""

from collections.abc import Callable, Generator
from typing import Any

import regex

Reading = Generator[None, None, Any]


class Reader:
    """Each reading returns its match, or None if there is none."""

    def __init__(self, text: str = "", has_ended: bool = False) -> None:
        self.unread, self.has_ended = text, has_ended
        self.read: list[tuple[str, bool]] = []  # each stretch of text, and whether it is content

    def skip(self, pattern: str) -> Reading:
        """Pass over the pattern, if that is what comes next."""
        while not self.has_ended and regex.match(_undecided(pattern), self.unread, partial=True):
            yield
        if found := regex.match(pattern, self.unread):
            self._take(found.end())
        return found

    def until(self, pattern: str, keep: Callable[[str], None], is_content: bool = False) -> Reading:
        """Give all the text before the pattern to `keep`, and pass over the pattern."""
        while True:
            n_certain = len(self.unread)
            if not self.has_ended:
                doubt = regex.search(_undecided(pattern), self.unread, partial=True)
                n_certain = doubt.start() if doubt else n_certain
            found = regex.search(pattern, self.unread)
            if found and found.start() < n_certain:
                keep(self._take(found.start(), is_content))
                self._take(len(found[0]))
                return found
            keep(self._take(n_certain, is_content))
            if self.has_ended:
                return None
            yield

    def _take(self, n: int, is_content: bool = False) -> str:
        text, self.unread = self.unread[:n], self.unread[n:]
        self.read += [(text, is_content)] if text else []
        return text


def _undecided(pattern: str) -> str:
    """This can only match in part, which it does where the pattern runs into the text's end."""
    return f"(?:{pattern})(?!)"
