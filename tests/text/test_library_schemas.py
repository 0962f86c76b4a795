"""The schemas that pydantic and zod emit are served, and what they allow is valid."""

import datetime
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from pydantic import BaseModel, Field
from support.schemas import after, fits, held_to, record, tokenizer, walk

from refengine import Chat, Context, Generator, InvalidArgument, Model
from refengine.text.constraints.constraint import PartsConstraint
from refengine.text.constraints.json_schema import json_part


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Point(BaseModel, frozen=True):
    is_up: bool
    side: Literal[1, 2]


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["twig"] = "twig"
    next: Annotated["Leaf | Branch", Field(discriminator="kind", description="The rest")]


TYPES = [bytes, pydantic.conbytes(max_length=3), Path, pydantic.SecretStr, pydantic.Base64Bytes]
TYPES += [uuid.UUID, pydantic.UUID4, pydantic.AnyUrl, pydantic.HttpUrl, ipaddress.IPv6Address]
TYPES += [pydantic.IPvAnyInterface, datetime.datetime, datetime.time, datetime.timedelta]
TYPES += [set[str], set[float], frozenset[Colour], set[Point], set[frozenset[bool]]]
TYPES += [pydantic.conset(pydantic.conint(ge=1, le=4), min_length=3), set[datetime.date] | None]
TYPES += [dict[Colour, int], dict[uuid.UUID, bool], dict[pydantic.constr(pattern="^a+$"), None]]
TYPES += [Annotated[dict[str, None], Field(min_length=3)], tuple[int, str], Branch]
TYPES += [pydantic.confloat(gt=0, lt=1), pydantic.constr(pattern=r"^\w\W.$")]


def answers(schema, count):
    constraint = held_to(schema)
    texts = list(filter(None, (walk(constraint, random.Random(seed)) for seed in range(count))))
    assert len(texts) >= count / 4
    for text in texts:
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))
    return texts


@pytest.mark.parametrize("count", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("type", TYPES, ids=range(len(TYPES)))
def test_pydantic_takes_the_answers_to_its_schema(type, count):
    model = pydantic.create_model("Answer", value=(type, ...))
    strict = openai.pydantic_function_tool(model)["function"]["parameters"]
    for text in answers(model.model_json_schema(), count) + answers(strict, count):
        model.model_validate_json(text)


def string(format, pattern):
    return {"type": "string", "format": format, "pattern": pattern}


# As zod 4 writes them. The decimals are pydantic 2.12's.
HOSTNAME = string(
    "hostname",
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$",
)
EMAIL = string(
    "email",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
)
DURATION = string(
    "duration",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
)
BASE64 = string(
    "base64", r"^$|^(?:[0-9a-zA-Z+/]{4})*(?:(?:[0-9a-zA-Z+/]{2}==)|(?:[0-9a-zA-Z+/]{3}=))?$"
)
DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
CENTS = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d{0,2}0*$"}


def zod_record(keys):
    return {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "boolean"}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (HOSTNAME, "a." * 126 + "a", "a." * 127 + "a"),
        (EMAIL, "ada.l@example.org", "ada..l@example.org"),
        (EMAIL | {"maxLength": 100}, "a@example.org", ".a@example.org"),
        (DURATION, "P1DT12H", "P1DT"),
        (BASE64, "aGk=", "aGk"),
        (DECIMAL, "-.5", "-."),
        (CENTS, "19.990", "19.999"),
        (string("starts_with", r"^a\/b.*"), 'a/b"\n', "a/c"),
        (zod_record({"type": "string"}), {"": True, 'a"': False}, {"a": 1}),
        (zod_record({"type": "string", "pattern": r"^-?\d+$"}), {"-12": True}, {"x": True}),
        (zod_record({"enum": ["a", "b"]}) | {"required": ["a"]}, {"a": True}, {"c": True}),
        (record(never={"not": {}}) | {"required": []}, {}, {"never": None}),
    ],
)
def test_what_zod_emits_is_enforced_even_in_a_tool_that_is_not_strict(schema, valid, invalid):
    for constraint in held_to(schema), held_to(schema, is_lenient=True, any_order=True):
        assert fits(constraint, json.dumps(valid)) and not fits(constraint, json.dumps(invalid))
        walk(constraint, random.Random(0))
    answers(schema, 6)


def test_a_tool_with_a_lookahead_leaves_a_chat_free(talking_model):
    parameters = record(host=HOSTNAME, to=EMAIL, price=DECIMAL, word={"pattern": r"(\w)\1"})
    tools = [{"type": "function", "function": {"name": "send", "parameters": parameters}}]
    generator = Generator(Context(Model.load(talking_model), n_ctx=2048, n_threads=1))
    assert Chat(generator, tools=tools).say("Hello", 3, temp=0).read()


