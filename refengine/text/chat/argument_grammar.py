"""A grammar for the arguments of calls, in any notation, in llguidance's Lark."""

import json
import re
from typing import Any

from refengine.text.constraints.json_schema import Schema, json_part
from refengine.text.constraints.part import MAX_CHARACTERS, Part

from .parameters import MAX_TRACKED, Choice, Parameters
from .patterns import ANY, SPACE, either, in_lark, literal, without
from .reply_format import CDATA_END, CDATA_START, Notation

_BARE_KEY = r"[\pL\pN_$@.-]+"
_QUOTED_KEY = r'"([^"\\\x00-\x1f]|\\["\\n])*"'  # without \u, which could respell a listed key
_PYTHON_KEY = r"'[^'\\\x00-\x1f]*'"
# No string may have half of a surrogate pair.
_HEX = "[0-9a-fA-F]"
_CODE = rf"u([0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
_JSON_STRING = rf'"([^"\\\x00-\x1f]|\\(["\\\x2fbfnrt]|{_CODE}))*"'
_ESCAPE = rf"""\\([^uU]|{_CODE}|[uU][^0-9a-fA-F'"\\]|U000[1-9a-fA-F])"""
_PYTHON_STRING = rf"""'([^'\\]|{_ESCAPE})*'|"([^"\\]|{_ESCAPE})*\x22"""


