"""What a function's schema allows as each value, as far as a notation needs to know."""

import json
from dataclasses import dataclass
from typing import Any

from refengine.text.constraints.references import References

from .reply_format import Notation

Schema = dict[str, Any]

# The keywords that only llguidance's own JSON can enforce, by the type that they apply to.
_LIMITS = {
    "null": set(),
    "boolean": set(),
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"prefixItems", "minItems", "maxItems", "contains", "uniqueItems"},
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"},
}
_SHAPING = {"type", "const", "enum", "properties", "required", "additionalProperties", "items"}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_KEYWORDS = _SHAPING.union(_COMBINING, *_LIMITS.values())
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
        # A function takes no arguments besides those that it lists, unless its schema says so.
        lists_them = not function or ("properties" in function and not _COMBINING & function.keys())
        self.closed = ({"additionalProperties": False} if lists_them else {}) | function

    def choices(self, schema: Any, is_argument: bool = False) -> list[Choice]:
        """is_argument: whether the value is a whole argument, and not a part of one."""
        # Gemma's strings and those in tags are unlike JSON's. Such a model is made to write JSON
        # only for a strict function. For another, the limits are waived.
        is_gemma = self._notation.kind == "gemma"
        waives = not self.is_strict and (
            is_gemma or (is_argument and self._notation.kind == "tags")
        )
        found, waiting, seen = [], [schema], set()
        for each in waiting:
            if each is False or id(each) in seen:
                continue
            seen.add(id(each))
            each = each if isinstance(each, dict) else {}
            types = _types(each)
            if _is_mixed(each) and not waives:
                found.append(Choice("any", each, is_json=True))
            elif "const" in each or "enum" in each:
                values = [each["const"]] if "const" in each else each["enum"]
                values = [value for value in values if is_of_type(value, types)]
                found += [Choice(_type_of(value), {"const": value}) for value in values]
            elif (inner := self._inner(each)) and "properties" not in each:
                waiting += inner
            else:
                for type in types:
                    is_waived = waives and (is_gemma or type == "string")
                    found.append(Choice(type, each, _has_limits(each, type) and not is_waived))
        return found

    def _inner(self, schema: Schema) -> list[Any]:
        inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
        return inner + ([self._references.target(schema)] if "$ref" in schema else [])

    def as_one_object(self) -> tuple[Schema, bool]:
        """The arguments' schema without `$ref` or union at its top, and whether nothing is lost."""
        waiting, seen, objects, is_exact = [self.function], set(), [], True
        for each in waiting:
            if isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                waiting += (inner := self._inner(each))
                objects += [each] if "properties" in each or not inner else []
                is_exact &= not (_is_mixed(each) or _has_limits(each, "object") or inner[1:])
                is_exact &= not each.keys() & {"const", "enum"}
        if len(waiting) == 1:
            return self.closed, is_exact
        if len(objects) == 1:
            return objects[0], is_exact
        properties: Schema = {}
        for each in objects:
            for key, value in each.get("properties", {}).items():
                properties.setdefault(key, {"anyOf": []})["anyOf"].append(value)
        return {"properties": properties}, False

    def by_itself(self, schema: Schema) -> Schema:
        """A part of the function's schema, with all that a `$ref` in it may point to."""
        if '"$ref"' not in json.dumps(schema):
            return schema
        address = str(self.function.get("$id", "function")).partition("#")[0]
        whole = self.function | {"$id": address, "x-part": schema}
        return {"$ref": f"{address}#/x-part", "$defs": {"function": whole}}


def schema_of(key: str, schema: Schema) -> Any:
    further = schema.get("additionalProperties", True)
    if further is False and key in schema.get("required", ()):  # it only forgot to list it
        further = True
    return schema.get("properties", {}).get(key, further)


def is_of_type(value: Any, types: list[str]) -> bool:
    is_whole = type(value) is float and value.is_integer()
    fitting = {"integer", "number"} if type(value) is int or is_whole else {_type_of(value)}
    return not (fitting | {"any"}).isdisjoint(types)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "array" if isinstance(value, list) else "object")


def _types(schema: Schema) -> list[str]:
    types = schema.get("type", list(_LIMITS))
    types = types if isinstance(types, list) else [types]
    if unknown := [each for each in types if each not in (*_LIMITS, "integer")]:
        raise ValueError(f"{unknown[0]!r:.60} is not a type")
    return list(types)


def _is_mixed(schema: Schema) -> bool:
    """Whether several things must hold at once, where a plain union would need only one."""
    if schema.keys() & {"not", "if"}:
        return True
    keywords = schema.keys() & _KEYWORDS
    if keywords & _COMBINING:
        return len(keywords) > 1 or "oneOf" in keywords or len(schema.get("allOf", ())) > 1
    return bool(keywords & {"const", "enum"}) and len(keywords - {"type"}) > 1


def _has_limits(schema: Schema, type: str) -> bool:
    if type == "object" and len(schema.get("required", ())) > MAX_TRACKED:
        return True
    is_tuple = type == "array" and isinstance(schema.get("items"), list)  # in the older drafts
    return is_tuple or bool(schema.keys() & _LIMITS.get(type, _LIMITS["number"]))
