"""Grammars for a reply, in llguidance's Lark.

Reasoning and content are free. A rule marked [lazy] ends at its first match, so as soon as the
model has written a call's trigger, it is held to a function that exists and to its schema.
"""

import json
import re
from functools import partial
from typing import Any

from refengine.errors import InvalidArgument
from refengine.text.constraints.json_schema import json_part
from refengine.text.constraints.part import MAX_CHARACTERS, Part

from .reply_format import MAX_SPACE, SPACE, XML_PARAMETER_END, CallFormat, ReplyFormat, as_text

_ANY = "(?s:.*)"
_ANY_SPACE = r"\s*"

# In XML, a string and the list of parameters are not JSON, so no compiled schema checks them.
_NOT_IN_XML = set(
    """$ref allOf anyOf const dependencies dependentRequired dependentSchemas enum format if
    maxLength maxProperties minLength minProperties not oneOf pattern patternProperties
    propertyNames""".split()
)


def reply_grammar(format: ReplyFormat) -> list[Part]:
    """A reply that may call functions. Its content, if it may have any, is free."""
    tags, calls = format.tags, format.calls
    assert calls  # or there would be nothing to hold the reply to
    rules, parts = _call_rules(calls, format.functions, format.strict)
    rules.append(f"trigger[lazy]: {_pattern(SPACE + calls.trigger)}")
    answer = "trigger calls"
    if not format.must_call:
        answer += " | TEXT"
        text = _pattern(format.before_content + _ANY)
        if tags:  # Text that starts as reasoning does is reasoning, even if it speaks of a call.
            text += f" & ~{_pattern(SPACE + _literal(tags.start) + _ANY)}"
        if calls.after_content is not None:
            answer += " | text_and_trigger calls"
            ending = _pattern(calls.after_content + calls.trigger)
            rules.append(f"text_and_trigger[lazy]: TEXT {ending}")
        elif tags:  # The parser looks for a call behind any white space that follows reasoning.
            text += f" & ~{_pattern(_ANY_SPACE + calls.trigger + _ANY)}"
        rules.append(f"TEXT: {text}")
    return [_after_reasoning(format, gap="", rest=f"({answer})", rules=rules), *parts]


def opening_grammar(format: ReplyFormat) -> list[Part]:
    """All that comes before the content."""
    gap = ""
    if format.gap and not format.before_content:
        gap = _pattern(f"[{_literal(format.gap)}]{{0,{MAX_SPACE}}}")
    return [_after_reasoning(format, gap=gap, rest=_pattern(format.before_content), rules=[])]


def not_content(format: ReplyFormat, is_first: bool) -> str:
    """A pattern for the starts that make a text reasoning or a call, or "" if there are none.

    is_first: whether nothing comes before the text.
    """
    starts = [_literal(format.tags.start)] if format.tags and is_first else []
    if calls := format.calls:
        names = "|".join(map(_literal, format.functions))
        starts.append(f"{calls.trigger}{calls.before_name}({names}){calls.before_arguments}")
    return f"{SPACE}({'|'.join(starts)})" if starts and not format.before_content else ""


def _after_reasoning(format: ReplyFormat, gap: str, rest: str, rules: list[str]) -> Part:
    if tags := format.tags:
        opening = "" if format.is_reasoning else SPACE + _literal(tags.start)
        rules = [*rules, f"reasoning[lazy]: {_pattern(opening + _ANY + _literal(tags.end))}"]
        rest = f"(reasoning {gap})" + "?" * (not format.is_reasoning) + f" {rest}"
    return {"lark_grammar": "\n".join([f"start: {rest}", *rules])}


def _call_rules(
    calls: CallFormat, functions: dict[str, Any], strict: frozenset[str]
) -> tuple[list[str], list[Part]]:
    more = "" if calls.between is None else f"({_pattern(calls.between)} call)*"
    rules = [f"calls: {_pattern(calls.before_name)} call {more} {_pattern(calls.end)}"]
    parts: list[Part] = []
    room = 16 * MAX_CHARACTERS  # in XML, each parameter's schema repeats its function's $defs

    def json_rule(schema: Any, is_lenient: bool) -> str:
        nonlocal room
        if (room := room - len(json.dumps(schema, default=str))) < 0:
            raise InvalidArgument("tools: too many parameters share $defs of this size")
        parts.append(json_part("tools", schema, is_lenient) | {"name": f"json{len(parts)}"})
        return f"@{parts[-1]['name']}"

    choices = []
    for name, schema in functions.items():
        rule_for = partial(json_rule, is_lenient=name not in strict)
        if calls.has_xml_arguments:
            properties = _properties(name, schema)
            if name in strict:
                _refuse_unchecked(name, schema)
            arguments = [_xml_parameter(key, schema, rule_for) for key in properties]
            arguments.append('"</function>"')
        else:
            arguments = [rule_for(_closed(schema))]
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


def _refuse_unchecked(name: str, function: dict[str, Any]) -> None:
    """For a strict function whose arguments are XML."""
    properties, keywords = function.get("properties", {}), set(function)
    for schema in properties.values():
        if (text := as_text(schema, function)) is not None:
            # `as_text` has followed an anyOf or a $ref, and the grammar lists an enum's values.
            keywords |= (schema.keys() | text.keys()) - {"anyOf", "$ref", "enum"}
    unchecked = keywords & _NOT_IN_XML
    if not all(isinstance(key, str) and key in properties for key in function.get("required", ())):
        unchecked.add("required")
    if unchecked:
        raise InvalidArgument(
            f"the tool {name!r:.60} is strict, but {min(unchecked)!r} cannot be enforced there, "
            "since this model writes arguments in XML"
        )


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
