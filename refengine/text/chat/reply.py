"""A chat's answer, with its reasoning and its tool calls apart from its content."""

import hashlib
import warnings
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from refengine.text.completion import Completion
from refengine.text.job import TextJob
from refengine.text.request import Request
from refengine.text.scheduler import Scheduler

from .reply_format import ReplyFormat
from .reply_parser import Delta, ReplyParser


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object

    def in_openai_form(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class ParsedReply:
    """A job's text, parsed as far as it has got. Unlike a `Reply`, it keeps no job alive."""

    def __init__(self, job: TextJob, format: ReplyFormat) -> None:
        self.job, self._has_ended = job, False
        salt = hashlib.sha256(array("i", job.request.prompt)).digest()
        self._parser = ReplyParser(format, salt)
        self._by_piece: list[list[Delta]] = []
        self._is_in_reasoning: list[bool] = []  # whether each piece begins there

    def by_piece(self) -> list[list[Delta]]:
        """The deltas of each piece of the text, and at the end those of what was held back."""
        if not self._has_ended:
            self._has_ended = bool(self.job.finish_reason)  # first, since another thread may add
            for piece in self.job.pieces[len(self._by_piece) :]:
                self._feed(piece)
            if self._has_ended:
                self._feed("", is_last=True)
        return self._by_piece

    def _feed(self, piece: str, is_last: bool = False) -> None:
        self._is_in_reasoning.append(self._parser.is_reasoning)
        self._by_piece.append(self._parser.feed(piece, is_last))

    def deltas(self) -> Iterator[Delta]:
        return chain.from_iterable(self.by_piece())

    def content(self) -> str:
        return "".join(delta.content for delta in self.deltas())

    def reasoning(self) -> str:
        return "".join(delta.reasoning for delta in self.deltas())

    def n_reasoning_tokens(self) -> int:
        """From the tag that starts reasoning to its last word, so without the tags."""
        n = n_held = 0
        for i, deltas in enumerate(self.by_piece()):
            n_held = n_held + (i < len(self.job.output)) if self._is_in_reasoning[i] else 0
            if any(delta.reasoning for delta in deltas):
                n, n_held = n + n_held, 0
        return n

    def calls(self, only_whole: bool = True) -> list[ToolCall]:
        by_call: dict[int, list[Delta]] = {}
        for delta in self.deltas():
            if delta.call is not None:
                by_call.setdefault(delta.call, []).append(delta)
        calls = [
            ToolCall(deltas[0].id, deltas[0].name, "".join(each.arguments for each in deltas))
            for deltas in by_call.values()
        ]
        return calls[: self._parser.n_whole_calls] if only_whole else calls


class Reply(Completion):
    """`text` is all that the model wrote, tags included. The other properties are parts of it."""

    def __init__(self, scheduler: Scheduler, request: Request, format: ReplyFormat) -> None:
        super().__init__(scheduler, request)
        self.parsed, self._has_warned = ParsedReply(self.job, format), False

    def __iter__(self) -> Iterator[str]:
        for piece in chain(super().__iter__(), [""]):
            if self.job.n_dropped and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"the context of {self._scheduler.slots.all[0].capacity} tokens is full, so "
                    "the oldest messages are forgotten: raise n_ctx (-c) to keep them",
                    stacklevel=2,
                )
            if piece:
                yield piece

    def deltas(self) -> Iterator[Delta]:
        """Generate to the end, and yield each new part as it comes."""
        n_seen = 0
        for _ in chain(self, [""]):
            new = self.parsed.by_piece()[n_seen:]
            n_seen += len(new)
            yield from chain.from_iterable(new)

    @property
    def content(self) -> str:
        return self.parsed.content()

    @property
    def reasoning(self) -> str:
        return self.parsed.reasoning()

    @property
    def tool_calls(self) -> list[ToolCall]:
        """One that was cut short is left out."""
        return self.parsed.calls()
