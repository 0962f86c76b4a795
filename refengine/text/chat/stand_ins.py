"""Rewriting messages for a template that lacks a role or a field, so that none is lost."""

import hashlib
from typing import Any, Literal

from .abilities import Abilities
from .call_formats import GENERIC, Writer, as_json
from .messages import SYSTEM_ROLES, Message, arguments_of

AnswerKind = Literal["text", "json", "call"]  # what a reply must be once it has its results


def adapted(messages: list[Message], can: Abilities) -> list[Message]:
    """The messages must be checked ones. They are not changed."""
    messages = [_with_calls_adapted(message, can) for message in messages]
    n_leading = n_system_messages(messages)
    leading, rest = messages[:n_leading], messages[n_leading:]
    if len(leading) > 1 and not (can.two_systems and can.system):
        leading = [leading[0] | {"content": "\n\n".join(each["content"] for each in leading)}]

    lacking = set() if can.late_system else set(SYSTEM_ROLES)
    lacking |= set() if can.tool_results else {"tool"}
    if not can.system:
        return _said_by_user(leading + rest, lacking)
    rest = _said_by_user(rest, lacking)
    if leading and rest and rest[-1]["role"] == "tool" and not can.system_after_results:
        # Mistral-Nemo puts the system prompt into the last message, but only if it is a user's.
        at = max((i for i, each in enumerate(rest) if each["role"] == "user"), default=0)
        content = "\n\n".join(each["content"] for each in (*leading, rest[at]))
        return [*rest[:at], rest[at] | {"content": content}, *rest[at + 1 :]]
    return leading + rest


def with_tools_described(
    messages: list[Message], tools: list[dict[str, Any]], can: Abilities, answer: AnswerKind
) -> list[Message]:
    """For a template that does not list tools, or whose own format of calls we cannot read."""
    lines = ["You can call these functions:", *(as_json(tool["function"]) for tool in tools)]
    lines += [f"To call one, write {can.example_call}", "Otherwise, answer directly."]
    example = _example(answer) if can.call_format is GENERIC else []
    if example:
        lines.append("The first exchange is only an example, with functions that you do not have.")
    n = n_system_messages(messages)
    content = "\n\n".join([*(each["content"] for each in messages[:n]), "\n".join(lines)])
    return [{"role": "system", "content": content}, *example, *messages[n:]]


def _example(answer: AnswerKind) -> list[Message]:
    """A small model copies its last turn. Without this it never calls, or else never stops."""

    def calling(name: str, arguments: dict[str, str]) -> Message:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    text = "It is 09:30."
    last = {"role": "assistant", "content": as_json({"answer": text}) if answer == "json" else text}
    return [
        {"role": "user", "content": "What time is it in UTC?"},
        calling("get_time", {"zone": "UTC"}),
        {"role": "tool", "content": "09:30"},
        calling("final_answer", {"answer": text}) if answer == "call" else last,
    ]


def with_calls_in_content(message: Message, write: Writer) -> Message:
    """For an adapted message. It comes after escaping, since a call has special tokens."""
    calls = write([each["function"] for each in message["tool_calls"]])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], calls]))}


def n_system_messages(messages: list[Message]) -> int:
    """How many messages at the start make up the system prompt."""
    others = (i for i, each in enumerate(messages) if each["role"] not in SYSTEM_ROLES)
    return next(others, len(messages))


def _said_by_user(messages: list[Message], roles: set[str]) -> list[Message]:
    """Such a message joins the user's next to it, since many templates want turns to alternate."""
    groups: list[list[Message]] = []
    for message in messages:
        pair = {message["role"], groups[-1][-1]["role"]} if groups else set()
        if pair & roles and pair <= roles | {"user"}:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [
        {"role": "user", "content": "\n".join(map(_as_users_text, group))}
        if len(group) > 1 or group[0]["role"] in roles
        else group[0]
        for group in groups
    ]


def _as_users_text(message: Message) -> str:
    if message["role"] != "tool":
        return str(message["content"])
    named = {"name": message["name"]} if "name" in message else {}
    return as_json({"tool_result": named | {"content": message["content"]}})


def _with_calls_adapted(message: Message, can: Abilities) -> Message:
    if message["role"] == "tool" and can.tool_calls and not can.any_id:
        message = message | {"tool_call_id": _nine_characters(message.get("tool_call_id", ""))}
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [_call(each, can) for each in message["tool_calls"]]}


def _call(call: dict[str, Any], can: Abilities) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if can.dict_arguments or not can.tool_calls:
        arguments = arguments_of(call)
    elif not isinstance(arguments, str):
        arguments = as_json(arguments)
    call = call | {"function": call["function"] | {"arguments": arguments}}
    return call if can.any_id else call | {"id": _nine_characters(call.get("id", ""))}


def _nine_characters(id: str) -> str:
    """Mistral's templates refuse any other id, and a conversation may have begun elsewhere."""
    return id if len(id) == 9 else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]
