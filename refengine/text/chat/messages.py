"""Checking what a chat is given: messages, tools and template arguments, in OpenAI's forms.

Each function returns a copy in one usual form, so that later code need not check again.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from refengine.errors import InvalidArgument
from refengine.system.cancellation import check_cancelled
from refengine.text.constraints.part import MAX_CHARACTERS

Message = dict[str, Any]

SYSTEM_ROLES = "system", "developer"
_TEXT_FIELDS = "reasoning_content", "name", "tool_call_id"
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"  # servers and templates differ
_NOT_READ = "audio", "function_call", "images", "refusal"  # a template would drop them unseen
_SET_BY_CHAT = "messages", "tools", "add_generation_prompt", "bos_token", "eos_token"
_MAX_DEPTH = 64  # of lists and dicts in one another; templates walk them by recursion


def checked_messages(messages: Any, between_parts: str) -> list[Message]:
    """between_parts: what joins a content that comes as several parts."""
    return [_message(each, between_parts) for each in _listed("messages", messages)]


def checked_tools(tools: Any) -> tuple[list[dict[str, Any]], frozenset[str]]:
    """The tools with just the fields that llama.cpp gives a template, and which are strict."""
    checked, names, strict = [], set(), set()
    for tool in _listed("tools", () if tools is None else tools):
        function = _function("a tool", tool)
        name, description = function["name"], function.get("description") or ""
        parameters = function.get("parameters") or {}
        if not isinstance(description, str) or not isinstance(parameters, Mapping):
            raise InvalidArgument(
                f"the tool {name!r:.60} must have text as its description, and a JSON Schema as "
                "its parameters"
            )
        if name in names or not re.fullmatch(r'[^\s"\\\x00-\x1f]+', name):
            raise InvalidArgument(
                f"a tool needs a name of its own, with no space, quote or backslash: {name!r:.60}"
            )
        names.add(name)
        if not isinstance(function.get("strict"), bool | None):
            raise InvalidArgument(f"the tool {name!r:.60} must have true or false as its strict")
        if function.get("strict"):
            strict.add(name)
        function = {"name": name, "description": description, "parameters": _copy(parameters)}
        checked.append({"type": "function", "function": function})
    if len(json.dumps(checked, default=str)) > MAX_CHARACTERS:
        raise InvalidArgument(f"the tools are over the limit of {MAX_CHARACTERS} characters")
    return checked, frozenset(strict)


def functions_to_choose(tools: list[dict[str, Any]], choice: Any) -> tuple[dict[str, Any], bool]:
    """The schema of each function that a reply may call, and whether it must call one."""
    functions = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if choice in (None, "auto", "none"):
        return {} if choice == "none" else functions, False
    if not functions:
        raise InvalidArgument("tool_choice asks for a call, but there are no tools")
    if choice == "required":
        return functions, True
    if isinstance(choice, str):
        raise InvalidArgument(
            f'tool_choice is "auto", "none", "required" or a function, not {choice!r:.60}'
        )
    if (name := _function("tool_choice", choice)["name"]) not in functions:
        raise InvalidArgument(f"tool_choice names {name!r:.60}, which is not among the tools")
    return {name: functions[name]}, True


def checked_arguments(arguments: Any) -> dict[str, Any]:
    arguments = {} if arguments is None else arguments
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise InvalidArgument(f"template arguments are a dict by name, not {arguments!r:.60}")
    for name in _SET_BY_CHAT:
        if name in arguments:
            raise InvalidArgument(f"{name!r} cannot be a template argument: the chat sets it")
    return dict(_copy(arguments))


def arguments_of(call: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a checked tool call, whether they came as JSON or as a dict.

    A client sends back even a call that was cut short. Its text then becomes the one argument,
    so that the conversation goes on and the model sees what went wrong.
    """
    arguments = call["function"]["arguments"]
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return dict(_copy(parsed)) if isinstance(parsed, dict) else {"invalid_json": arguments}


def _message(given: Any, between_parts: str) -> Message:
    check_cancelled()
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InvalidArgument(f'a message is a dict with a "role" and a "content": {given!r:.60}')
    given = _with_one_reasoning(given)
    for key in filter(given.get, _NOT_READ):
        raise InvalidArgument(f"a message's {key} is not implemented")
    if "content" not in given and not (given.get("tool_calls") or given.get("reasoning_content")):
        raise InvalidArgument(f'this message has no "content": {given!r:.60}')
    message = {"role": given["role"].strip().lower()}
    message["content"] = _text(given.get("content"), between_parts)
    for key, value in given.items():
        # Clients write null, "" or [] for a field that is absent, and templates ask `is defined`.
        if key in message or value is None or (key in (*_TEXT_FIELDS, "tool_calls") and not value):
            continue
        if key in _TEXT_FIELDS and not isinstance(value, str):
            raise InvalidArgument(f"a message's {key} must be text, not {value!r:.60}")
        is_calls = key == "tool_calls"
        message[key] = [_call(each) for each in _listed(key, value)] if is_calls else _copy(value)
    return message


def _with_one_reasoning(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if key not in _REASONING_FIELDS}
    for key in filter(given.get, _REASONING_FIELDS):
        if message.setdefault("reasoning_content", given[key]) != given[key]:
            raise InvalidArgument(f"a message has a {key}, and other reasoning beside it")
    return message


def _text(content: Any, between_parts: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple) or not all(isinstance(p, Mapping) for p in content):
        raise InvalidArgument(f"a message's content must be text, not {content!r:.60}")
    # A search for tools gives references to them. All tools are in the prompt already.
    content = [{"text": p.get("name")} if p.get("type") == "tool_reference" else p for p in content]
    for part in content:
        if (kind := part.get("type", "text")) != "text":
            raise InvalidArgument(f"a message's content must be text, not a part of {kind!r:.60}")
        if not isinstance(part.get("text"), str):
            raise InvalidArgument(f'a part of a message\'s content has no "text": {part!r:.60}')
    return between_parts.join(part["text"] for part in content)


def _call(given: Any) -> dict[str, Any]:
    function = _function("a tool call", given)
    arguments, id = function.get("arguments"), given.get("id")
    if not isinstance(arguments, str | Mapping | None) or not isinstance(id, str | None):
        raise InvalidArgument(
            f"a tool call has text as its id, and JSON or a dict as its arguments: {given!r:.60}"
        )
    function = {"name": function["name"], "arguments": _copy(arguments or "{}")}
    return {"type": "function", "function": function} | ({"id": id} if id else {})


def _function(what: str, given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping) and (kind := given.get("type", "function")) != "function":
        raise InvalidArgument(f'{what} must have the type "function", not {kind!r:.60}')
    function = given.get("function") if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidArgument(
            f'{what} is a dict with a "function" that has a "name": {given!r:.60}'
        )
    return function


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise InvalidArgument(f"{name} must be a list, not {items!r:.60}")
    return list(items)


def _copy(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise InvalidArgument(f"lists and dicts are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {key: _copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_copy(item, depth + 1) for item in value]
    return value