class ArgumentGrammar:
    """Each method returns an expression, and adds the `rules` and `parts` that it refers to."""

    def __init__(self, notation: Notation) -> None:
        self.rules: list[str] = []
        self.parts: list[Part] = []
        self._notation, self._kind = notation, notation.kind
        self._names: dict[str, str] = {}  # of terminals and parts, by their definitions
        self._room = 32 * MAX_CHARACTERS

    def arguments(self, name: str, parameters: Parameters) -> str:
        # This refuses a bad keyword. Limits, such as a pattern, are checked as their parts compile.
        json_part("tools", parameters.function, not parameters.is_strict)
        self._parameters = parameters
        self._values: dict[tuple[int, bool], str] = {}  # rules, by the id() of their schemas
        schema, is_exact = parameters.as_one_object()
        if is_exact or not (parameters.is_strict or self._kind == "json"):
            return self._object(schema, is_top=True)
        if self._kind in ("json", "gemma"):
            return self._json(parameters.closed | {"type": "object"})
        raise ValueError(
            f"{name!r:.60} is strict, but this model does not write arguments as JSON. So only "
            "properties, required and additionalProperties can be enforced at the top of its schema"
        )

    def _object(self, schema: Schema, is_top: bool) -> str:
        """Keys come in any order. The rules have a parameter, with a bit for each key so far."""
        required = dict.fromkeys(schema.get("required", ()))
        listed = list(required | schema.get("properties", {}))
        is_tagged = is_top and self._kind == "tags"
        start, end = r"\{", r"\}"
        if is_top and self._kind == "python":
            start, end = r"\(", r"\)"
        comma, end = SPACE + ",", SPACE + end
        if is_tagged:
            start, comma, end = "", "", self._notation.end

        schema_of = self._parameters.schema_of
        members = {key: self._value(schema_of(key, schema), is_tagged) for key in listed}
        if lacking := [key for key in required if not members[key]]:
            raise ValueError(f"{lacking[0]!r:.60} is required, but no value fits its schema")
        members = {self._key(key, is_top): value for key, value in members.items() if value}
        if further := self._value(schema_of(None, schema), is_tagged):
            known = either(*(self._key(key, is_top) for key in listed))
            further = self._terminal(
                f"{in_lark(self._key(None, is_top))} & ~{in_lark(known)}", further
            )

        name = f"object{len(self.rules)}"
        n_tracked, n_required = min(len(members), MAX_TRACKED), min(len(required), MAX_TRACKED)
        each = [f"{in_lark(key)} {value} {name}_rest::" for key, value in members.items()]
        choices = [f"{x}set_bit({i}) %if bit_clear({i})" for i, x in enumerate(each[:n_tracked])]
        choices += [f"{x}_" for x in each[n_tracked:]] + [f"{further} {name}_rest::_"] * bool(
            further
        )
        if not choices:
            return f"{in_lark(start)} {in_lark(end)}"
        if_whole = f"%if is_ones([0:{n_required}])" if required else ""
        if_room = f"%if not(is_ones([0:{n_tracked}]))" if len(choices) == n_tracked else ""
        self._add(f"{name}::_: " + " | ".join(choices))
        self._add(
            f"{name}_rest::_: {in_lark(end)} {if_whole} | {in_lark(comma)} {name}::_ {if_room}"
        )
        return f"{in_lark(start)} ({name}::0x0{'' if required else ' | ' + in_lark(end)})"

    def _key(self, key: str | None, is_top: bool) -> str:
        """A pattern for a key, or for any key, with all that lies between the values around it."""
        if is_top and self._kind == "tags":
            name = r'[^<>"\n]+' if key is None else literal(key)
            return self._notation.before_key + name + self._notation.after_key
        is_keyword = is_top and self._kind == "python"
        may_be_bare = is_keyword or self._kind == "gemma"
        if key is None:
            spellings = [_QUOTED_KEY, _PYTHON_KEY * (self._kind != "json"), _BARE_KEY * may_be_bare]
        else:
            is_plain = re.fullmatch(r"[\w$@.-]+( [\w$@.-]+)*", key)
            spellings = [self._constant(key), literal(key) if may_be_bare and is_plain else ""]
        return SPACE + either(*spellings) + ("=" if is_keyword else ":") + SPACE

    def _value(self, schema: Any, is_tagged: bool = False) -> str:
        """Empty if no value fits. is_tagged: whether it is an argument in tags, with its end."""
        if (name := self._values.get((id(schema), is_tagged))) is not None:
            return name
        if not (choices := self._parameters.choices(schema, is_tagged)):
            return ""
        name = self._values[id(schema), is_tagged] = f"value{len(self.rules)}"
        self._add("")  # which keeps that number taken
        bare = [each for each in choices if is_tagged and each.is_bare]
        others = [each for each in choices if not (is_tagged and each.is_bare)]
        quote = self._notation.quote * is_tagged  # Where a string may be, white space would be one.
        end = in_lark(literal(quote) if bare or not quote else SPACE + literal(quote.lstrip()))
        spellings = [*map(self._bare_string, bare), *(f"{self._choice(c)} {end}" for c in others)]
        self._add(f"{name}: " + " | ".join(spellings))
        return name

    def _choice(self, choice: Choice) -> str:
        schema, type = choice.schema, choice.type
        if type == "any":
            return self._json(schema)
        if "const" in schema and type in ("string", "null", "boolean"):
            return in_lark(self._constant(schema["const"]))
        if choice.is_json or "const" in schema or type in ("integer", "number"):
            shape = {
                k: v for k, v in schema.items() if k not in ("description", "title", "default")
            }
            return self._json(shape | {"type": type})
        if type == "object":
            return self._object(schema, is_top=False)
        if type == "array":
            start, comma, end = (
                in_lark(each) for each in (rf"\[{SPACE}", f"{SPACE},{SPACE}", rf"{SPACE}\]")
            )
            item = self._value("prefixItems" in schema or schema.get("items", True))
            return f"{start} ({item} ({comma} {item})*)? {end}" if item else f"{start} {end}"
        if type != "string":
            values = [None] if type == "null" else [True, False]
            return in_lark(either(*map(self._constant, values)))
        if self._kind == "gemma":
            quote = literal(self._notation.quote)
            return self._terminal(f"{in_lark(quote)} {without(quote)} {in_lark(quote)}")
        return in_lark(_JSON_STRING if self._kind == "json" else _PYTHON_STRING)

    def _constant(self, value: str | bool | None) -> str:
        """A pattern. Templates that print values as Python does have taught models to do so."""
        spellings = [json.dumps(value), json.dumps(value, ensure_ascii=False)]
        if self._kind != "json":
            spellings.append(repr(value))
        if self._kind == "gemma" and isinstance(value, str) and self._notation.quote not in value:
            spellings.append(self._notation.quote + value + self._notation.quote)
        return either(*map(literal, dict.fromkeys(spellings)))

    def _bare_string(self, choice: Choice) -> str:
        end, value = literal(self._notation.quote), choice.schema.get("const")
        text = without(end) if value is None else in_lark(literal(value)) or '""'
        if self._notation.has_cdata:
            start, stop = literal(CDATA_START), literal(CDATA_END)
            inner = without(stop + end) if value is None else text
            text = f"({text} & ~{in_lark(start + ANY)} | {in_lark(start)} {inner} {in_lark(stop)})"
        return self._terminal(f"{text} {in_lark(end)}")

    def _terminal(self, definition: str, rest: str = "") -> str:
        if definition not in self._names:
            self._names[definition] = f"TEXT{len(self._names)}"
            self._add(f"{self._names[definition]}: {definition}")
        return f"{self._names[definition]} {rest}"

    def _json(self, schema: Schema) -> str:
        schema, is_lenient = self._parameters.by_itself(schema), not self._parameters.is_strict
        self._spend(definition := json.dumps([schema, is_lenient]))
        if definition not in self._names:
            name = self._names[definition] = f"json{len(self._names)}"
            self.parts.append(
                json_part("tools", schema, is_lenient, any_order=True) | {"name": name}
            )
        return f"@{self._names[definition]}"

    def _add(self, rule: str) -> None:
        self._spend(rule)
        self.rules.append(rule)

    def _spend(self, text: str) -> None:
        """What a `$ref` points to may be written out once for each use."""
        self._room -= len(text)
        if self._room < 0:
            raise ValueError("too many parameters share $defs of this size")
