"""A reply as a list of blocks, which is how both Responses and Messages have it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import Literal

from refengine.text.chat.reply_parser import Delta

from .bodies import ChatCompletion
from .exchange import ChatExchange, Choice
from .responses import Json
from .text_service import TextService


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "content", "call"]
    first: Delta  # which has a call's id and name
    text: str = ""  # of a call, its arguments
    logprobs: list[Json] = field(default_factory=list)
    is_cut_off: bool = False


class BlockExchange(ChatExchange):
    """It has one choice. A subclass gives the events as a block opens, grows and closes."""

    has_named_events = True

    def __init__(
        self, service: TextService, body: ChatCompletion, now: datetime, seed: int | None
    ) -> None:
        super().__init__(service, body, now, seed)
        self.job, self.reply = self.jobs[0], self.parsed[0]
        self.blocks: list[Block] = []
        self._logprobs: list[Json] = []  # of tokens whose text has yet to come

    def opened(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def grown(self, block: Block, text: str, logprobs: list[Json]) -> Iterable[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def ended(self) -> Iterable[Json]:
        raise NotImplementedError

    def as_it_stands(self) -> Json:
        raise NotImplementedError

    def whole(self) -> Json:
        for _ in self.new_events():  # which fills the blocks
            pass
        return self.as_it_stands()

    def token_events(self, choice: Choice, i: int) -> Iterable[Json]:
        self._logprobs += map(self.described, self.job.logprobs[i : i + 1])
        return self._events_of(self.reply.by_piece()[i])

    def last_events(self, choice: Choice) -> Iterator[Json]:
        yield from self._events_of(chain(*self.reply.by_piece()[len(self.job.output) :]))
        if not self.blocks:
            yield from self._events_of([Delta()])
        self.blocks[-1].is_cut_off = self.job.finish_reason == "length"
        yield from self.closed(self.blocks[-1])
        yield from self.ended()

    def _events_of(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        for delta in deltas:
            new = Block(len(self.blocks), "reasoning" if delta.reasoning else "content", delta)
            new.kind = new.kind if delta.call is None else "call"
            block = self.blocks[-1] if self.blocks else None
            if not block or (block.kind, block.first.call) != (new.kind, delta.call):
                yield from self.closed(block) if block else ()
                self.blocks.append(block := new)
                yield from self.opened(block)
            if text := delta.content + delta.reasoning + delta.arguments:
                logprobs, self._logprobs = self._logprobs, []
                block.text += text
                block.logprobs += logprobs
                yield from self.grown(block, text, logprobs)
