"""What a chat template can show, found by giving it short conversations and reading the results.

A template that meets what it was not written for may refuse it, fail, or leave it out in silence.
All three count as being unable.
"""

from typing import Any

from refengine.errors import Error

from .messages import Message
from .reply_format import GENERIC, call_format, reasoning_tags
from .template import Runaway, Template

# Words that no template has of its own.
_SYSTEM, _LATER, _ASKED, _AGAIN, _ANSWER, _THOUGHT, _VALUE, _RESULT, _ABOUT = (
    f"zq{n}zq" for n in range(9)
)
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any."}},
    "required": ["key"],
}
_TOOL = {
    "type": "function",
    "function": {"name": "look_up", "description": _ABOUT, "parameters": _PARAMETERS},
}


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

        self.reasoning_tags = reasoning_tags(source + self._text([asked]))

        # Tools
        self.tools = self._shows([asked], _ABOUT, tools=[_TOOL])
        as_dict = self._text([asked, *_call({"key": _VALUE})], [_TOOL])
        as_json = self._text([asked, *_call(f'{{"key": "{_VALUE}"}}')], [_TOOL])
        is_pythons = f"{{'key': '{_VALUE}'}}" in as_dict  # it printed what it took for a text
        self.dict_arguments = _VALUE in as_dict and not (is_pythons and _VALUE in as_json)
        self.tool_calls = _VALUE in as_dict + as_json
        arguments = {"key": _VALUE} if self.dict_arguments else f'{{"key": "{_VALUE}"}}'
        self.tool_results = _RESULT in as_dict + as_json
        example = (as_dict if self.dict_arguments else as_json).partition(_ASKED)[2]
        self.call_format = call_format(example, "look_up") if self.tools else GENERIC
        self.any_id = self._shows([asked, *_call(arguments, "call_0")], _ASKED, tools=[_TOOL])
        self.system_after_results = self._shows(
            [system, asked, *_call(arguments)], _SYSTEM, tools=[_TOOL]
        )

    def in_its_form(self, message: Message) -> Message:
        if self.needs_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.needs_reasoning and message["role"] == "assistant":
            message = {"reasoning_content": ""} | message
        return message

    def _text(self, messages: list[Message], tools: Any = None) -> str:
        try:
            return self._template.render([self.in_its_form(each) for each in messages], tools)
        except Runaway:  # each further question would take as long
            raise
        except Error:
            return ""

    def _shows(self, messages: list[Message], *words: str, tools: Any = None) -> bool:
        text = self._text(messages, tools)
        return all(word in text for word in words)


def _from(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _call(arguments: Any, id: str = "abcdefghi") -> list[Message]:
    call = {"type": "function", "function": {"name": "look_up", "arguments": arguments}, "id": id}
    result = _from("tool", _RESULT) | {"name": "look_up", "tool_call_id": id}
    return [_from("assistant", "") | {"tool_calls": [call]}, result]
