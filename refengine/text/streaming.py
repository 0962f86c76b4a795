"""Turning tokens' bytes into text as they come."""

import codecs
from collections.abc import Iterable
from typing import Any

from refengine.errors import InvalidArgument


class TextStream:
    """It holds back half a character, and whatever might turn out to begin a stop string."""

    def __init__(self, stop: str | Iterable[str] | None = ()) -> None:
        is_one = isinstance(stop, str) or not isinstance(stop, Iterable)
        self._stops: list[Any] = [] if stop is None else [stop] if is_one else list(stop)
        if not all(isinstance(each, str) and each for each in self._stops):
            raise InvalidArgument(f"a stop string must be some text, not {stop!r}")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def add(self, data: bytes, is_last: bool = False) -> str:
        """Return the text that is now certain."""
        text = self._held + self._decoder.decode(data, is_last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        doubtful = (
            at
            for at in range(0 if is_last else len(text))
            if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        end = next(doubtful, len(text))
        self._held = text[end:]
        return text[:end]