@pytest.mark.parametrize(
    ("schema", "name", "valid"),
    [
        ({"pattern": r"\bé\b"}, r"\\b", "é"),
        ({"pattern": r"(a|b)\1"}, r"\\1", "bb"),
        ({"pattern": "(?<!a)b"}, "lookaround", "b"),
        ({"pattern": "^(?:(?!ab).)*$"}, "cannot repeat", "ba"),
        ({"pattern": "(?m)^b"}, "flags", "a\nb"),
        ({"pattern": "(a"}, "never closed", "a"),
        ({"format": "jwt"}, "jwt", "a.b.c"),
        ({"format": "file-path"}, "file-path", "/"),
        ({"patternProperties": {r"\ba": {}}, "additionalProperties": False}, r"\\b", {"a": 1}),
        ({"prefixItems": [{}], "uniqueItems": True}, "uniqueItems", [1, 2]),
    ],
)
def test_what_cannot_be_guaranteed_is_refused_by_name_or_bars_nothing(schema, name, valid):
    with pytest.raises(InvalidArgument, match=name):
        held_to(schema)
    assert fits(held_to(schema, is_lenient=True), json.dumps(valid, ensure_ascii=False))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"pattern": r"^\w+$"}, '"José"'),  # which pydantic takes, and zod does not
        ({"pattern": r"^\W$"}, '"é"'),  # and the other way round
        ({"format": "date-time"}, '"2024-05-01T10:00:00"'),
        ({"format": "uri"}, '"https://例え.jp"'),
        ({"format": "email"}, '"a@b.test"'),
        ({"format": "email"}, '"a@localhost"'),
        ({"exclusiveMaximum": 1}, "0." + "9" * 17),
        ({"type": "number"}, "1e309"),
    ],
)
def test_where_validators_differ_only_a_tool_that_is_not_strict_allows_it(schema, text):
    assert fits(held_to(schema, is_lenient=True), text) and not fits(held_to(schema), text)


ATOMS = ["a", "b", '"', r"\\", r"\n", ".", "[^a]", r"[\x00-b]", r"\d", "(?i:A)", "(?s:.)", "(a|\t)"]


def random_pattern(rng, depth=2):
    def item():
        if (kind := rng.random()) < 0.15:
            return rng.choice("^$")
        if kind < 0.5 and depth:
            opening = rng.choice(["(?=", "(?!", "("])
            return f"{opening}{random_pattern(rng, depth - 1)})" + rng.choice(["", "", "?"])
        return rng.choice(ATOMS) + rng.choice(["", "", "?", "*", "+", "{2}"])

    branches = [
        "".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 2]))
    ]
    return "|".join(branches)


@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_a_pattern_is_found_where_python_finds_it(count):
    n_found = n_missed = 0
    for seed in range(count):
        rng = random.Random(seed)
        pattern = rng.choice(["%s", "^(%s)$"]) % random_pattern(rng)
        try:
            constraint = held_to({"type": ["string", "null"], "pattern": pattern})
        except InvalidArgument as error:
            assert "only at the start" in str(error), pattern
            continue
        for _ in range(30):
            text = "".join(rng.choices('aab"\\\n\t\x01A1', k=rng.randint(0, 3)))
            is_found = bool(re.search(pattern.replace("$", r"\Z"), text))
            assert fits(constraint, json.dumps(text)) == is_found, (pattern, text)
            n_found, n_missed = n_found + is_found, n_missed + (not is_found)
    assert min(n_found, n_missed) > 4 * count


def set_of(items):
    return {"type": "array", "items": items, "uniqueItems": True}


@pytest.mark.parametrize(
    ("items", "values"),
    [
        ({"type": "boolean"}, [True, False]),
        ({"enum": ["a", "ab", 'a", "b']}, ["a", "ab", 'a", "b']),
        ({"type": "integer", "minimum": 9, "maximum": 11}, [9, 10, 11]),
        ({"enum": [[], [1], [1, 1]]}, [[], [1], [1, 1]]),
    ],
)
def test_the_masks_lead_to_every_set_and_to_nothing_else(items, values):
    pieces = [tokenizer().piece(id) for id in range(tokenizer().n_vocab)]
    sets = [each for n in range(4) for each in itertools.permutations(values, n)]
    texts = [json.dumps(each).encode() for each in sets]
    starts = {text[:n] for text in texts for n in range(len(text) + 1)}
    constraint = held_to(set_of(items))
    for start in sorted(starts - set(texts)):
        place = after(constraint, start.decode())
        right = {each for each in pieces if each and start + each in starts}
        assert {each for id, each in enumerate(pieces) if place.takes(id)} == right, start
        allowed = {pieces[id] for id in place.allowed().nonzero()[0]}
        assert allowed and allowed <= right, start  # a forced text has just one first token


@pytest.mark.parametrize(
    ("items", "valid", "invalid"),
    [
        ({"type": "number"}, "[1, 1.05, 10, 1e-1]", "[10, 1.0e1]"),
        ({"type": "number"}, "[0.5, 0]", "[0, -0.0]"),
        ({"minimum": 0, "maximum": 1}, "[1.0, 0, 0.001]", "[1.0, 1"),
        ({}, '[1, true, "1", [1, 1]]', "[[1, 1], [1, 1.0]"),
        ({"type": "integer"}, f"[{2**60}, {2**60 + 1}]", f"[{2**60}, {2**60}]"),
        (
            record(a={"type": "boolean"}, b={"const": 1}),
            '[{"a": true, "b": 1}, {"b": 1, "a": false}]',
            '[{"a": true, "b": 1}, {"b": 1, "a": t',
        ),
    ],
)
def test_items_are_equal_by_their_values(items, valid, invalid):
    constraint = held_to(set_of(items), any_order=True)
    assert fits(constraint, valid) and not after(constraint, invalid)


def test_only_a_set_is_checked_even_within_other_text():
    schema = record(list={"type": "array"}, set=set_of({}))
    reply = {"lark_grammar": "start: text @arguments\ntext[lazy]: /(?s:.*)<call>/"}
    parts = [reply, json_part("it", schema) | {"name": "arguments"}]
    start = after(
        PartsConstraint("it", parts, tokenizer()), '[1, 1] " <call>{"list": [1, 1], "set": '
    )
    assert fits(start, '["[1, 1]", 1]}') and not after(start, "[1, 1]")
    one_token = [tokenizer().piece(id) for id in range(tokenizer().n_vocab)].index(b"[1, 1]")
    assert not start.allowed()[one_token] and not start.takes(one_token)
