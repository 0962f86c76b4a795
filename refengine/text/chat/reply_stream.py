"""Stop strings for a reply. They apply to its content, and not to reasoning, markup or calls."""

from itertools import compress
from typing import Any

from refengine.text.stream import TextStream

from .reply_format import ReplyFormat
from .reply_parser import ReplyParser


def stream_for(format: ReplyFormat, stop: Any) -> TextStream:
    plain = TextStream(stop)
    return _ReplyStream(format, plain.stops) if plain.stops else plain


class _ReplyStream(TextStream):
    """It also holds back what its parser does, since that may yet turn out to be content."""

    def __init__(self, format: ReplyFormat, stops: list[str]) -> None:
        super().__init__(stops)
        self._parser = ReplyParser(format)
        self._is_unread_shown: list[bool] = []

    def add_text(self, new: str, is_shown: list[bool], is_last: bool) -> str:
        self._is_unread_shown += is_shown
        self._parser.feed(new, is_last)
        certain = ""
        for text, is_content in [*self._parser.reader.read, *[("", False)] * is_last]:
            shown = self._is_unread_shown[: len(text)]
            del self._is_unread_shown[: len(text)]
            if is_content:
                certain += super().add_text(text, shown, is_last=False)
            else:
                certain += super().add_text("", [], is_last=True) + "".join(compress(text, shown))
            if self.stopped:
                break
        return certain
