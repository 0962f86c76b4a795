"""A JSON Schema, as one of llguidance's grammars.

llguidance gets a copy in one plain form: today's draft, with only the keywords that it enforces,
and with every `$ref` pointing into one table. So it reads nothing that was not checked here.
"""

import json
import math
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .expression import respelt
from .part import Part, blaming, checked_text
from .references import References

MAX_DEPTH = 128  # of schemas in one another, where what a $ref points to is inside it

# A small model that may write any amount of white space often never stops.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_LOWER, _UPPER = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_ENFORCED = {
    *("type", "const", "enum", "multipleOf", "minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "minItems", "maxItems", "required", "minProperties", "maxProperties"),
    *("properties", "patternProperties", "additionalProperties", *_COMBINING, *_LOWER, *_UPPER),
}
# From every draft. Any keyword that is in neither set says nothing about what is valid.
_UNENFORCED = {
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"),
    *("$recursiveRef", "divisibleBy", "disallow", "extends", "x-guidance"),
}
# llguidance holds every number as a float. It reads integers exactly up to here, and others if they
# have no more digits than this, nor more places after the point.
_EXACT, _DIGITS, _PLACES = 2**53, 15, 22

# llguidance's own dates have a 29 February in every year, and a 61st second in every minute.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = f"^(....-(.[^2]-..|12-..|02-([01].|2[0-8]))|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_CALENDAR = {"date": _DAY, "time": "^..:..:[0-5]", "date-time": _DAY + "...:..:[0-5]"}


def json_part(kind: str, schema: Any, is_lenient: bool = False) -> Part:
    """is_lenient: ignore the keywords that cannot be enforced, and do not refuse them."""
    with blaming(kind):
        if isinstance(schema, Mapping):
            schema = json.dumps(dict(schema), allow_nan=False)
        root = json.loads(checked_text(schema, "text or a dict"), parse_constant=_refuse_constant)
        if not isinstance(root, dict):
            raise ValueError(f"it must be a JSON object, not {root!r:.60}")
        return {"json_schema": _Copy(root, is_lenient).whole()}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


class _Copy:
    def __init__(self, root: dict[str, Any], is_lenient: bool) -> None:
        self._root, self._references, self._is_lenient = root, References(root), is_lenient
        self._table: dict[str, Any] = {}  # what each $ref points to
        self._names: dict[int, str] = {}  # in that table, by the id() of the original
        self._copies: dict[int, dict[str, Any]] = {}  # of all the schemas, likewise

    def whole(self) -> dict[str, Any]:
        copy = self._schema(self._root, depth=1)
        self._refuse_circles()
        options = _ONE_LINE | {"lenient": self._is_lenient}
        schemas = list(self._copies.values())
        if _multiples_may_overflow(schemas):
            if not self._is_lenient:
                raise ValueError("multipleOf cannot be enforced for these numbers together")
            for each in schemas:
                each.pop("multipleOf", None)
        # A further property could be spelt "\u0061", and so escape the schema of "a". Without \u,
        # a text lacks only the rare control characters, which a schema or a tool may need.
        needs_controls = self._is_lenient or _has_controls(self._root)
        if any(map(_has_further_properties, schemas)) and not needs_controls:
            options["json_allowed_escapes"] = 'nrbtf\\"'
        return copy | {"$defs": self._table, "x-guidance": options}

    def _schema(self, schema: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, with each $ref followed")
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"a schema is an object, true or false, not {schema!r:.60}")
        if id(schema) in self._copies:  # a $ref has led here too, and copying again could multiply
            return {"$ref": self._reference(schema, depth)}
        copy = self._copies[id(schema)] = {}
        for key, value in _keywords(schema).items():
            try:
                value = _enforceable(key, value, schema)
            except ValueError:
                if self._is_lenient:
                    continue
                raise
            if key == "$ref":
                value = self._reference(self._references.target(schema), depth + 1)
            elif key in ("items", "additionalProperties"):
                value = self._schema(value, depth + 1)
            elif key in ("allOf", "anyOf", "oneOf", "prefixItems"):
                value = [self._schema(each, depth + 1) for each in _a(list, key, value)]
            elif key in ("properties", "patternProperties"):
                named = _a(dict, key, value).items()
                value = {name: self._schema(each, depth + 1) for name, each in named}
            copy[key] = value
        # llguidance takes a oneOf only if it sees that the choices exclude each other, and it looks
        # behind their $refs only if the oneOf has another keyword beside it. This one says nothing.
        if copy.keys() == {"oneOf"} and not self._is_lenient and any(map(_has_ref, copy["oneOf"])):
            copy["minLength"] = 0
        calendar = _CALENDAR.get(str(copy.get("format")))
        if calendar and copy.setdefault("pattern", calendar) != calendar:
            copy["allOf"] = [*copy.get("allOf", ()), {"pattern": calendar}]
        return copy

    def _reference(self, target: Any, depth: int) -> str:
        if (name := self._names.get(id(target))) is None:
            name = self._names[id(target)] = str(len(self._names))
            known = self._copies.get(id(target))
            self._table[name] = self._schema(target, depth) if known is None else known
        return f"#/$defs/{name}"

    def _refuse_circles(self) -> None:
        """A schema may lead back to itself only through a property or an item."""
        leads_to = {}
        for copy in self._copies.values():
            inner = [each for key in _COMBINING - {"$ref"} for each in copy.get(key, ())]
            if "$ref" in copy:
                inner.append(self._table[copy["$ref"].removeprefix("#/$defs/")])
            leads_to[id(copy)] = map(id, inner)
        try:
            TopologicalSorter(leads_to).prepare()
        except CycleError:
            raise ValueError("a $ref leads back to itself, so it defines nothing") from None


