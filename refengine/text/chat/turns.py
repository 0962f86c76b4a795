"""One turn of a conversation as tokens.

The messages are laid out and tokenized afresh for each turn, so an answer depends on them alone.
A model may have written `f`, `owl` where the tokenizer gives `fowl`. Its cache is then of use only
up to there, and the rest of that answer is decoded again.

A template is a program, and may put anything anywhere. To find where something lies, we change
it, lay the conversation out again, and see which tokens differ.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from refengine.errors import CacheFull, InvalidArgument
from refengine.text.generator import Generator
from refengine.text.job import TextJob
from refengine.text.shift import MAKE_ROOM, Shift
from refengine.text.slot import common_prefix

from .escapes import MARK
from .messages import Message
from .prompt_format import PromptFormat
from .stand_ins import n_system_messages

_OTHER = "\x01"  # a text unlike any message's


@dataclass(frozen=True)
class ChatShift(Shift):
    """It takes older messages before the latest, and spares a system prompt wherever that lies."""

    pinned: range  # tokens further on than `keep` that also survive
    latest: int  # where the latest message starts

    def choose(self, n_tokens: int, n_past: int, capacity: int) -> tuple[range, Self]:
        keep, pinned = self.keep, self.pinned
        if pinned and pinned.start <= keep:  # nothing is left between the two
            keep, pinned = max(keep, pinned.stop), range(0)
        n = len(Shift(keep).choose(n_tokens, n_past, capacity)[0])
        if self.latest > keep:
            n = min(n, self.latest - keep)
        if pinned:
            n = min(n, pinned.start - keep)
        return range(keep, keep + n), replace(self, keep=keep, pinned=pinned).after_dropping(n)

    def after_dropping(self, n: int) -> Self:
        pinned = range(self.pinned.start - n, self.pinned.stop - n)
        return replace(self, pinned=pinned, latest=self.latest - n)


@dataclass(frozen=True)
class Turn:
    text: str  # the whole conversation, whether or not it fits
    tokens: list[int]
    n_lasting: int  # tokens of its prompt that the user's next turn will start with
    n_opening: int = 0  # and that another conversation with this system prompt and tools would
    dropped: range = range(0)  # those of its tokens that the context no longer holds
    shift: ChatShift | None = None

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.dropped.start] + self.tokens[self.dropped.stop :]

    def answered(self, job: TextJob) -> Self:
        """With its answer, and with what was dropped to make room for that."""
        dropped = range(self.dropped.start, self.dropped.stop + job.n_dropped)
        return replace(self, tokens=self.tokens + job.output, dropped=dropped)


class Turns:
    """It holds no state of its own, and never touches the context."""

    def __init__(self, generator: Generator, format: PromptFormat) -> None:
        self._generator, self._format = generator, format
        self._tokenizer = generator.ctx.model.tokenizer

    def next(self, messages: list[Message], previous: Turn | None) -> Turn:
        """The turn that answers the messages."""
        generator, slot = self._generator, self._generator.scheduler.slots.all[0]
        text = self._format.text(messages)
        tokens = self.encode(text)
        if not generator.shifts:
            if len(tokens) > slot.capacity:
                raise CacheFull(
                    f"the conversation has {len(tokens)} tokens and the context {slot.capacity}: "
                    + MAKE_ROOM
                )
            n_opening = self._n_opening(messages, tokens) if slot.n_checkpoints else 0
            return Turn(text, tokens, self._n_lasting(messages, tokens), n_opening)

        n_lasting = self._n_lasting(messages, tokens)
        keep, pinned = self._kept(messages, tokens, n_lasting)
        latest = self._place(messages, tokens, len(messages) - 1).start
        history_end = max(keep, min(latest, pinned.start) if pinned else latest)
        if keep + (n_new := len(tokens) - history_end) > slot.capacity:
            raise CacheFull(
                f"the message needs {n_new} tokens beside the {keep} that are kept, and the "
                f"context has {slot.capacity}: raise n_ctx (-c)"
            )

        # What was dropped stays dropped, as far as the template has not rewritten it.
        n = 0
        if previous and previous.dropped and previous.dropped.start == keep:
            n_same = common_prefix(tokens, previous.tokens)
            n = max(0, min(previous.dropped.stop, n_same, history_end) - keep)
        return Turn(
            text,
            tokens,
            n_lasting=max(n_lasting - n, min(n_lasting, keep)),
            n_opening=keep,
            dropped=range(keep, keep + n),
            shift=ChatShift(keep, pinned, latest=history_end).after_dropping(n),
        )

    def encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode_after(text, True, None, MARK)
        opening = self._tokenizer.opening()
        return ids if ids[:1] == opening else opening + ids  # the template may have written BOS

    # --- Where things lie

    def _differing(self, tokens: list[int], messages: list[Message], tools: Any = None) -> range:
        """From the first token that other messages or tools would change, to the last."""
        try:
            others = self.encode(self._format.text(messages, tools))
        except InvalidArgument:  # the template refuses them, so we learn nothing
            others = tokens
        start = common_prefix(tokens, others)
        return range(start, max(start, len(tokens) - common_prefix(tokens[::-1], others[::-1])))

    def _place(self, messages: list[Message], tokens: list[int], index: int) -> range:
        other = messages[index] | {"content": _OTHER}
        return self._differing(tokens, [*messages[:index], other, *messages[index + 1 :]])

    def _n_lasting(self, messages: list[Message], tokens: list[int]) -> int:
        """How many of the tokens the next turn's prompt will start with."""
        answer = [{"role": "assistant", "content": _OTHER}] * (messages[-1]["role"] != "assistant")
        return self._differing(
            tokens, [*messages, *answer, {"role": "user", "content": _OTHER}]
        ).start

    def _n_opening(self, messages: list[Message], tokens: list[int]) -> int:
        system = messages[: n_system_messages(messages)]
        if not system and not self._format.tools:
            return 0
        return self._differing(tokens, [*system, {"role": "user", "content": _OTHER}]).start

    def _kept(
        self, messages: list[Message], tokens: list[int], n_lasting: int
    ) -> tuple[int, range]:
        """What survives a shift: so many tokens at the start, and perhaps some further on."""
        roles = [message["role"] for message in messages]

        def n_before_first(role: str) -> int:
            if role not in roles:
                return len(tokens)
            return self._place(messages, tokens, roles.index(role)).start

        asked = self._generator.keep
        keep = max(1, n_before_first("user"), n_before_first("assistant") if asked < 0 else asked)
        places = []
        if n := n_system_messages(messages):
            places.append(self._place(messages, tokens, n - 1))
        if self._format.tools:
            places.append(self._differing(tokens, messages, []))
        pinned = range(0)
        for place in (place for place in places if place and place.start >= keep):
            if place.stop <= n_lasting:
                keep = max(keep, place.stop)
            else:  # it moves along with the latest message
                pinned = range(max(keep, min(n_lasting, place.start)), max(pinned.stop, place.stop))
        return min(keep, len(tokens)), pinned
