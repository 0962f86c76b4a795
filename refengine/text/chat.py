"""A conversation.

The template lays out all the messages afresh for each turn. Tokenizing that afresh would not
always give the tokens that the model wrote, and the cache would be lost from there on. So we
remember the text that each run of tokens stands for, and tokenize only what is new.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from refengine.errors import CacheFull, InvalidArgument, ModelError

from .completion import Completion, Job, Prompt
from .generation import Generator
from .slot import common_prefix
from .template import Template

Message = Mapping[str, Any]

_MARK = "\ufdd0\ufdd1"  # Unicode sets these aside for a program's own use


class Chat:
    """system: the system prompt. It survives every context shift.

    messages: a conversation to go on with, as dicts with a "role" and a "content".
    template: Jinja source to use in place of the model's own.
    """

    def __init__(
        self,
        generator: Generator,
        system: str | None = None,
        messages: Iterable[Message] = (),
        template: str | None = None,
    ) -> None:
        if not isinstance(generator, Generator):
            raise InvalidArgument(f"a chat needs a Generator, not {generator!r}")
        self._generator, model = generator, generator.ctx.model
        self._tokenizer = tokenizer = model.tokenizer
        with model._file.blamed():
            template = template or model._file.get("tokenizer.chat_template", str, "")
            if not template:
                raise ModelError("there is no chat template; supply one (--chat-template-file)")
        bos, eos = (
            "" if id is None else tokenizer._tokens[id] for id in (tokenizer.bos, tokenizer.eos)
        )
        self._template = Template(template, bos_token=bos, eos_token=eos)

        opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = [_checked(message) for message in (*opening, *messages)]
        self._runs: list[tuple[str, list[int]]] = []  # the text so far, and its tokens
        self._n_dropped = 0  # of those tokens, after the kept ones
        self._latest: Job | None = None  # not its Completion, which must end if it is dropped

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation, with as much of the latest answer as there is."""
        answers = [{"role": "assistant", "content": self._latest.text}] if self._latest else []
        return [dict(message) for message in self._messages + answers]

    def say(self, text: str, n_predict: int = -1, **options: Any) -> Completion:
        """Add a user's message and answer it. The options are `Generator.complete`'s."""
        return self._answer([_checked({"role": "user", "content": text})], n_predict, options)

    def reply(self, n_predict: int = -1, **options: Any) -> Completion:
        """Answer the messages as they stand."""
        return self._answer([], n_predict, options)

    def _answer(self, new: list[dict[str, Any]], n_predict: int, options: Any) -> Completion:
        self._end_turn()
        messages, generator = self._messages + new, self._generator
        if not messages:
            raise InvalidArgument("there is no message to reply to")
        runs = self._tokenized(messages, self._runs)
        tokens = [id for _, ids in runs for id in ids]

        keep = max(1, self._n_opening(messages, tokens), generator._keep)
        n_new = len(tokens) - max(keep, self._n_before(messages, runs, tokens))
        if keep + n_new > (capacity := generator._slots[0].capacity):
            raise CacheFull(
                f"the message needs {n_new} tokens beside the {keep} that are kept, and the "
                f"context has {capacity}: raise n_ctx (-c)"
            )
        n_known = min(len(tokens) - len(runs[-1][1]), len(tokens) - n_new)
        n_dropped = max(0, min(self._n_dropped, n_known - keep))
        del tokens[keep : keep + n_dropped]
        completion = generator._submit(Prompt(tokens, keep, not n_dropped), n_predict, **options)
        self._messages, self._runs, self._n_dropped = messages, runs, n_dropped
        self._latest = completion._job
        return completion

    def _end_turn(self) -> None:
        if latest := self._latest:
            latest.close()
            self._messages, self._latest = self.messages, None
            self._n_dropped += latest.n_dropped
            spelt = b"".join(map(self._tokenizer.piece, latest.output)).decode(errors="replace")
            if spelt.rstrip("\ufffd") == latest.text.rstrip("\ufffd"):  # no stop string cut it
                self._runs.append((self._as_text(latest.text), latest.output))

    def _tokenized(
        self, messages: list[dict[str, Any]], known: list[tuple[str, list[int]]]
    ) -> list[tuple[str, list[int]]]:
        text, at = self._template.render(self._as_text(messages)), 0
        runs = []
        for run in known:  # a template may rewrite the past, for example to drop old reasoning
            if not text.startswith(run[0], at):
                break
            runs.append(run)
            at += len(run[0])
        last = next((ids[-1] for _, ids in reversed(runs) if ids), None)
        ids = self._tokenizer._encode(text[at:], True, last, _MARK)
        if not runs and ids[:1] != (opening := self._tokenizer._opening()):
            ids = opening + ids  # unless the template has put BOS there itself
        return [*runs, (text[at:], ids)]

    def _n_opening(self, messages: list[dict[str, Any]], tokens: list[int]) -> int:
        """The tokens before the first user's words: the system prompt, ours or the template's."""
        first = next((i for i, each in enumerate(messages) if each["role"] == "user"), None)
        return len(tokens) if first is None else self._n_before(messages[: first + 1], [], tokens)

    def _n_before(
        self, messages: list[dict[str, Any]], known: list[tuple[str, list[int]]], tokens: list[int]
    ) -> int:
        """How many of the tokens come before the last message's words."""
        other = [*messages[:-1], messages[-1] | {"content": "\x01"}]
        return common_prefix(tokens, [id for _, ids in self._tokenized(other, known) for id in ids])

    def _as_text(self, value: Any) -> Any:
        """Only the template may write special tokens. In a message, their spelling is text."""
        if isinstance(value, Mapping):
            return {key: self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._as_text(item) for item in value]
        return self._tokenizer._disarm(value, _MARK) if isinstance(value, str) else value


def _checked(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidArgument(f'a message is a dict with a "role" and a "content": {message!r:.60}')
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]  # OpenAI's form, in parts
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else content
    if not isinstance(content, str):
        raise InvalidArgument(f"a message's content must be text, not {content!r:.60}")
    return {**message, "role": message["role"].strip().lower(), "content": content}
