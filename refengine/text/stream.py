"""Turning tokens' bytes into text as they come."""

import codecs
from collections.abc import Iterable
from itertools import compress
from typing import Any

from refengine.errors import InvalidArgument


class TextStream:
    """It holds back half a character, and whatever might turn out to begin a stop string."""

    def __init__(self, stop: str | Iterable[str] | None = ()) -> None:
        is_one = isinstance(stop, str) or not isinstance(stop, Iterable)
        self.stops: list[Any] = [] if stop is None else [stop] if is_one else list(stop)
        if not all(isinstance(each, str) and each for each in self.stops):
            raise InvalidArgument(f"a stop string must be some text, not {stop!r}")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._is_shown: list[bool] = []  # for each character that is held
        self.stopped = ""  # the stop string that ended the text

    def add(self, data: bytes, is_last: bool = False) -> str:
        """Return the text that is now certain."""
        text = self._decoder.decode(data, is_last)
        return self.add_text(text, [True] * len(text), is_last)

    def add_control(self, spelling: bytes) -> str:
        """A control token, such as <|im_start|>, is not shown. But a stop string may spell it."""
        text = spelling.decode(errors="replace")
        is_in_a_stop = any(text in stop for stop in self.stops)
        return self.add_text(text, [False] * len(text), is_last=False) if is_in_a_stop else ""

    def add_text(self, new: str, is_shown: list[bool], is_last: bool) -> str:
        text, shown = self._held + new, self._is_shown + is_shown
        if found := [(at, stop) for stop in self.stops if (at := text.find(stop)) >= 0]:
            end, self.stopped = min(found)
        else:
            doubtful = (
                at
                for at in range(0 if is_last else len(text))
                if any(stop.startswith(text[at:]) for stop in self.stops)
            )
            end = next(doubtful, len(text))
        self._held, self._is_shown = text[end:], shown[end:]
        return "".join(compress(text[:end], shown))
