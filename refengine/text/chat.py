"""A conversation: its messages, and the answer that is being written."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from refengine.errors import InvalidArgument

from .chat_format import ChatFormat
from .completion import Completion, Job
from .escaping import MARK
from .generation import Generator
from .messages import Message, checked_messages
from .turns import Turn, Turns


class Chat:
    """system: the system prompt. It survives every context shift.

    messages: a conversation to go on with, in OpenAI's form: dicts with a "role" and a "content".
    template: Jinja source to use in place of the model's own, or "chatml".
    tools: the functions that the model may call, in OpenAI's form.
    reasoning: switch the model's thinking on or off. None leaves that to the template.
    template_arguments: further variables for the template, such as `reasoning_effort`.
    """

    def __init__(
        self,
        generator: Generator,
        system: str | None = None,
        messages: Iterable[Mapping[str, Any]] = (),
        template: str | None = None,
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        reasoning: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(generator, Generator):
            raise InvalidArgument(f"a chat needs a Generator, not {generator!r}")
        self._generator, model = generator, generator.ctx.model
        self._format = ChatFormat(model, template, tools, reasoning, template_arguments)
        self._source, self._turns = self._format.source, Turns(generator, self._format)
        opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._checked(opening) + self._checked(messages)
        self._turn: Turn | None = None
        self._latest: Job | None = None  # not its Completion, which must end if it is dropped

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation, with as much of the latest answer as there is."""
        return deepcopy(self._with_answer())

    def say(self, text: str, n_predict: int = -1, **options: Any) -> Completion:
        """Add a user's message and answer it. The options are `Generator.complete`'s."""
        return self._answer(self._checked([{"role": "user", "content": text}]), n_predict, options)

    def reply(self, n_predict: int = -1, **options: Any) -> Completion:
        """Answer the messages as they stand. If the last is the assistant's, continue it."""
        return self._answer([], n_predict, options)

    def _answer(self, new: list[Message], n_predict: int, options: Any) -> Completion:
        self._end_turn()
        messages = _some(self._messages + new)
        turn = self._turns.next(messages, self._turn)
        completion = self._generator._submit(turn.prompt, n_predict, **options)
        self._messages, self._turn, self._latest = messages, turn, completion._job
        return completion

    def _with_answer(self) -> list[Message]:
        if not self._latest:
            return self._messages
        *earlier, last = self._messages
        if last["role"] == "assistant":
            return [*earlier, last | {"content": last["content"] + self._latest.text}]
        return [*earlier, last, {"role": "assistant", "content": self._latest.text}]

    def _end_turn(self) -> None:
        if self._latest and self._turn:
            self._latest.close()
            self._turn = self._turns.answered(self._turn, self._latest)
            self._messages, self._latest = self._with_answer(), None

    def _forget_answer(self) -> None:
        """Take back the last message if it is the assistant's, so that `reply` writes another."""
        self._end_turn()
        if self._messages and self._messages[-1]["role"] == "assistant":
            self._messages = self._messages[:-1]

    def _prompt_text(self) -> str:
        """What the template makes of the messages as they stand."""
        return self._format.text(_some(self._with_answer())).replace(MARK, "")

    def _checked(self, messages: Any) -> list[Message]:
        return checked_messages(messages, self._format.can.between_parts)


def _some(messages: list[Message]) -> list[Message]:
    if not messages:
        raise InvalidArgument("there is no message to reply to")
    return messages