def _keywords(schema: dict[str, Any]) -> dict[str, Any]:
    """Those that bear on what is valid, as today's draft names them."""
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
        schema = schema | {"prefixItems": schema["items"]}
        schema["items"] = schema.get("additionalItems", True)
    keys = [key for key in schema if key in _ENFORCED or key in _UNENFORCED]
    if schema.get("uniqueItems") is False:
        keys.remove("uniqueItems")
    # llguidance reads the keywords before and after a combining one apart, though some depend on
    # each other. So they are brought together, in a way that keeps the order of the properties.
    before = keys[: keys.index("properties")] if "properties" in keys else []
    keys.sort(key=lambda key: (0 if key in before else 2) if _combines(key) else 1)
    return {key: schema[key] for key in keys}


def _has_ref(schema: Any) -> bool:
    return isinstance(schema, dict) and "$ref" in schema


def _combines(key: str) -> bool:
    return key in _COMBINING or key in ("const", "enum")


def _enforceable(key: str, value: Any, schema: dict[str, Any]) -> Any:
    """The keyword's value as llguidance must get it, or a ValueError if it would be misread."""
    is_number = type(value) in (int, float)
    if key in _UNENFORCED:
        raise ValueError(f"{key} cannot be enforced")
    if key in ("pattern", "patternProperties"):
        try:
            if key == "pattern":
                return respelt(_a(str, key, value), is_in_schema=True)
            return {respelt(k, is_in_schema=True): v for k, v in _a(dict, key, value).items()}
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    if key in _LOWER | _UPPER and _is_inexact(value):  # so it is rounded, and never outward
        rounding = ROUND_CEILING if key in _LOWER else ROUND_FLOOR
        inward = Context(_DIGITS, rounding, Emin=_DIGITS - 1 - _PLACES)
        if abs(value) < _EXACT:
            return float(inward.plus(Decimal(value)))
        if (value > 0) == (key in _LOWER):
            raise ValueError(f"{key} cannot be enforced from 2^53 on")
        return float(inward.next_toward(Decimal(value), 0))
    if key in ("const", "enum") and (inexact := list(filter(_is_inexact, _leaves(value)))):
        raise ValueError(f"{key} cannot be enforced for a number with the digits of {inexact[0]}")
    if key == "multipleOf" and is_number:
        if not (0 < value < 10**8 and _places(value) <= 8 and value * 10 ** _places(value) < 10**8):
            raise ValueError("multipleOf must be above 0, and have at most 8 digits")
    if key == "minProperties" and is_number:
        # A further property may be written twice, and would then be counted twice.
        required = _a(list, "required", schema.get("required", []))
        is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
        if is_open and value > len(set(required)) + 1:
            raise ValueError("minProperties cannot be enforced beyond one more than are required")
    return value


def _multiples_may_overflow(schemas: list[dict[str, Any]]) -> bool:
    """Where two multipleOf meet, llguidance multiplies them in 32 bits, and lets that overflow."""
    steps = [each["multipleOf"] for each in schemas if type(each.get("multipleOf")) in (int, float)]
    if not steps or not any(map(_may_intersect, schemas)):
        return False
    scale = 10 ** max(map(_places, steps))
    whole = {round(step * scale) for step in steps}
    return bool(math.lcm(*whole) * max(whole) >= 2**32)


def _may_intersect(schema: dict[str, Any]) -> bool:
    has_more = len(schema.keys() - {"type"}) > 1 or len(schema.get("allOf", ())) > 1
    return has_more and bool(schema.keys() & {*_COMBINING, "patternProperties"})


def _has_further_properties(schema: dict[str, Any]) -> bool:
    has_names = schema.keys() & {"properties", "patternProperties", "required"}
    return bool(has_names) and schema.get("additionalProperties") is not False


def _has_controls(root: dict[str, Any]) -> bool:
    texts = "".join(each for each in _leaves(root) if isinstance(each, str))
    return bool(set(texts) & {*map(chr, range(32)), "\x7f"} - set("\n\r\b\t\f"))


def _is_inexact(value: Any) -> bool:
    if type(value) not in (int, float):
        return False
    if abs(value) >= _EXACT or _places(value) > _PLACES:
        return True
    return bool(value % 1 and value != float(f"{value:.{_DIGITS}g}"))


def _places(number: float) -> int:
    """Digits after the point."""
    return max(0, -int(Decimal(str(number)).normalize().as_tuple().exponent))


def _leaves(value: Any) -> list[Any]:
    found = [value]
    for each in found:
        if isinstance(each, dict | list):
            found += each.values() if isinstance(each, dict) else each
    return [each for each in found if not isinstance(each, dict | list)]


def _a(kind: type, key: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{key} must be a {kind.__name__}, not {value!r:.60}")
    return value
