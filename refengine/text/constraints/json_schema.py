"""Checking a JSON Schema, and bringing it into one plain form.

That form is a table of schemas, which name each other by their place in it. Each has just an allOf,
an anyOf or a oneOf, or else has none of them. They are in today's draft, and have only the keywords
that can be enforced. So a grammar is written from nothing that was not checked here.
"""

import json
import math
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from refengine.system.cancellation import check_cancelled

from .part import Part, blaming, checked_text
from .references import References

MAX_DEPTH = 128  # of schemas in one another, where what a $ref points to is inside it

Schema = dict[str, Any]

ANYTHING, NOTHING = 0, 1  # the first two in every table
_KINDS_OF_TYPE = {name: [name] for name in ("null", "integer", "string", "array", "object")}
_KINDS_OF_TYPE |= {"boolean": ["true", "false"], "number": ["integer", "fraction"]}
KINDS = frozenset(kind for each in _KINDS_OF_TYPE.values() for kind in each)  # none overlap

BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_COMBINING = "allOf", "anyOf", "oneOf"
_WITH_A_SCHEMA = "items", "additionalProperties", "propertyNames"
# With what each one's value must be.
_ENFORCED: dict[str, Any] = {
    **dict.fromkeys(["$ref", "const", *_WITH_A_SCHEMA], object),
    **dict.fromkeys([*_COMBINING, "enum", "prefixItems", "required"], list),
    **dict.fromkeys([*BOUNDS, *_COUNTS, "multipleOf"], int | float),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["pattern", "format"], str),
    "type": str | list,
    "uniqueItems": bool,
}
# From every draft. Any keyword that is in neither says nothing about what is valid.
_UNENFORCED = {
    *("not", "if", "contains", "unevaluatedItems", "unevaluatedProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef", "divisibleBy"),
    *("disallow", "extends", "x-guidance"),
}


class PlainSchema(NamedTuple):
    table: list[Schema]
    root: int
    is_lenient: bool
    any_order: bool


def json_part(kind: str, schema: Any, is_lenient: bool = False, any_order: bool = False) -> Part:
    """is_lenient: bar no valid value, and so ignore what cannot be enforced, not refuse it.

    any_order: let an object's properties come in any order, not only in the schema's.
    """
    with blaming(kind):
        if isinstance(schema, Mapping):
            schema = json.dumps(dict(schema), allow_nan=False)
        text = checked_text(schema, "text or a dict")
        root = json.loads(text, parse_float=_finite, parse_constant=_finite)
        if not isinstance(root, dict):
            raise ValueError(f"it must be a JSON object, not {root!r:.60}")
        table = _Table(root, is_lenient)
        id = table.schema(root, depth=1)
        table.refuse_circles()
        return {"schema": PlainSchema(table.schemas, id, is_lenient, any_order)}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.60} is not a finite number")
    return number


