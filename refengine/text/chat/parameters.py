"""What a function's schema allows as each value, as far as a notation needs to know."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from refengine.text.constraints.json_schema import BOUNDS, Schema, enforced
from refengine.text.constraints.references import References

from .reply_format import Notation

# The keywords that are enforced only in JSON, by the type that they apply to.
_LIMITS = {
    "null": set(),
    "boolean": set(),
    **{type: {*BOUNDS, "multipleOf"} for type in ("integer", "number")},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"prefixItems", "minItems", "maxItems", "uniqueItems"},
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties"},
}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
MAX_TRACKED = 64  # keys of one object: llguidance gives a rule's parameter this many bits


@dataclass(frozen=True)
class Choice:
    """One of the things that a value may be."""

    type: str  # or "any"
    schema: Schema
    is_json: bool = False  # whether it must be spelt as JSON, so that its schema can be enforced

    @property
    def is_bare(self) -> bool:
        """Whether, as an argument in tags, it is a string without quotes."""
        return self.type == "string" and not self.is_json


class Parameters:
    def __init__(self, function: Schema, notation: Notation, is_strict: bool) -> None:
        self.function, self.is_strict, self._references = function, is_strict, References(function)
        self._notation = notation
        # A function takes no arguments besides those that it names, unless its schema says so.
        self.closed, own = function, enforced(function)
        lists_them = not function or ("properties" in own and not _COMBINING & own.keys())
        if lists_them and "additionalProperties" not in own:
            named = dict.fromkeys(own.get("required", ()), True) | own.get("properties", {})
            self.closed = function | {"properties": named, "additionalProperties": False}

    def choices(self, schema: Any, is_argument: bool = False) -> list[Choice]:
        """is_argument: whether the value is a whole argument, and not a part of one."""
        # Gemma's strings and those in tags are unlike JSON's. Such a model is made to write JSON
        # only for a strict function. For another, the limits are waived.
        is_gemma = self._notation.kind == "gemma"
        is_tagged = is_argument and self._notation.kind == "tags"
        waives = not self.is_strict and (is_gemma or is_tagged)
        found, waiting, seen = [], [(schema, frozenset(_LIMITS))], set()
        for each, outer_types in waiting:
            if each is False or (id(each), outer_types) in seen:
                continue
            seen.add((id(each), outer_types))
            own = enforced(each := each if isinstance(each, dict) else {})
            types = outer_types & _types(own)
            if own.get("anyOf") == []:  # which is what "not": {} has become
                continue
            if _is_mixed(own) and not waives:
                found.append(Choice("any", each, is_json=True))
            elif "const" in own or "enum" in own:
                values = [own["const"]] if "const" in own else own["enum"]
                values = [value for value in values if is_of_type(value, types)]
                found += [Choice(_type_of(value), {"const": value}) for value in values]
            elif (inner := self._inner(each)) and "properties" not in own:
                # A value fits all of an allOf, so the first will do if the rest may be waived.
                waiting += [(one, types) for one in own.get("allOf", [])[:1] or inner]
            else:
                for type in sorted(types - {"integer"} if "number" in types else types):
                    is_waived = waives and (is_gemma or type == "string")
                    is_json = _has_limits(own, type) and not is_waived
                    found.append(Choice(type, each if is_json else own, is_json))
        return _told_apart(found, is_tagged and self.is_strict)

    def _inner(self, schema: Schema) -> list[Any]:
        own = enforced(schema)
        inner = [each for key in ("anyOf", "oneOf", "allOf") for each in own.get(key, ())]
        return inner + ([self._references.target(schema)] if "$ref" in own else [])

    def as_one_object(self) -> tuple[Schema, bool]:
        """The arguments' schema without `$ref` or union at its top, and whether nothing is lost."""
        waiting, seen, objects, is_exact = [self.function], set(), [], True
        for each in waiting:
            if isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                own = enforced(each)
                waiting += (inner := self._inner(each))
                objects += [own] if "properties" in own or not inner else []
                is_exact &= not (_is_mixed(own) or _has_limits(own, "object") or inner[1:])
                is_exact &= not own.keys() & {"const", "enum"} and own.get("anyOf") != []
        if len(waiting) == 1:
            return enforced(self.closed), is_exact
        if len(objects) == 1:
            return objects[0], is_exact
        properties: Schema = {}
        for each in objects:
            for key, value in each.get("properties", {}).items():
                properties.setdefault(key, {"anyOf": []})["anyOf"].append(value)
        required = enforced(self.function).get("required", [])
        return {"properties": properties, "required": required}, False

    def schema_of(self, key: str | None, schema: Schema) -> Any:
        """That of a property. key: None for one that is not listed."""
        further = schema.get("additionalProperties", True)
        is_forgotten = further is False and key in schema.get("required", ())
        if not self.is_strict and (is_forgotten or "patternProperties" in schema):
            further = True
        return schema.get("properties", {}).get(key, further)

    def by_itself(self, schema: Schema) -> Schema:
        """A part of the function's schema, with all that a `$ref` in it may point to."""
        if '"$ref"' not in json.dumps(schema):
            return schema
        address = str(self.function.get("$id", "")).partition("#")[0] or "function"
        whole = self.function | {"$id": address, "x-part": schema}
        return {"$ref": f"{address}#/x-part", "$defs": {"function": whole}}


def _told_apart(choices: list[Choice], is_strict_in_tags: bool) -> list[Choice]:
    """Those that could be taken for another choice are spelt as JSON."""
    # llguidance's lexer would go on with just one of two spellings of a list or an object.
    in_json = {each.type for each in choices if each.is_json}
    types = {type for type in ("array", "object") if in_json & {type, "any"}}
    # Any text is a string without quotes, and the parser goes by type alone. It would take -1 for
    # a number, though only a string allows it.
    others = [each for each in choices if not each.is_bare and each.type != "null"]
    if is_strict_in_tags and any(each.schema.keys() - {"type"} for each in others):
        types.add("string")
    return [
        replace(each, is_json=True) if each.type in types and "const" not in each.schema else each
        for each in choices
    ]


def is_of_type(value: Any, types: Iterable[str]) -> bool:
    is_whole = type(value) is float and value.is_integer()
    fitting = {"integer", "number"} if type(value) is int or is_whole else {_type_of(value)}
    return not (fitting | {"any"}).isdisjoint(types)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "array" if isinstance(value, list) else "object")


def _types(schema: Schema) -> set[str]:
    types = schema.get("type", _LIMITS)
    types = {types} if isinstance(types, str) else set(types)
    return types | {"integer"} if "number" in types else types


def _is_mixed(schema: Schema) -> bool:
    """Whether several things must hold at once, where a plain union would need only one."""
    if schema.keys() & _COMBINING:
        return len(schema) > 1 or "oneOf" in schema or len(schema.get("allOf", ())) > 1
    return bool(schema.keys() & {"const", "enum"}) and len(schema.keys() - {"type"}) > 1


def _has_limits(schema: Schema, type: str) -> bool:
    has_too_many = type == "object" and len(schema.get("required", ())) > MAX_TRACKED
    return has_too_many or bool(schema.keys() & _LIMITS[type])
