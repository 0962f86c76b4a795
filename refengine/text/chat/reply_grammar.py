"""A grammar for a whole reply, in llguidance's Lark.

Reasoning and content are free. A rule marked [lazy] ends at its first match, so as soon as the
model has written a call's trigger, it is held to a function that exists and to its schema.
"""

import json
import re
from typing import Any

from refengine.errors import InvalidArgument
from refengine.text.constraints.json_schema import json_part
from refengine.text.constraints.part import MAX_CHARACTERS, Part

from .reply_format import SPACE, XML_PARAMETER_END, CallFormat, ReplyFormat, as_text

_ANY = "(?s:.*)"


def reply_grammar(format: ReplyFormat, content: Part | None) -> list[Part]:
    """content: what the content must fit, if anything."""
    tags, calls = format.tags, format.calls
    rules, parts = _call_rules(calls, format.functions) if calls else ([], [])
    start = _pattern(format.before_content)
    if format.must_call:
        answer = "trigger calls"
    elif content:
        answer = f"{start} @content" + " | trigger calls" * bool(calls)
        parts.append(content | {"name": "content"})
    else:
        assert calls  # or there would be nothing to hold the reply to
        answer = "TEXT | trigger calls"
        # Text that starts as reasoning does is reasoning, even if it speaks of a call.
        but = f" & ~{_pattern(SPACE + _literal(tags.start) + _ANY)}" if tags else ""
        rules.append(f"TEXT: {_pattern(format.before_content + _ANY)}{but}")
        if calls.after_content is not None:
            answer += " | text_and_trigger calls"
            ending = _pattern(calls.after_content + calls.trigger)
            rules.append(f"text_and_trigger[lazy]: TEXT {ending}")
    if calls:
        rules.append(f"trigger[lazy]: {_pattern(SPACE + calls.trigger)}")

    reasoning = ""
    if tags:
        opening = "" if format.is_reasoning else SPACE + _literal(tags.start)
        rules.append(f"reasoning[lazy]: {_pattern(opening + _ANY + _literal(tags.end))}")
        gap = _pattern(SPACE) if content and not format.must_call and not start else ""
        reasoning = f"(reasoning {gap})" + "?" * (not format.is_reasoning)
    return [{"lark_grammar": "\n".join([f"start: {reasoning} ({answer})", *rules])}, *parts]


def _call_rules(calls: CallFormat, functions: dict[str, Any]) -> tuple[list[str], list[Part]]:
    more = "" if calls.between is None else f"({_pattern(calls.between)} call)*"
    rules = [f"calls: {_pattern(calls.before_name)} call {more} {_pattern(calls.end)}"]
    parts: list[Part] = []
    room = 16 * MAX_CHARACTERS  # in XML, each parameter's schema repeats its function's $defs

    def json_rule(schema: Any) -> str:
        nonlocal room
        if (room := room - len(json.dumps(schema, default=str))) < 0:
            raise InvalidArgument("tools: too many parameters share $defs of this size")
        parts.append(json_part("tools", schema, is_lenient=True) | {"name": f"json{len(parts)}"})
        return f"@{parts[-1]['name']}"

    choices = []
    for name, schema in functions.items():
        if calls.has_xml_arguments:
            properties = _properties(name, schema)
            arguments = [_xml_parameter(key, schema, json_rule) for key in properties]
            arguments.append('"</function>"')
        else:
            arguments = [json_rule(_closed(schema))]
        choices.append(" ".join([_pattern(_literal(name) + calls.before_arguments), *arguments]))
    rules.append("call: " + " | ".join(choices))
    if calls.has_xml_arguments:
        rules.append(f"xml_text[lazy]: {_pattern(_ANY + _literal(XML_PARAMETER_END))}")
    return rules, parts


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes no arguments besides those that it lists, unless its schema says so."""
    is_composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    lists_them = not schema or ("properties" in schema and not is_composed)
    return ({"additionalProperties": False} if lists_them else {}) | schema | {"type": "object"}


def _properties(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise InvalidArgument(f"the tool {name!r:.60} has parameters that are not a JSON Schema")
    return properties


def _xml_parameter(key: str, function: dict[str, Any], json_rule: Any) -> str:
    schema, end = function["properties"][key], _pattern(_literal(XML_PARAMETER_END))
    if (text := as_text(schema, function)) is None:
        shared = {name: function[name] for name in ("$defs", "definitions") if name in function}
        value = f"{json_rule(shared | {'allOf': [schema]})} {end}"
    elif isinstance(text.get("enum"), list):
        values = (json.dumps(each + XML_PARAMETER_END) for each in text["enum"])
        value = f"({' | '.join(values)})"
    else:
        value = "xml_text"
    start = json.dumps(f"<parameter={key}>\n")
    return f"({start} {value})" + "?" * (key not in function.get("required", ()))


def _literal(text: str) -> str:
    """As `re.escape`, but in a spelling that llguidance reads too."""
    return re.sub(r"[\x00-/:-@\[-^`{-\x7f]", lambda found: rf"\x{ord(found[0]):02x}", text)


def _pattern(expression: str) -> str:
    return "/" + expression.replace("/", r"\/") + "/" if expression else ""
