"""What a chat template can show, found by giving it short conversations and reading the results.

A template that meets what it was not written for may refuse it, fail, or leave it out in silence.
All three count as being unable.
"""

from typing import Any

from refengine.errors import Error

from .call_formats import (
    GENERIC,
    ID,
    NAME,
    PARAMETERS,
    Calls,
    Writer,
    as_generic,
    as_json,
    call_format,
    calls_alone,
    writer_for,
)
from .messages import Message
from .tags import tags_in
from .template import Runaway, Template

# Words that no template has of its own.
_SYSTEM, _LATER, _ASKED, _AGAIN, _ANSWER, _THOUGHT, _VALUE, _RESULT, _ABOUT = (
    f"zq{n}zq" for n in range(9)
)
_FUNCTION = {"name": NAME, "description": _ABOUT, "parameters": PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class Abilities:
    def __init__(self, template: Template, source: str) -> None:
        self._template = template
        self.needs_parts = self.needs_reasoning = False
        system, later = _from("system", _SYSTEM), _from("system", _LATER)
        asked, again = _from("user", _ASKED), _from("user", _AGAIN)
        answer = _from("assistant", _ANSWER)

        # How a message must be written
        parts = [{"type": "text", "text": text} for text in (_ASKED, _AGAIN)]
        if not self._shows([asked], _ASKED):
            self.needs_parts = True
            self.needs_parts = self._shows([asked], _ASKED)
        between = self._text([_from("user", parts)]).partition(_ASKED)[2].partition(_AGAIN)
        self.between_parts = between[0] if between[1] and not between[0].strip() else "\n"
        if not self._shows([asked, answer, again], _ANSWER):
            self.needs_reasoning = True
            self.needs_reasoning = self._shows([asked, answer, again], _ANSWER)

        # System messages
        self.system = self._shows([system, asked], _SYSTEM)
        self.two_systems = self._shows([system, later, asked], _SYSTEM, _LATER)
        self.late_system = self._shows([system, asked, answer, later, again], _SYSTEM, _LATER)

        self.tags = tags_in(source + self._text([asked]))

        # Tools
        self.tools = self._shows([asked], _ABOUT, tools=_TOOLS)
        as_dict = self._text([asked, *_call({"key": _VALUE})], _TOOLS)
        as_text = self._text([asked, *_call(as_json({"key": _VALUE}))], _TOOLS)
        is_pythons = f"{{'key': '{_VALUE}'}}" in as_dict  # it printed what it took for a text
        self.dict_arguments = _VALUE in as_dict and not (is_pythons and _VALUE in as_text)
        self.tool_calls = _VALUE in as_dict + as_text
        arguments = {"key": _VALUE} if self.dict_arguments else as_json({"key": _VALUE})
        self.tool_results = _RESULT in as_dict + as_text
        self.any_id = self._shows([asked, *_call(arguments, "call_0")], _ASKED, tools=_TOOLS)
        self.system_after_results = self._shows(
            [system, asked, *_call(arguments)], _SYSTEM, tools=_TOOLS
        )

        # The format of calls, and how to write them where the template does not
        write = self._written if self.tool_calls else writer_for(source)
        plain = self._last(answer) if self.tool_calls else ""
        found = write and call_format(write, plain, self.tags, source)
        self.call_format = found or GENERIC
        self.write_calls: Writer = write if write and found else as_generic
        self.example_call = ""  # for a system prompt, if the template does not describe tools
        if not (found and self.tools):
            example = self.write_calls([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
            if found:
                end_of_turn = plain.partition(_ANSWER)[2] or _ANSWER
                example = calls_alone(example, plain, self.tags).partition(end_of_turn)[0]
            self.example_call = example

    def in_its_form(self, message: Message) -> Message:
        if self.needs_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.needs_reasoning and message["role"] == "assistant":
            message = {"reasoning_content": ""} | message
        return message

    def _written(self, calls: Calls) -> str:
        if not self.dict_arguments:
            calls = [each | {"arguments": as_json(each["arguments"])} for each in calls]
        return self._last(_calling(calls, ID))

    def _last(self, message: Message) -> str:
        text = self._text([_from("user", _ASKED), message], _TOOLS, opens_answer=False)
        return text.rpartition(_ASKED)[2]

    def _text(self, messages: list[Message], tools: Any = None, opens_answer: bool = True) -> str:
        try:
            return self._template.render(list(map(self.in_its_form, messages)), tools, opens_answer)
        except Runaway:  # each further question would take as long
            raise
        except Error:
            return ""

    def _shows(self, messages: list[Message], *words: str, tools: Any = None) -> bool:
        text = self._text(messages, tools)
        return all(word in text for word in words)


def _from(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _calling(calls: Calls, id: str) -> Message:
    tool_calls = [{"type": "function", "function": each, "id": id} for each in calls]
    return _from("assistant", "") | {"tool_calls": tool_calls}


def _call(arguments: Any, id: str = ID) -> list[Message]:
    result = _from("tool", _RESULT) | {"name": NAME, "tool_call_id": id}
    return [_calling([{"name": NAME, "arguments": arguments}], id), result]
