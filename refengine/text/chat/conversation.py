"""A conversation: its messages, and the reply that is being written."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from refengine.errors import InvalidArgument
from refengine.options import whole
from refengine.text.constraints.constraint import constraint_from
from refengine.text.constraints.token_trie import trie_of
from refengine.text.generator import Generator
from refengine.text.request import Request
from refengine.text.sampling import MOST

from .escapes import MARK
from .messages import Message, checked_messages, functions_to_choose
from .prompt_format import PromptFormat
from .reasoning_budget import ReasoningBudget
from .reply import ParsedReply, Reply
from .reply_constraint import constrained
from .reply_format import ReplyFormat
from .reply_stream import stream_for
from .turns import Turn, Turns


class Chat:
    """system: the system prompt. It survives every context shift.

    messages: a conversation to go on with, in OpenAI's form: dicts with a "role" and a "content".
    template: Jinja source to use in place of the model's own, or "chatml".
    tools: the functions that the model may call, in OpenAI's form.
    reasoning: switch the model's thinking on or off. None is on, as in llama.cpp.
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
        self._format = PromptFormat(model, template, tools, reasoning, template_arguments)
        opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._checked(opening) + self._checked(messages)
        self._turn: Turn | None = None
        self._latest: ParsedReply | None = None  # not its Reply, which must end if it is dropped

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation, with as much of the latest reply as there is."""
        return deepcopy(self._with_reply())

    def add(self, *messages: Mapping[str, Any]) -> None:
        """Add messages, such as the results of tool calls, without answering them."""
        checked = self._checked(messages)
        self._end_turn()
        self._messages = self._messages + checked

    def say(self, text: str, n_predict: int = -1, **options: Any) -> Reply:
        """Add a user's message and answer it. The options are `reply`'s."""
        return self._answer(self._checked([{"role": "user", "content": text}]), n_predict, options)

    def reply(self, n_predict: int = -1, **options: Any) -> Reply:
        """Answer the messages as they stand. If the last is the assistant's, continue it.

        The options are `Generator.complete`'s, and these:
        tool_choice: "auto", "none", "required", or one function in OpenAI's form, to call once.
        parallel_tool_calls: whether a reply may have several calls.
        reasoning_budget: the most tokens of reasoning. Then its end is forced. None is no limit.
        """
        return self._answer([], n_predict, options)

    def request(self, n_predict: int = -1, **options: Any) -> tuple[Request, ReplyFormat]:
        """What `reply` would ask of the scheduler, and how to read the text that comes of it."""
        return self._prepared(_some(self._with_reply()), n_predict, options)[1:]

    def _answer(self, new: list[Message], n_predict: int, options: dict[str, Any]) -> Reply:
        functions_to_choose(self._format.tools, options.get("tool_choice"))  # before the turn ends
        self._end_turn()
        messages = _some(self._messages + new)
        turn, request, format = self._prepared(messages, n_predict, options)
        reply = Reply(self._generator.scheduler, request, format)
        self._messages, self._turn, self._latest = messages, turn, reply.parsed
        return reply

    def _prepared(
        self, messages: list[Message], n_predict: int, options: dict[str, Any]
    ) -> tuple[Turn, Request, ReplyFormat]:
        choice, budget = options.pop("tool_choice", None), options.pop("reasoning_budget", None)
        functions, must_call = functions_to_choose(self._format.tools, choice)
        sources = {name: options.pop(name, None) for name in ("json_schema", "regex", "grammar")}
        prompt_format = self._format_for(choice, sources["json_schema"])
        turn = Turns(self._generator, prompt_format).next(messages, self._turn)

        format = prompt_format.of_reply(turn.text, messages[-1])
        format = replace(
            format, functions=functions, strict=self._format.strict, must_call=must_call
        )
        is_parallel = options.pop("parallel_tool_calls", True) and not isinstance(choice, Mapping)
        if format.calls and not is_parallel:
            format = replace(format, calls=replace(format.calls, between=""))
        tokenizer = self._generator.ctx.model.tokenizer
        spelt = format.control_tokens(tokenizer)
        format, constraint = constrained(
            format, constraint_from(tokenizer, **sources, spelt=spelt), tokenizer, spelt
        )
        if budget is not None:
            budget = whole("reasoning_budget", budget, 0, MOST)
            if format.tags.start:
                pieces = trie_of(tokenizer, spelt).pieces
                constraint = ReasoningBudget(budget, format, constraint, pieces)
        request = self._generator.request(
            turn.prompt,
            n_predict,
            **options,
            constraint=constraint,
            stream_for=partial(stream_for, format),
            shift=turn.shift,
            spelt=spelt,
            checkpoints=(turn.n_opening, turn.n_lasting),
            n_lasting=turn.n_lasting,
            exact=not turn.dropped,
        )
        return turn, request, format

    def _format_for(self, tool_choice: Any, json_schema: Any) -> PromptFormat:
        functions, must_call = functions_to_choose(self._format.tools, tool_choice)
        return self._format.for_reply(
            has_tools=bool(functions),
            answer="call" if must_call else "text" if json_schema is None else "json",
        )

    def _with_reply(self) -> list[Message]:
        if not self._latest:
            return self._messages
        *earlier, reply = self._messages
        if reply["role"] != "assistant":
            earlier, reply = self._messages, {"role": "assistant", "content": ""}
        reply = reply | {"content": reply["content"] + self._latest.content()}
        if reasoning := reply.get("reasoning_content", "") + self._latest.reasoning():
            reply["reasoning_content"] = reasoning
        if calls := self._latest.calls():
            reply["tool_calls"] = [call.in_openai_form() for call in calls]
        return [*earlier, reply]

    def _end_turn(self) -> None:
        if self._latest and self._turn:
            self._latest.job.cancel()
            self._turn = self._turn.answered(self._latest.job)
            self._messages, self._latest = self._with_reply(), None

    def take_back(self, n_kept: int) -> None:
        """Forget all but the first messages."""
        self._end_turn()
        self._messages = self._messages[:n_kept]

    def prompt_text(self, tool_choice: Any = None, json_schema: Any = None) -> str:
        """What the template makes of the messages as they stand, for a reply with these options."""
        format = self._format_for(tool_choice, json_schema)
        return format.text(_some(self._with_reply())).replace(MARK, "")

    def prompt_tokens(self, tool_choice: Any = None, json_schema: Any = None) -> list[int]:
        """That text's tokens, whether or not they fit in the context."""
        format = self._format_for(tool_choice, json_schema)
        return Turns(self._generator, format).encode(format.text(_some(self._with_reply())))

    def _checked(self, messages: Any) -> list[Message]:
        return checked_messages(messages, self._format.can.between_parts)


def _some(messages: list[Message]) -> list[Message]:
    if not messages:
        raise InvalidArgument("there is no message to reply to")
    return messages
