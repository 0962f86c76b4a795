"""Taking a reply apart as it is written. The parser is one reading, from top to bottom."""

import hashlib
from dataclasses import dataclass

from .argument_parser import ArgumentParser
from .patterns import ANY_SPACE, SPACE, either, literal
from .reader import Reader, Reading
from .reply_format import CallFormat, ReplyFormat
from .tags import PREAMBLE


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
    """Its deltas are those of the reasoning, then of the content, and then of the calls.

    salt: makes the ids of calls differ from those of other replies.
    """

    def __init__(self, format: ReplyFormat, salt: bytes = b"") -> None:
        self._format, self._salt, self.reader = format, salt, Reader()
        self._deltas: list[Delta] = []
        self._reading = self._reply()
        self.is_reasoning, self.n_whole_calls = format.is_reasoning, 0
        self._has_reasoning = self._has_content = False
        self._is_new_section = False  # sections of one kind are joined by a line break
        self._is_preamble, self._preamble = False, ""  # it waits, since reasoning may follow it

    def feed(self, text: str, is_last: bool = False) -> list[Delta]:
        self.reader.unread += text
        self.reader.has_ended, self.reader.read, self._deltas = is_last, [], []
        next(self._reading, None)
        return self._deltas

    def _reply(self) -> Reading:
        format, tags, calls, reader = (
            self._format,
            self._format.tags,
            self._format.calls,
            self.reader,
        )
        start = f"(?P<start>{tags.any_start})" if tags.start else ""
        call = call_start(format)
        reasoning_end = either(tags.any_end, call if calls and calls.ends_reasoning else "")
        content_ends = [tags.after_content, start if tags.after_content else ""]
        content_ends.append(call if calls and calls.follows_content else "")
        content_end = SPACE * any(content_ends) + either(*content_ends)

        if self.is_reasoning and not format.is_continued:
            yield from reader.skip(ANY_SPACE)
        while True:
            if self.is_reasoning:
                found = yield from reader.until(SPACE + reasoning_end, self._reasoning)
                start = start if tags.markup else ""
            elif not (
                found := (yield from reader.skip(ANY_SPACE + either(start, tags.markup, call)))
            ):
                found = yield from reader.until(content_end, self._content, is_content=True)
            if not found:
                break
            self.is_reasoning = bool(found.groupdict().get("start"))
            if found.groupdict().get("name"):
                break
            self._is_new_section, self._is_preamble = True, found[0].endswith(PREAMBLE)
            if gap := ANY_SPACE if self.is_reasoning else format.gap and f"[{format.gap}]*":
                yield from reader.skip(gap)

        self._deltas += [Delta(content=self._preamble)] if self._preamble else []
        while calls and found:
            yield from self._call(calls, found["name"])
            found = calls.between and (
                yield from reader.skip(calls.between + _named(format, calls))
            )
        yield from reader.until(either(), keep=lambda _: None)

    def _call(self, calls: CallFormat, name: str) -> Reading:
        index = self.n_whole_calls
        # The same request must give the same reply. Mistral's templates want nine characters.
        id = hashlib.sha256(b"%d %b" % (index, self._salt)).hexdigest()[:9]
        self._deltas.append(Delta(call=index, id=id, name=name))
        parser = ArgumentParser(self.reader, calls.notation, self._arguments)
        if (yield from parser.arguments(self._format.functions[name], name in self._format.strict)):
            self.n_whole_calls += 1

    def _reasoning(self, text: str) -> None:
        if text and not self._has_content:  # after content, it is too late to give any
            self._deltas.append(Delta(reasoning=self._joint(self._has_reasoning) + text))
            self._has_reasoning = True

    def _content(self, text: str) -> None:
        if text:
            self._preamble += self._joint(self._has_content or bool(self._preamble)) + text
            if not self._is_preamble:
                self._deltas.append(Delta(content=self._preamble))
                self._has_content, self._preamble = True, ""

    def _joint(self, has_earlier: bool) -> str:
        is_new, self._is_new_section = self._is_new_section, False
        return "\n" * (is_new and has_earlier)

    def _arguments(self, text: str) -> None:
        self._deltas += [Delta(call=self.n_whole_calls, arguments=text)] if text else []


def call_start(format: ReplyFormat) -> str:
    """A pattern for all that comes before the first call's arguments, if there may be calls."""
    calls = format.calls
    return calls.opening + calls.before_name + _named(format, calls) if calls else ""


def _named(format: ReplyFormat, calls: CallFormat) -> str:
    names = sorted(format.functions, key=len, reverse=True)  # one may be the start of another
    return f"(?P<name>{either(*map(literal, names))}){calls.after_name}"