class _Table:
    def __init__(self, root: Schema, is_lenient: bool) -> None:
        self._references, self._is_lenient = References(root), is_lenient
        self.schemas: list[Schema] = [{"allOf": []}, {"anyOf": []}]
        self._by_original: dict[int, int] = {}  # by its id()
        self._by_text: dict[str, int] = {}

    def schema(self, schema: Any, depth: int) -> int:
        check_cancelled()
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, with each $ref followed")
        if isinstance(schema, bool):
            return ANYTHING if schema else NOTHING
        if not isinstance(schema, dict):
            raise ValueError(f"a schema is an object, true or false, not {schema!r:.60}")
        if id(schema) not in self._by_original:
            self._by_original[id(schema)] = len(self.schemas)  # first, as a $ref may lead back
            self.schemas.append(whole := {})
            whole["allOf"] = self._parts(schema, depth + 1)
        return self._by_original[id(schema)]

    def _parts(self, schema: Schema, depth: int) -> list[int]:
        parts: list[int] = []
        own: Schema = {}
        place = 0  # of its own properties, among those of the other parts
        for key, value in enforced(schema, self._is_lenient).items():
            if key == "$ref":
                parts.append(self.schema(self._references.target(schema), depth))
            elif key in ("const", "enum"):
                parts.append(self._among([value] if key == "const" else value))
            elif key in _COMBINING:
                parts.append(self._added({key: [self.schema(each, depth) for each in value]}))
            elif key in _WITH_A_SCHEMA:
                own[key] = self.schema(value, depth)
            elif key == "prefixItems":
                own[key] = [self.schema(each, depth) for each in value]
            elif key in ("properties", "patternProperties"):
                own[key] = {name: self.schema(each, depth) for name, each in value.items()}
            elif key == "type":
                own[key] = [kind for each in _listed(value) for kind in _KINDS_OF_TYPE[each]]
            else:
                own[key] = int(value) if key in _COUNTS else value
            place = len(parts) if key == "properties" else place
        match schema.get("discriminator"):  # pydantic needs it even if every choice has a default
            case {"propertyName": str(name)} if not self._is_lenient:
                parts.append(self._added({"required": [name]}))
        parts.insert(place, self._added(own) if own else ANYTHING)
        return parts

    def _among(self, values: list[Any]) -> int:
        """Only strings, or only numbers, stay in an enum."""
        choices: list[Schema] = []
        for name, types in ("string", [str]), ("number", [int, float]):
            if some := [each for each in values if type(each) in types]:
                choices.append({"type": _KINDS_OF_TYPE[name], "enum": some})
        for value in values:
            check_cancelled()
            if isinstance(value, list):
                items = {"prefixItems": [self._among([each]) for each in value], "items": NOTHING}
                choices.append({"type": ["array"], "minItems": len(value)} | items)
            elif isinstance(value, dict):
                listed = {name: self._among([each]) for name, each in value.items()}
                members = {"properties": listed, "additionalProperties": NOTHING}
                choices.append({"type": ["object"], "required": list(value)} | members)
            elif value is None or isinstance(value, bool):
                choices.append({"type": [json.dumps(value)]})
        ids = [self._added(each) for each in choices]
        return ids[0] if len(ids) == 1 else self._added({"anyOf": ids})

    def _added(self, schema: Schema) -> int:
        """Equal schemas get one place, and so one rule."""
        id = self._by_text.setdefault(json.dumps(schema), len(self.schemas))
        if id == len(self.schemas):
            self.schemas.append(schema)
        return id

    def refuse_circles(self) -> None:
        """A schema may lead back to itself only through a property or an item."""
        leads_to = [[id for key in _COMBINING for id in each.get(key, ())] for each in self.schemas]
        try:
            TopologicalSorter(dict(enumerate(leads_to))).prepare()
        except CycleError:
            raise ValueError("a $ref leads back to itself, so it defines nothing") from None


def _keywords(schema: Schema) -> Schema:
    """Those that bear on what is valid, as today's draft has them."""
    new = dict(schema)
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
        new |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    for bound, exclusive in BOUNDS[:2], BOUNDS[2:]:
        if isinstance(schema.get(exclusive), bool) and new.pop(exclusive) and bound in schema:
            new[exclusive] = schema[bound]
    if schema.get("not") == {}:  # as zod says that nothing fits
        return {"anyOf": []}
    if isinstance(schema.get("required"), bool):  # as in draft 3, where it spoke of the parent
        del new["required"]
    return {key: value for key, value in new.items() if key in _ENFORCED or key in _UNENFORCED}


def enforced(schema: Schema, is_lenient: bool = True) -> Schema:
    """Its keywords that can be enforced. is_lenient: ignore the others, and do not refuse them."""
    kept = {}
    for key, value in _keywords(schema).items():
        if key in _ENFORCED and isinstance(value, _ENFORCED[key]) and _is_well_formed(key, value):
            kept[key] = value
        elif not is_lenient or key == "properties":  # without which a tool is no use
            what = f"{value!r:.60}" if key in _ENFORCED else "enforced"
            raise ValueError(f"{key} cannot be {what}")
    return kept


def _is_well_formed(key: str, value: Any) -> bool:
    if key in ("type", "required"):
        names = _listed(value)
        return all(isinstance(e, str) and (key != "type" or e in _KINDS_OF_TYPE) for e in names)
    if key in _COUNTS:
        return not isinstance(value, bool) and value >= 0 and value % 1 == 0
    if key in (*BOUNDS, "multipleOf"):
        return not isinstance(value, bool) and (key in BOUNDS or value > 0)
    return True


def counts(schemas: list[Schema], what: str) -> tuple[int, int | None]:
    """The least and the most. what: "Length", "Items" or "Properties"."""
    least = max([0, *(each.get("min" + what, 0) for each in schemas)])
    most = min([2**30, *(each.get("max" + what, 2**30) for each in schemas)])
    return least, None if most == 2**30 else most  # which no text reaches


def among(schemas: list[Schema]) -> list[Any] | None:
    """The values that every enum has, if there is an enum."""
    if not (enums := [each["enum"] for each in schemas if "enum" in each]):
        return None
    common = set.intersection(*map(set, enums))
    return [value for value in enums[0] if value in common]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
