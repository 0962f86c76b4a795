"""A JSON Schema in its plain form, as a grammar in Lark.

llguidance can compile a schema itself, but only with its properties in one order, and without some
common keywords. Here each rule stands for the values that fit several schemas at once, and is None
if there are no such values. JSON comes on one line, since a small model that may write any amount
of white space often never stops.
"""

from collections.abc import Iterator
from itertools import combinations

from .json_members import Member, object_rules
from .json_numbers import numbers
from .json_schema import ANYTHING, KINDS, PlainSchema, Schema, counts
from .json_strings import quoted, strings, with_pattern, written
from .lark import NO_REPEATS, Lark, literal, repeated, starts

_OTHERS = "additionalProperties"


def json_grammar(schema: PlainSchema) -> str:
    writer = _Writer(schema.table, schema.is_lenient, schema.any_order)
    if not (start := writer.rule([schema.root])):
        raise ValueError("no value fits it")
    return writer.lark.source(start)


class _Writer:
    """is_wide: bar no valid value, and so ignore what cannot be enforced."""

    def __init__(self, table: list[Schema], is_wide: bool, any_order: bool) -> None:
        self._table, self._is_wide, self._any_order = table, is_wide, any_order
        self._wide = self if is_wide else _Writer(table, is_wide=True, any_order=False)
        self.lark = Lark()
        self._rules: dict[tuple[int, ...], str | None] = {}
        self._used_again: set[str | None] = set()

    def rule(self, ids: list[int]) -> str | None:
        if (key := self._flat(ids)) in self._rules:
            self._used_again.add(self._rules[key])
            return self._rules[key]
        n_rules = len(self._rules)
        name = self._rules[key] = self.lark.new_name()  # first, so that it can refer to itself
        if choices := [each for each in self._choices(key) if each]:
            return self.lark.rule(" | ".join(choices), name)
        while name in self._used_again and len(self._rules) > n_rules:
            self._rules.popitem()  # those were written in the belief that something fits this one
        self._rules[key] = None
        return None

    def _flat(self, ids: list[int]) -> tuple[int, ...]:
        """With each allOf replaced by what it lists. Properties will come in this order."""
        seen: dict[int, None] = {}
        todo = ids[::-1]
        while todo:
            if (id := todo.pop()) not in seen:
                seen[id] = None
                todo += self._table[id].get("allOf", [])[::-1]
        return tuple(id for id in seen if "allOf" not in self._table[id])

    def _branches(self, ids: tuple[int, ...]) -> list[list[int]] | None:
        """The schemas, with the first anyOf or oneOf replaced by each of its choices in turn."""
        for i, id in enumerate(ids):
            one_of = self._table[id].get("oneOf")
            if (choices := self._table[id].get("anyOf", one_of)) is not None:
                branches = [[*ids[:i], each, *ids[i + 1 :]] for each in choices]
                pairs = combinations(branches if one_of and not self._is_wide else [], 2)
                if any(self._wide.rule(first + second) for first, second in pairs):
                    raise ValueError("oneOf cannot be enforced, since a value may fit two choices")
                return branches
        return None

    def _choices(self, ids: tuple[int, ...]) -> Iterator[str | None]:
        if (branches := self._branches(ids)) is not None:
            yield from map(self.rule, branches)
            return
        schemas = [self._table[id] for id in ids]
        kinds = _kinds(schemas)
        yield from (literal(each) for each in ("null", "true", "false") if each in kinds)
        if "integer" in kinds:
            yield numbers(self.lark, schemas, "fraction" not in kinds, self._is_wide)
        if "string" in kinds and (terminal := strings(schemas, self._is_wide)):
            yield self.lark.terminal(terminal)
        if "array" in kinds:
            yield self._array(schemas)
        if "object" in kinds:
            yield self._object(schemas)

    def _array(self, schemas: list[Schema]) -> str | None:
        least, most = counts(schemas, "Items")
        prefixes = [each.get("prefixItems", []) for each in schemas]
        n_prefix = max(map(len, prefixes), default=0)
        items: list[str] = []  # and then the one for all that follow the prefix
        while len(items) <= n_prefix and len(items) != most:
            ids = [
                prefix[len(items)] if len(items) < len(prefix) else each.get("items", ANYTHING)
                for each, prefix in zip(schemas, prefixes, strict=True)
            ]
            if item := self.rule(ids):
                items.append(item)
            else:
                most = len(items)
        if most is not None and least > most:
            return None
        rest = ""
        if len(items) > n_prefix:
            rest = repeated(items.pop(), least - n_prefix, most and most - n_prefix)
        for i, item in reversed(list(enumerate(items))):
            optional = "?" * (i + 1 >= least)
            rest = self.lark.rule(f'{item} (", " {rest}){optional}') if rest else item
        # The mark would hold for any other list that may come here too, so it is not wide.
        if not self._is_wide and any(each.get("uniqueItems") for each in schemas):
            if n_prefix:  # since one item could use up all that fits a later one
                raise ValueError("uniqueItems cannot be enforced beside prefixItems")
            rest = rest and f"{rest} | {NO_REPEATS}"
        return f'"[" ({rest}){"?" * (not least)} "]"' if rest else '"[" "]"'

    def _object(self, schemas: list[Schema]) -> str | None:
        required = dict.fromkeys(name for each in schemas for name in each.get("required", ()))
        names = dict.fromkeys(name for each in schemas for name in each.get("properties", ()))
        names |= required
        patterns = {
            pattern: quoted(terms)
            for each in schemas
            for pattern in each.get("patternProperties", ())
            if (terms := with_pattern([], pattern, self._is_wide))
        }
        ids = [each["propertyNames"] for each in schemas if "propertyNames" in each]
        if not (keys := self._keys(ids)):
            return None if required or counts(schemas, "Properties")[0] else '"{" "}"'
        values = {}
        for name in required | names:  # a required one may show at once that nothing fits
            found = {key: starts(term, written(name)) for key, term in patterns.items()}
            values[name] = starts(keys, written(name)) and self._value(schemas, name, found)
            if name in required and not values[name]:
                return None
        members = [
            Member(f'{literal(written(name))} ": " {values[name]}', name in required)
            for name in names
            if values[name]
        ]
        further = self._further(schemas, keys, list(names), patterns)
        least, most = counts(schemas, "Properties")
        return object_rules(self.lark, members, further, least, most, self._any_order)

    def _keys(self, ids: list[int]) -> str:
        """A terminal for the strings that fit, or "" if none does."""
        if (branches := self._branches(flat := self._flat(ids))) is not None:
            return " | ".join(filter(None, map(self._keys, branches)))
        schemas = [self._table[id] for id in flat]
        return ("string" in _kinds(schemas) and strings(schemas, self._is_wide)) or ""

    def _further(
        self, schemas: list[Schema], keys: str, names: list[str], patterns: dict[str, str]
    ) -> str:
        """A rule for a property that is not listed, or "" if there can be none."""
        if not patterns and not self._value(schemas, None, found={}):
            return ""
        listed = " | ".join(literal(written(name)) for name in names)
        groups: dict[str, dict[str, bool]] = {f"({keys})" + f" & ~({listed})" * bool(names): {}}
        for pattern, term in patterns.items():  # keys are told apart by the patterns found in them
            other = quoted(with_pattern([], pattern, not self._is_wide))
            ways = {True: term, False: f"~({other})"}
            groups = {
                f"{group} & {way}": found | {pattern: is_found}
                for group, found in groups.items()
                for is_found, way in ways.items()
                if starts(f"{group} & {way}", '"')
            }
        if patterns and not (self._is_wide or names or any(_OTHERS in each for each in schemas)):
            # This is all that pydantic says of a dict whose keys must have a pattern.
            groups = {group: found for group, found in groups.items() if any(found.values())}
        choices = [
            f'{self.lark.terminal(group)} ": " {value}'
            for group, found in groups.items()
            if (keys == quoted([]) or starts(group, '"'))
            and (value := self._value(schemas, None, found))
        ]
        return self.lark.rule(" | ".join(choices)) if choices else ""

    def _value(self, schemas: list[Schema], name: str | None, found: dict[str, bool]) -> str | None:
        """found: for each pattern that can be enforced, whether it is found in the key."""
        ids = []
        for each in schemas:
            patterns = each.get("patternProperties", {})
            own = [each["properties"][name]] if name in each.get("properties", ()) else []
            ids += own + [id for pattern, id in patterns.items() if found.get(pattern)]
            if not own and all(found.get(pattern) is False for pattern in patterns):
                ids.append(each.get(_OTHERS, ANYTHING))
        return self.rule(ids)


def _kinds(schemas: list[Schema]) -> frozenset[str]:
    return KINDS.intersection(*(each["type"] for each in schemas if "type" in each))
