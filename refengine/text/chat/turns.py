"""One turn of a conversation as tokens, laid out so that the cache of the turn before is kept.

The template lays out all the messages afresh for each turn. Tokenizing that afresh would not
always give the tokens that the model wrote, and the cache would be lost from there on. So we
remember the text that each run of tokens stands for, and tokenize only what is new.

A template is a program, and may put anything anywhere. To find where something lies, we change
it, lay the conversation out again, and see which tokens differ.
"""

from dataclasses import dataclass, replace
from typing import Any

from refengine.errors import CacheFull, InvalidArgument
from refengine.text.completion import Job, Prompt
from refengine.text.generation import Generator
from refengine.text.slot import common_prefix

from .adapting import n_system_messages
from .escaping import MARK
from .messages import Message
from .prompt_format import PromptFormat

Run = tuple[str, list[int]]  # some text, and its tokens

_OTHER = "\x01"  # a text unlike any message's


@dataclass(frozen=True)
class Turn:
    runs: list[Run]  # the whole conversation, whether or not it fits
    dropped: range  # those of its tokens that the context no longer holds
    prompt: Prompt  # the others


class Turns:
    """It holds no state of its own, and never touches the context."""

    def __init__(self, generator: Generator, format: PromptFormat) -> None:
        self._generator, self._format = generator, format
        self._tokenizer = generator.ctx.model.tokenizer

    def next(self, messages: list[Message], previous: Turn | None) -> Turn:
        """The turn that answers the messages."""
        generator, slot = self._generator, self._generator._slots[0]
        runs = self._runs(self._format.text(messages), previous.runs if previous else [])
        tokens = _joined(runs)
        if not generator._shifts:
            if len(tokens) > slot.capacity:
                raise CacheFull(
                    f"the conversation has {len(tokens)} tokens and the context {slot.capacity}: "
                    "raise n_ctx (-c)"
                )
            checkpoints = (self._n_lasting(messages, runs),) if slot.n_checkpoints else ()
            return Turn(runs, range(0), Prompt(tokens, checkpoints=checkpoints))

        n_lasting = self._n_lasting(messages, runs)
        keep, pinned = self._kept(messages, runs, n_lasting)
        latest = self._place(messages, runs, len(messages) - 1).start
        history_end = max(keep, min(latest, pinned.start) if pinned else latest)
        if keep + (n_new := len(tokens) - history_end) > slot.capacity:
            raise CacheFull(
                f"the message needs {n_new} tokens beside the {keep} that are kept, and the "
                f"context has {slot.capacity}: raise n_ctx (-c)"
            )

        # What was dropped stays dropped, as far as the template has not rewritten it.
        n = 0
        if previous and previous.dropped and previous.dropped.start == keep:
            n_same = common_prefix(tokens, _joined(previous.runs))
            n = max(0, min(previous.dropped.stop, n_same, history_end) - keep)
        del tokens[keep : keep + n]
        prompt = Prompt(
            tokens,
            keep,
            exact=not n,
            checkpoints=(max(n_lasting - n, min(n_lasting, keep)),),
            pinned=range(pinned.start - n, pinned.stop - n),
            latest=history_end - n,
            warns_of_shifts=True,
        )
        return Turn(runs, range(keep, keep + n), prompt)

    def answered(self, turn: Turn, job: Job) -> Turn:
        """The turn with its answer, and with what was dropped to make room for that."""
        dropped = range(turn.dropped.start, turn.dropped.stop + job.n_dropped)
        tokens, shown = job.output, job.text.replace(MARK, "")
        while text := self._text_of(tokens, job.spelt):
            if shown.startswith(text.replace(MARK, "")):
                return replace(turn, runs=[*turn.runs, (text, tokens)], dropped=dropped)
            if job.finish_reason != "closed":  # a stop string has cut the text
                break
            tokens = tokens[:-1]  # its text was held back, as half a character is, and never shown
        return replace(turn, dropped=dropped)

    def _text_of(self, tokens: list[int], spelt: frozenset[int]) -> str:
        text, plain = "", b""
        for token in tokens:
            if token in spelt:  # the template will write this one itself
                text += self._format.escape(plain.decode(errors="replace"))
                text, plain = text + self._tokenizer.piece(token, special=True).decode(), b""
            else:
                plain += self._tokenizer.piece(token)
        return text + self._format.escape(plain.decode(errors="replace"))

    def _runs(self, text: str, known: list[Run]) -> list[Run]:
        runs, at = [], 0
        for run in known:  # a template may rewrite the past, for example to drop old reasoning
            if not text.startswith(run[0], at):
                break
            runs.append(run)
            at += len(run[0])
        last = next((ids[-1] for _, ids in reversed(runs) if ids), None)
        ids = self._tokenizer._encode(text[at:], True, last, MARK)
        if not runs and ids[:1] != (opening := self._tokenizer._opening()):
            ids = opening + ids  # unless the template has put BOS there itself
        return [*runs, (text[at:], ids)]

    # --- Where things lie

    def _differing(self, runs: list[Run], messages: list[Message], tools: Any = None) -> range:
        """From the first token that other messages or tools would change, to the last."""
        tokens = _joined(runs)
        try:
            others = _joined(self._runs(self._format.text(messages, tools), runs))
        except InvalidArgument:  # the template refuses them, so we learn nothing
            others = tokens
        start = common_prefix(tokens, others)
        return range(start, max(start, len(tokens) - common_prefix(tokens[::-1], others[::-1])))

    def _place(self, messages: list[Message], runs: list[Run], index: int) -> range:
        other = messages[index] | {"content": _OTHER}
        return self._differing(runs, [*messages[:index], other, *messages[index + 1 :]])

    def _n_lasting(self, messages: list[Message], runs: list[Run]) -> int:
        """How many of the tokens the next turn's prompt will start with."""
        answer = [{"role": "assistant", "content": _OTHER}] * (messages[-1]["role"] != "assistant")
        return self._differing(
            runs, [*messages, *answer, {"role": "user", "content": _OTHER}]
        ).start

    def _kept(self, messages: list[Message], runs: list[Run], n_lasting: int) -> tuple[int, range]:
        """What survives a shift: so many tokens at the start, and perhaps some further on."""
        n_tokens, roles = len(_joined(runs)), [message["role"] for message in messages]

        def n_before_first(role: str) -> int:
            return (
                self._place(messages, runs, roles.index(role)).start if role in roles else n_tokens
            )

        asked = self._generator._keep
        keep = max(1, n_before_first("user"), n_before_first("assistant") if asked < 0 else asked)
        places = []
        if n := n_system_messages(messages):
            places.append(self._place(messages, runs, n - 1))
        if self._format.tools:
            places.append(self._differing(runs, messages, []))
        pinned = range(0)
        for place in (place for place in places if place and place.start >= keep):
            if place.stop <= n_lasting:
                keep = max(keep, place.stop)
            else:  # it moves along with the latest message
                pinned = range(max(keep, min(n_lasting, place.start)), max(pinned.stop, place.stop))
        return min(keep, n_tokens), pinned


def _joined(runs: list[Run]) -> list[int]:
    return [id for _, ids in runs for id in ids]
