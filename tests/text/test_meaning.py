"""A schema means what it does to jsonschema, and an expression what it does to Python's re."""

import datetime
import itertools
import json
import math
import random
import re

import jsonschema
import llguidance
import pytest
from support.schemas import after, fits, held_to, matcher_for, record, walk

from refengine import InvalidArgument
from refengine.text.constraints.expression import regex_part

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # re's, of sets such as [[a]

TRIE = llguidance.LLTokenizer("byte")


def compiled(part):
    return matcher_for(part, TRIE)


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def written(matcher, rng):
    """A text that it allows, with a liking for what ends one. None if it goes on for too long."""
    matcher, text = matcher.deep_copy(), bytearray()
    for _ in range(80):
        allowed = [id for id, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        if matcher.is_accepting() and (not allowed or rng.random() < 0.4):
            return text.decode()
        liked = [id for id in allowed if id in b'"ab]},1-0']
        if not allowed:
            return None
        text.append(rng.choice(liked if liked and rng.random() < 0.8 else allowed))
        matcher.consume_token(text[-1])


VALUES = [None, True, False, 0, 1, 2, -3, 1.5, 6, 2**53 + 1, "", "a", "ab", "b1", "é", [], [1]]
VALUES += [["a", 1], [1, 1, None], {}, {"a": 1}, {"b": "a"}, {"a": "a", "b": 2}, {"ab": None}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^[ab]*$", r"^\w\d$", "a|^b", "^.?$", "^[[a]+$", r"^\S+$", "^(?!a$)"]


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def some():
        return [inner() for _ in range(rng.randint(1, 3))]

    def one_of(*values):
        return lambda: rng.choice(values)

    makers = {"const": one_of(*VALUES), "enum": lambda: rng.sample(VALUES, 4)}
    makers |= {"type": one_of(*TYPES, TYPES[2:5]), "pattern": one_of(*PATTERNS)}
    makers |= {"multipleOf": one_of(2, 3, 0.5, 2.5), "required": one_of(["a"], ["b", "a"])}
    makers["uniqueItems"] = one_of(True)
    for end, what in itertools.product(["min", "max"], ["Items", "Length", "Properties"]):
        makers[end + what] = one_of(0, 1, 2)
    for key in "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
        makers[key] = one_of(-3, 0, 1, 1.5, 0.25, -0.75, 10, 100.5)
    if depth:
        makers |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], some)
        makers |= dict.fromkeys(["items", "additionalProperties", "additionalItems"], inner)
        makers["properties"] = lambda: {name: inner() for name in rng.sample(["a", "b", "ab"], 2)}
        makers["patternProperties"] = lambda: {rng.choice(PATTERNS): inner()}
        makers["propertyNames"] = lambda: rng.choice([{"pattern": rng.choice(PATTERNS)}, inner()])
        makers["$ref"] = one_of("#/$defs/a", "#/$defs/b")
    return {key: makers[key]() for key in rng.sample(list(makers), rng.randint(1, 4))}


def random_schemas(count, **options):
    """Each with a function that says whether a value is valid, and None if it is refused."""
    for seed in range(count):
        rng = random.Random(seed)
        schema = random_schema(rng) | {"$defs": {name: random_schema(rng, 0) for name in "ab"}}
        try:
            constraint = held_to(schema, any_order=seed % 2, **options)
        except InvalidArgument as error:
            assert re.search("no value fits|oneOf|beside prefixItems", str(error)), seed
            constraint = None
        yield seed, jsonschema.Draft202012Validator(schema).is_valid, constraint


@pytest.mark.parametrize("count", [100, pytest.param(1500, marks=pytest.mark.slow)])
def test_what_a_schema_allows_is_valid(count):
    n_checked = 0
    for seed, is_valid, constraint in random_schemas(count):
        if constraint:
            texts = [json.dumps(value, ensure_ascii=False) for value in VALUES]
            texts = [text for text in texts if fits(constraint, text)]
            rng = random.Random(seed)
            for text in filter(None, texts + [walk(constraint, rng, 60) for _ in range(3)]):
                if not re.search(r"[0-9][eE]|[0-9.]{17}", text):  # which a float would round
                    assert is_valid(json.loads(text)), (seed, text)
                    n_checked += 1
    assert n_checked > 5 * count


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_tool_that_is_not_strict_bars_no_valid_value(count):
    n_checked = 0
    for seed, is_valid, constraint in random_schemas(count, is_lenient=True):
        for value in filter(is_valid, (each for each in VALUES if each != 2**53 + 1)):
            if seed % 2 or not isinstance(value, dict) or len(value) < 2:
                assert constraint and fits(constraint, json.dumps(value, ensure_ascii=False)), seed
                n_checked += 1
    assert n_checked > 5 * count


NULL = {"type": "null"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"a": NULL}}, '{"a": null, "b": 1}', r'{"a": null, "\u0061": 1}'),
        ({"properties": {"a": {"const": "\x1b"}}}, r'{"a": "\u001b"}', '{"a": ""}'),
        ({"prefixItems": [NULL], "additionalItems": False}, "[null, 1]", "[1]"),
        (DRAFT_7 | {"prefixItems": [NULL]}, "[null]", "[1]"),
        (DRAFT_7 | {"items": [NULL], "additionalItems": False}, "[null]", "[null, 1]"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "5", str(2**63)),
        ({"type": "integer", "exclusiveMaximum": 2**60}, "5", str(2**60)),
        ({"multipleOf": 2, "minimum": -(2**63), "maximum": 2**63 - 1}, "-4", "5"),
        ({"multipleOf": 0.3, "maximum": 1e300}, "0.6", "0.7"),
        ({"enum": [[2**53 + 1]]}, f"[{2**53 + 1}]", f"[{2**53}]"),
        ({"const": 0.1 + 0.2}, "0.30000000000000004", "0.3"),
        ({"minimum": 2**53 + 1}, str(2**53 + 1), str(2**53)),
        ({"minimum": -1.7e308, "maximum": 1e-30}, "-1" + "0" * 308, "-2" + "0" * 308),
        ({"maximum": math.pi}, "3.14159265358979", "3.1415926535897936"),
        ({"format": "date-time"}, '"2000-02-29T23:59:59Z"', '"2000-02-28T23:58:60Z"'),
        ({"format": "date", "pattern": "^19"}, '"1996-02-29"', '"1900-02-29"'),
        ({"uniqueItems": False, "deprecated": True, "items": NULL}, "[null, null]", "[1]"),
        ({"$ref": "#/parts/0/a~1b%20", "parts": [{"a/b ": NULL}]}, "null", "1"),
        ({"$ref": "#n", "definitions": {"const": NULL | {"$anchor": "n"}}}, "null", "1"),
        ({"$ref": "a/b", "$defs": {"0": {"$id": "a/b", "$ref": "#/x", "x": NULL}}}, "null", "1"),
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"const": 1}], "$defs": {"a": NULL}}, "null", "2"),
        ({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]", "[[1]]"),
        (
            {"patternProperties": {"^a": NULL}, "allOf": [{}], "additionalProperties": False},
            '{"a": null}',
            '{"b": null}',
        ),
    ],
)
def test_a_schema_is_honoured(schema, valid, invalid):
    constraint = held_to(schema)
    assert fits(constraint, valid) and not fits(constraint, invalid)


