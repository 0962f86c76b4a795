"""Translating another dialect's conversation to OpenAI's chat."""

from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict

from refengine.system.cancellation import check_cancelled

from .bodies import Body, ChatCompletion
from .refusals import Refusal, not_implemented


class OtherChat(Body):
    """The fields that it does not know go on to `ChatCompletion`."""

    model_config = ConfigDict(extra="allow")

    def as_chat(self, messages: list[dict[str, Any]], **translated: Any) -> ChatCompletion:
        """None leaves a field as the client sent it."""
        for message in messages:
            message["reasoning_content"] = "".join(message.get("reasoning_content", ()))
        given = {name: value for name, value in translated.items() if value is not None}
        given |= {"messages": messages, "original": self}
        chat = ChatCompletion.model_validate((self.model_extra or {}) | given)
        if chat.n > 1:
            raise not_implemented("n", "n")
        return chat


def text_parts(content: Any, param: str, *types: str) -> list[dict[str, str]]:
    """As a chat has them. types: a dialect's other names for a part that is text."""
    check_cancelled()
    if content is None or isinstance(content, str):
        return [] if content is None else [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise Refusal(f"a content is a text or a list of parts, not {content!r:.60}", param=param)
    for part in content:
        if (kind := part.get("type")) not in ("text", *types):
            raise not_implemented(f"content of the type {kind!r:.60}", param)
        if not isinstance(part.get("text"), str):
            raise Refusal(f'a part of a content has no "text": {part!r:.60}', param=param)
    return [{"type": "text", "text": part["text"]} for part in content]


def add_message(
    messages: list[dict[str, Any]],
    role: str,
    content: Sequence[Any] = (),
    reasoning: Sequence[Any] = (),
    tool_calls: Sequence[Any] = (),
) -> None:
    """Blocks of one role that follow one another make one message."""
    if not all(isinstance(text, str) for text in reasoning):
        raise Refusal("reasoning must be text")
    if not messages or messages[-1]["role"] != role or isinstance(messages[-1]["content"], str):
        messages.append({"role": role, "content": []})
    message = messages[-1]
    message["content"] += content
    message.setdefault("tool_calls", []).extend(tool_calls)
    message.setdefault("reasoning_content", []).extend(reasoning)  # `as_chat` joins it
