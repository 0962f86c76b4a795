"""Taking a reply apart as it is written.

The parser is one generator that reads from top to bottom, and yields when it needs more text.
It holds back whatever might turn out to be a tag, so the result does not depend on how the text
was cut into tokens.
"""

import hashlib
import json
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import regex

from .reply_format import SPACE, XML_PARAMETER_END, CallFormat, ReplyFormat, as_text

Reading = Generator[None, None, Any]


@dataclass(frozen=True)
class Delta:
    """A new part of a reply: of its content, of its reasoning, or of one tool call."""

    content: str = ""
    reasoning: str = ""
    call: int | None = None  # the index of the tool call
    id: str = ""  # this and the name come in a call's first delta
    name: str = ""
    arguments: str = ""  # a part of their JSON


class ReplyParser:
    """salt: makes the ids of calls differ from those of other replies."""

    def __init__(self, format: ReplyFormat, salt: bytes) -> None:
        self._format, self._salt = format, salt
        self._unread, self._has_ended = "", False
        self._deltas: list[Delta] = []
        self._reading = self._reply()
        self.n_whole_calls = 0

    def feed(self, text: str, is_last: bool = False) -> list[Delta]:
        self._unread, self._has_ended, self._deltas = self._unread + text, is_last, []
        next(self._reading, None)
        return self._deltas

    def _reply(self) -> Reading:
        format, tags, calls = self._format, self._format.tags, self._format.calls
        if tags and (format.is_reasoning or (yield from self._skip(SPACE + _escape(tags.start)))):
            if not format.is_continued:
                yield from self._skip(r"\s*(?=\S)")
            yield from self._read_until(SPACE + _escape(tags.end), self._reasoning)
            if not format.before_content and format.gap is None:
                yield from self._skip(r"\s*(?=\S)")
            elif not format.before_content and format.gap:
                yield from self._read_until(f"(?=[^{format.gap}])", keep=lambda _: None)

        found, ending = None, "(?!)"  # which matches nothing
        if calls:
            first = calls.trigger + calls.before_name + self._name(calls)
            found = yield from self._skip(SPACE + first)
            ending = ending if calls.after_content is None else calls.after_content + first
        if not found:
            yield from self._skip(format.before_content)
            found = yield from self._read_until(ending, self._content)
        while calls and found:
            yield from self._call(calls, found["name"])
            if calls.between is None:
                break
            found = yield from self._skip(calls.between + self._name(calls))

    def _name(self, calls: CallFormat) -> str:
        return f"(?P<name>{'|'.join(map(_escape, self._format.functions))}){calls.before_arguments}"

    def _call(self, calls: CallFormat, name: str) -> Reading:
        index = self.n_whole_calls
        # The same request must give the same reply. Mistral's templates want nine characters.
        id = hashlib.sha256(b"%d %b" % (index, self._salt)).hexdigest()[:9]
        self._deltas.append(Delta(call=index, id=id, name=name))
        function = self._format.functions[name]
        reading = self._xml_arguments(function) if calls.has_xml_arguments else self._json_object()
        if (yield from reading):
            self.n_whole_calls += 1

    def _json_object(self) -> Reading:
        """The grammar has checked it, so it is enough to find the brace that closes it."""
        depth, is_in_string = 0, False
        while found := (yield from self._read_until(r'\\.|["{}]', self._arguments)):
            self._arguments(found[0])
            is_in_string ^= found[0] == '"'
            depth += 0 if is_in_string else {"{": 1, "}": -1}.get(found[0], 0)
            if depth == 0:
                return True
        return False

    def _xml_arguments(self, function: dict[str, Any]) -> Reading:
        """Each is <parameter=KEY>, its value and </parameter>. We give them as JSON."""

        def in_quotes(text: str) -> None:
            self._arguments(json.dumps(text, ensure_ascii=False)[1:-1])

        self._arguments("{")
        comma = ""
        while found := (yield from self._skip(r"<parameter=(.*?)>\n")):
            is_text = as_text(function["properties"].get(found[1]), function) is not None
            quote, keep = ('"', in_quotes) if is_text else ("", self._arguments)
            self._arguments(f"{comma}{json.dumps(found[1], ensure_ascii=False)}: {quote}")
            if not (yield from self._read_until(XML_PARAMETER_END, keep)):
                return False
            self._arguments(quote)
            comma = ", "
        if found := (yield from self._skip("</function>")):
            self._arguments("}")
        return bool(found)

    # --- Reading. Each returns its match, or None if there is none.

    def _skip(self, pattern: str) -> Reading:
        """Pass over the pattern, if that is what comes next."""
        while (found := regex.match(pattern, self._unread, partial=True)) and found.partial:
            if self._has_ended:
                return None
            yield
        if found:
            self._unread = self._unread[found.end() :]
        return found

    def _read_until(self, pattern: str, keep: Callable[[str], None]) -> Reading:
        """Give all the text before the pattern to `keep`, and pass over the pattern."""
        while True:
            found = regex.search(pattern, self._unread, partial=True)
            if found and not found.partial:
                keep(self._unread[: found.start()])
                self._unread = self._unread[found.end() :]
                return found
            n_certain = found.start() if found and not self._has_ended else len(self._unread)
            keep(self._unread[:n_certain])
            self._unread = self._unread[n_certain:]
            if self._has_ended:
                return None
            yield

    def _content(self, text: str) -> None:
        self._deltas += [Delta(content=text)] if text else []

    def _reasoning(self, text: str) -> None:
        self._deltas += [Delta(reasoning=text)] if text else []

    def _arguments(self, text: str) -> None:
        self._deltas += [Delta(call=self.n_whole_calls, arguments=text)] if text else []


def _escape(text: str) -> str:
    return str(regex.escape(text))