BOUNDS = [-10, -1.5, -1, -0.25, 0, 0.001, 0.25, 0.5, 0.95, 1, 1.5, 9, 10, 100.5]
NUMBERS = [*BOUNDS, -11, -9, -1.25, -0.2, 0.0005, 0.2, 0.3, 0.9, 0.99, 1.01, 2, 11, 100, 101, 1000]


@pytest.mark.parametrize("count", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_a_range_has_just_its_own_numbers(count):
    for seed in range(count):
        rng = random.Random(seed)
        keys = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        bounds = list(zip(keys, sorted(rng.choices(BOUNDS, k=2)), strict=True))
        schema = dict(rng.sample(bounds, rng.choice([1, 2, 2])))
        schema["type"] = [kind := rng.choice(["number", "number", "integer"]), "null"]
        constraint = held_to(schema, is_lenient=seed % 2)
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        for number in NUMBERS:
            for text in [str(number), f"{number:.4f}"][: 1 + (kind == "number")]:
                assert fits(constraint, text) == is_valid(number), (schema, text)


def object_of(names):
    return "{" + ", ".join(f'"{name}": null' for name in names) + "}"


@pytest.mark.parametrize("any_order", [False, True])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("required", "least", "most"),
    [("", 0, 9), ("b", 0, 9), ("ca", 0, 9), ("", 2, 2), ("c", 0, 2), ("a", 3, 9), ("b", 1, 1)],
)
def test_which_properties_may_come(any_order, is_open, required, least, most):
    schema = record(a=NULL, b=NULL, c=NULL) | {"required": list(required)}
    schema |= {"additionalProperties": is_open and NULL, "minProperties": least}
    constraint = held_to(
        schema | ({"maxProperties": most} if most < 9 else {}), any_order=any_order
    )
    for names in (each for n in range(4) for each in itertools.product("abcx", repeat=n)):
        is_valid = set(required) <= set(names) and least <= len(set(names)) <= most
        is_valid &= len(set(names)) == len(names) and (is_open or "x" not in names)
        if not is_open or names.count("x") < 2 or least > len(set(names)):
            is_in_order = any_order or list(names) == sorted(names)
            assert fits(constraint, object_of(names)) == (is_valid and is_in_order), names
    for seed in range(5):
        walk(constraint, random.Random(seed), 40)  # which meets no dead end


def test_any_order_holds_at_every_depth():
    pair = record(a=NULL, b=NULL)
    halves = [{"properties": {name: NULL}, "required": [name]} for name in "ab"]
    inner = {"list": {"items": pair}, "ref": {"$ref": "#/$defs/pair"}, "both": {"allOf": halves}}
    inner |= {"either": {"anyOf": [NULL, pair]}, "const": {"const": {"a": None, "b": None}}}
    schema = record(**inner) | {"$defs": {"pair": pair}}
    turned = {"b": None, "a": None}
    text = json.dumps(dict.fromkeys(reversed(inner), turned) | {"list": [turned]})
    assert fits(held_to(schema, any_order=True), text) and not fits(held_to(schema), text)


@pytest.mark.parametrize("n", [48, 49, 500])
def test_many_properties(n):
    names = [f"p{i}" for i in range(n)]
    schema = record(**dict.fromkeys(names, NULL)) | {"required": ["p7", "p40"]}
    ordered, free = held_to(schema), held_to(schema, any_order=True)
    assert fits(ordered, object_of(names)) and not fits(ordered, object_of(["p40", "p7"]))
    assert after(ordered, '{"p7": null, "').allowed().any()
    assert fits(free, object_of([names[-1], "p40", "p0", "p7"]))
    assert not fits(free, object_of(["p40", "p0"]))
    assert not after(free, '{"p7": null, "p3": null, "p3"')
    if n < 500:
        assert not after(after(free, object_of(reversed(names))[:-1]), ",")


def test_a_date_is_one_of_the_calendar():
    constraint = held_to({"format": "date"})
    for year in 1900, 2000, 2023, 2024:
        days = {str(datetime.date(year, 1, 1) + datetime.timedelta(n)) for n in range(366)}
        for month, day in itertools.product(range(14), range(33)):
            text = f"{year}-{month:02}-{day:02}"
            assert fits(constraint, f'"{text}"') == (text in days)


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"dependencies": {"a": ["b"]}}, "dependencies"),
        (DRAFT_7 | {"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"$recursiveRef": "#"}, "recursiveRef"),
        ({"minimum": 2**53 + 1, "multipleOf": 2}, "multipleOf"),
        ({"multipleOf": 2**-12}, "multipleOf"),
        ({"multipleOf": 0.07}, "multipleOf cannot"),
        ({"allOf": [{"multipleOf": 65536}, {"multipleOf": 65537}]}, "multipleOf"),
        ({"oneOf": [{"maxLength": 2}, {"minLength": 2}]}, "oneOf"),
        ({"type": "str"}, "type"),
        ({"required": [1]}, "required"),
        ({"pattern": "[a&&b]"}, "pattern: &&"),
    ],
)
def test_what_would_be_misread_is_refused_by_name_except_in_a_tool(schema, name):
    with pytest.raises(InvalidArgument, match=name):
        held_to(schema)
    assert fits(held_to(schema, is_lenient=True), "{}")


PIECES = [*"ab-/ .|]}é\n", r"\w", r"\W", r"\s", r"\S", r"\d", r"\D", r"\.", r"\\", r"\/", r"\x61"]
PIECES += ["[ab]", "[^a]", "[]a]", "[^]a]", "[[a]", "[a-]", r"[\w-]", r"[^\W_]", r"[\s\S]", "[]-a]"]
PIECES += [
    "[a[b]]",
    "[a&&b]",
    "[[:alpha:]]",
    "(a|b)",
    "(?:ab)",
    "(?i:a)",
    "(?s:.)",
    "(?x: a)",
    "()",
]
REPEATS = ["", "", "", "?", "*", "+", "{2}", "{,2}", "{1,}", "{1, 2}", "*?", "*+", "{,}"]
LETTERS = "abA1_-/ []^\\.\né²٣\u0301\x1c"


@pytest.mark.parametrize("count", [60, pytest.param(500, marks=pytest.mark.slow)])
def test_an_expression_accepts_what_python_does(count):
    n_accepted = 0
    for seed in range(count):
        rng = random.Random(seed)
        body = "".join(rng.choice(PIECES) + rng.choice(REPEATS) for _ in range(rng.randint(1, 3)))
        source = rng.choice(["", "^", r"\A"]) + body + rng.choice(["", "$", r"\Z"])
        try:
            pattern, matcher = re.compile(source), compiled(regex_part(source))
        except (re.error, InvalidArgument):
            continue
        texts = ["", *LETTERS, *("".join(rng.choices(LETTERS, k=2 + i % 2)) for i in range(100))]
        for text in texts + [
            each for _ in range(3) if (each := written(matcher, rng) or "").isascii()
        ]:
            assert accepts(matcher, text) == bool(pattern.fullmatch(text)), (source, text)
            n_accepted += bool(pattern.fullmatch(text))
    assert n_accepted > 3 * count


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a++a", "possessive"),
        ("a{1, 2}", "has a space"),
        ("[[:alpha:]]", "alpha"),
        ("(?x)a\nb", "flags"),
        ("(?<!a)b", "lookaround"),
        ("a\\", "backslash"),
    ],
)
def test_an_expression_that_would_be_misread_is_refused(source, message):
    with pytest.raises(InvalidArgument, match=message):
        regex_part(source)
