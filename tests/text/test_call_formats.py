"""Each notation of arguments, and how families stray, through a reply's grammar and its parser."""

import json
import random
from itertools import permutations

import jsonschema
import numpy as np
import pytest
from support.scripted import QWEN_XML, dictated, parsed, with_special_tokens

from refengine import Chat, Context, Generator, InvalidArgument, Model

EACH = "{% for k, v in c.function.arguments.items() %}"
COMMA = "{{ ',' if not loop.last }}{% endfor %}"
GEMMA_VALUE = (
    "{% macro spelt(v) %}{% if v is string %}QUOTE{{ v }}QUOTE{% elif v is mapping %}"
    "{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ spelt(x) }}" + COMMA + "}"
    "{% elif v is iterable %}[{% for x in v %}{{ spelt(x) }}" + COMMA + "]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
BARE = "{{ v if v is string else v | tojson }}"
CALLS = {
    "json": '<tool_call>\n{"name": "NAME", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>",
    "compact json": "<call>NAME:{{ loop.index }}<args>"
    "{{ c.function.arguments | tojson(separators=(',', ':')) }}</call>",
    "xml": QWEN_XML,
    "keys and values": f"<tool_call>NAME{EACH}<k>{{{{ k }}}}</k><v>{BARE}</v>{{% endfor %}}"
    "</tool_call>",
    "typed": f'<calls><invoke name="NAME">{EACH}<p name="{{{{ k }}}}" '
    f'string="{{{{ (v is string) | tojson }}}}">{BARE}</p>{{% endfor %}}</invoke></calls>',
    "cdata": f'<function name="NAME">{EACH}<p name="{{{{ k }}}}">'
    "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v }}</p>{% endfor %}</function>",
    "python": "<call>[NAME(" + EACH + "{{ k }}={{ ([v] | string)[1:-1] }}" + COMMA + ")]</call>",
    "gemma 4": GEMMA_VALUE.replace("QUOTE", '<|"|>')
    + "<|tool_call>call:NAME{{ spelt(c.function.arguments) }}<tool_call|>",
    "functiongemma": GEMMA_VALUE.replace("QUOTE", "<escape>")
    + "<start_function_call>call:NAME{{ spelt(c.function.arguments) }}<end_function_call>",
}
ASKED = [{"role": "user", "content": "?"}]
INTEGER, STRING, NULL = ({"type": each} for each in ("integer", "string", "null"))


@pytest.fixture(scope="module")
def chat_with(talking_model, tmp_path_factory):
    control = """<|"|> <|tool_call> <tool_call|> <escape> <|channel> <channel|> <|start|>
    <|channel|> <|message|> <|constrain|> <|end|> <|return|> <|call|> <|tool_call_start|>
    <|tool_call_end|>"""
    path = tmp_path_factory.mktemp("scripted") / "model.gguf"
    model = Model.load(with_special_tokens(talking_model, path, control.split()))
    generator = Generator(Context(model, n_ctx=8192))

    def chat_with(call, schema, strict=False, opening="", mentions="", messages=ASKED):
        call = CALLS.get(call, call).replace("NAME", "{{ c.function.name }}")
        source = (
            "{{ tools[0].function.description if tools }}{% for m in messages %}{{ m.content }}"
            f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{opening}{{% endif %}}{{# {mentions} #}}"
        )
        tools = [{"function": {"name": "f", "parameters": schema, "strict": strict}}]
        return Chat(generator, None, messages, source, tools=tools)

    return chat_with


def as_written(chat, *arguments):
    """Calls, as the chat's template writes them."""
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return chat._format._template.render([{"tool_calls": calls}]).removesuffix("<|im_end|>")


def comes_back(chat, *arguments):
    *_, calls, barred = dictated(chat, as_written(chat, *arguments))
    # As text, since to Python True is 1, and dicts have no order.
    return barred == "" and json.dumps(calls) == json.dumps([("f", each) for each in arguments])


@pytest.mark.parametrize("notation", CALLS)
def test_arguments_come_in_any_order(chat_with, notation):
    properties = {"offset": INTEGER, "limit": INTEGER, "path": STRING}
    chat = chat_with(notation, {"properties": properties, "required": ["path"]})
    orders = permutations([("path", "a"), ("limit", 1), ("offset", 2)])
    assert comes_back(chat, *map(dict, orders), {"path": ""})
    assert not comes_back(chat, {"limit": 1})
    assert not comes_back(chat, {"path": "a", "other": 1})
    twice = as_written(chat, {"path": "a", "limit": 1, "offset": 2}).replace("offset", "limit")
    assert dictated(chat, twice)[2] == []


@pytest.mark.parametrize("notation", ["json", "xml"])
def test_many_arguments_come_in_any_order(chat_with, notation):
    keys = [f"k{n}" for n in range(80)]
    chat = chat_with(notation, {"properties": dict.fromkeys(keys, INTEGER), "required": keys[20:]})
    assert comes_back(chat, dict.fromkeys(reversed(keys), 1))
    assert not comes_back(chat, dict.fromkeys(keys[:-1], 1))


NODE = {
    "properties": {"b": {"type": "boolean"}, "next": {"$ref": "#/$defs/node"}},
    "type": "object",
}
# A schema, values that fit it, and one that does not.
VALUES = {
    "text": (STRING, ["1", "null", "", " a\n", "é \"'\\n </ }]) =:,\t\x01"], None),
    "nullable": ({"anyOf": [STRING, NULL]}, [None, "a", "1", "null a", '"a"'], None),
    "union": ({"type": ["integer", "string", "array"]}, [1, "1.5", [1, "a"], "[1", "true"], None),
    "listed": ({"enum": ["1", "None", "a b", 2, False]}, ["1", "None", "a b", 2, False], "b"),
    "bounded": ({"anyOf": [{"type": "number", "minimum": 0}, NULL]}, [0.5, 7, None], -1),
    "list": ({"type": "array", "items": STRING}, [[], ["</p>", "it's\n"]], [1]),
    "tree": ({"$ref": "#/$defs/node"}, [{"next": {"b": True}, "b": False, "c": [None]}], {"b": 1}),
    "map": ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a": 1}], {"a": "b"}),
    "any": ({}, [1, "a", {"a": [1.5]}, None], None),
    "same": ({"$ref": "#/properties/bounded", "maximum": 9}, [9], -1),
}
SCHEMA = {"properties": {key: row[0] for key, row in VALUES.items()}, "$defs": {"node": NODE}}


@pytest.mark.parametrize("notation", CALLS)
def test_each_value_has_its_schemas_type(chat_with, notation):
    chat = chat_with(notation, SCHEMA)
    assert comes_back(chat, *({key: each} for key, row in VALUES.items() for each in row[1]))
    for key, (_, _, wrong) in VALUES.items():
        assert wrong is None or not dictated(chat, as_written(chat, {key: wrong}))[2], key


@pytest.mark.parametrize("notation", ["json", "python"])
def test_a_string_may_escape_any_character_but_not_half_of_one(chat_with, notation):
    chat = chat_with(notation, {"properties": {"a": STRING}})
    text = as_written(chat, {"a": "X"})
    assert dictated(chat, text.replace("X", r"\u00e9\ud83d\ude00"))[2] == [("f", {"a": "é😀"})]
    assert dictated(chat, text.replace("X", r"\ud83d"))[2] == []


def test_a_value_that_is_said_to_be_a_string_is_one(chat_with):
    chat = chat_with("typed", {"properties": {"a": {"type": ["string", "integer", "null"]}}})
    assert comes_back(chat, {"a": "1"}, {"a": 1}, {"a": "null"}, {"a": None})


@pytest.mark.parametrize("notation", CALLS)
def test_whatever_the_grammar_lets_through_fits_a_strict_schema(chat_with, notation):
    limited = {
        "short": {"anyOf": [{"type": "string", "pattern": "^a{1,3}$"}, NULL]},
        "pair": {"type": "array", "items": {"enum": ["a", 1]}, "minItems": 2, "maxItems": 2},
        "node": {"type": "object", "properties": {"b": NULL}, "additionalProperties": False},
    }
    properties = limited | {key: VALUES[key][0] for key in ("listed", "bounded", "same")}
    schema = {
        "properties": properties,
        "required": ["short", "pair"],
        "additionalProperties": False,
    }
    chat = chat_with(notation, schema, strict=True)
    request, format = chat.request(tool_choice={"function": {"name": "f"}})
    tokenizer, choose = chat._generator.ctx.model.tokenizer, random.Random(0).choice
    for _ in range(8):
        constraint, text = request.constraint.fork(), b""
        while not constraint.is_whole:
            constraint.accept(token := choose(np.flatnonzero(constraint.allowed()).tolist()))
            text += tokenizer.piece(token, special=True)
        ((_, arguments),) = parsed(format, [text.decode()])[2]
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("notation", ["json", "xml", "python", "gemma 4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"a": INTEGER}}}},
        {"anyOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": STRING}}]},
        {"type": "object"},
        {"additionalProperties": {}},
    ],
)
def test_the_arguments_need_not_be_listed_at_the_top(chat_with, notation, schema):
    calls = [{"a": 1}] if "$ref" in schema else [{"a": 1}, {"b": "c"}]
    assert comes_back(chat_with(notation, schema), *calls)


NEVER, LIST = {"not": {}}, {"type": "array"}


def with_a(schema):
    return {"properties": {"a": schema}}


@pytest.mark.parametrize("notation", ["json", "typed", "gemma 4"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (with_a({"anyOf": [NEVER, STRING]}), {"a": "b"}),  # as zod says that it is optional
        ({"properties": {"a": STRING, "b": NEVER}}, {"a": "b"}),
        (with_a({"anyOf": [{"const": "all"}, LIST]}), {"a": ["</p>"]}),
        (with_a(INTEGER) | {"patternProperties": {"^b": INTEGER}}, {"b1": 1}),
        ({"properties": {"path": STRING}, "required": "path"}, {"path": "b"}),
        (with_a(STRING | {"enum": None}) | {"required": None}, {"a": "b"}),
        (with_a({"type": "object", "required": True}), {"a": {}}),
        (with_a({"type": "str"}), {"a": "b"}),
        (with_a({"$ref": "#/x", "minimum": 0}) | {"$id": "#", "x": INTEGER}, {"a": 1}),
        (with_a(INTEGER) | {"required": ["b"], "minProperties": 1}, {"b": 1}),
    ],
)
def test_an_odd_schema_bars_no_valid_call(chat_with, notation, schema, arguments):
    assert comes_back(chat_with(notation, schema), arguments)


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"allOf": [{"pattern": "^1"}, {"pattern": "3$"}]},  # as zod has two patterns
        STRING | {"anyOf": [{"format": "date"}, {"maxLength": 3}]},
        {"allOf": [STRING, {"description": "Any."}]},
    ],
)
def test_a_string_whose_limits_are_waived_is_still_a_string(chat_with, schema):
    assert comes_back(chat_with("xml", with_a(schema)), {"a": "123"})


def test_a_union_at_the_top_leaves_an_argument_required(chat_with):
    chat = chat_with("xml", with_a(INTEGER) | {"required": ["a"], "anyOf": [{}, {}]})
    assert comes_back(chat, {"a": 1}) and not comes_back(chat, {})


SET = LIST | {"uniqueItems": True}


@pytest.mark.parametrize(
    ("other", "valid", "invalid"),
    [
        (INTEGER | {"minimum": 0}, "1", "-1"),
        ({"const": 1}, "1", "2"),
        (LIST | {"items": STRING}, '["b"]', "[1]"),
        (SET, "[1, 2]", "[1, 1]"),
    ],
)
def test_a_strict_union_in_tags_tells_its_string_from_the_rest(chat_with, other, valid, invalid):
    chat = chat_with("xml", with_a({"anyOf": [STRING, other]}), strict=True)
    for text in valid, json.dumps(invalid):
        assert dictated(chat, as_written(chat, {"a": text}))[2] == [("f", {"a": json.loads(text)})]
    assert dictated(chat, as_written(chat, {"a": invalid}))[2] == []


def test_a_choice_with_a_limit_and_one_without_may_open_alike(chat_with):
    first, second = ({"type": "object"} | with_a(each) for each in (INTEGER, STRING))
    chat = chat_with("json", with_a({"anyOf": [first, second | {"minProperties": 1}]}))
    assert comes_back(chat, {"a": {"a": 1}}, {"a": {"a": "b"}})
    first, second = ({"type": "object"} | with_a(each) for each in (SET, LIST))
    chat = chat_with("python", with_a({"anyOf": [first, second]}), strict=True)
    assert comes_back(chat, {"a": {"a": ["b", "c"]}})


@pytest.mark.parametrize("notation", ["json", "xml", "python", "gemma 4"])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"pattern": r"\b"}, "pattern"),
        ({"format": "jwt"}, "the format"),
        ({"oneOf": [{}, {}]}, "oneOf"),
        ({"multipleOf": 2**-12}, "multipleOf"),
        ({"propertyNames": {"format": "jwt"}}, "the format"),
        ({"contains": {}}, "contains"),
        ({"required": ["b"], "additionalProperties": False}, "'b' is required"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_a_strict_tool(chat_with, notation, schema, cause):
    schema = with_a({"items": with_a(schema)})
    assert comes_back(chat_with(notation, schema), {"a": 1})
    with pytest.raises(InvalidArgument, match=f"^tools: {cause}"):
        chat_with(notation, schema, strict=True).request()


A = with_a(INTEGER)
XML = "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
GEMMA = "<|tool_call>call:f{a:1}<tool_call|>"


@pytest.mark.parametrize(
    ("notation", "opening", "text", "reasoning", "content"),
    [
        ("xml", "<think>\n", "Hm.\n<tool_call>\n" + XML, "Hm.", ""),
        ("xml", "", "#include <functional>\n" + XML + "\n", "", "#include <functional>"),
        (
            "json",
            "<think>",
            'A <tool_call>.<tool_call>{"name":"f","arguments":{\n"a":1\n}}',
            "A <tool_call>.",
            "",
        ),
        ("keys and values", "", "<tool_call>f\n<k>a</k>\n<v>1</v>\n</tool_call>", "", ""),
        ("python", "", '<call>[f("a"=1)]', "", ""),
        ("gemma 4", "<|channel>thought\n", "Hm." + GEMMA, "Hm.", ""),
        ("gemma 4", "<|channel>thought\n", "Hm.<channel|>So.<channel|>" + GEMMA, "Hm.", "So."),
        (
            "gemma 4",
            "<|channel>thought\n<channel|>",
            "So.<|channel>thought\n<channel|>" + GEMMA,
            "",
            "So.",
        ),
        ("gemma 4", "", GEMMA.replace("a:1", '<|"|>a<|"|>: 1'), "", ""),
    ],
)
def test_a_call_that_strays_is_a_call(chat_with, notation, opening, text, reasoning, content):
    chat = chat_with(notation, A, opening=opening)
    assert dictated(chat, text) == (reasoning, content, [("f", {"a": 1})], "")
    if reasoning and not content:
        for options in {"tool_choice": "required"}, {"json_schema": {}}:
            assert dictated(chat, text, **options) == (reasoning, "", [("f", {"a": 1})], "")


NEXT, ANALYSIS = "<|end|><|start|>assistant", "<|channel|>analysis<|message|>"
FINAL, PREAMBLE = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"
HARMONY = (
    " to=functions.NAME<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}"
)


@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize(
    ("sign", "text", "reasoning", "content"),
    [
        (ANALYSIS, f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}1", "a\nb", "1"),
        (ANALYSIS, f"{ANALYSIS}a{NEXT}{PREAMBLE}c{NEXT}{ANALYSIS}b{NEXT}{FINAL}d", "a\nb", "c\nd"),
        (ANALYSIS, f"{ANALYSIS}a{NEXT}<|channel|>final <|constrain|>JSON<|message|>1", "a", "1"),
        (ANALYSIS, f"<|channel|>commentary to=assistant{ANALYSIS}a{NEXT}{FINAL}1", "a", "1"),
        (
            ANALYSIS,
            f"<|channel|> analysis<|message|> a<|end|><|start|> assistant{FINAL} 1",
            "a",
            "1",
        ),
        (
            "[BEGIN FINAL RESPONSE]",
            "Here are my reasoning steps:\na\n[BEGIN FINAL RESPONSE]\nb\n[END FINAL RESPONSE]",
            "a",
            "b",
        ),
        (
            "<|open|>message",
            "<|open|>think<|sep|>a<|close|>think<|sep|><|open|>response<|sep|>b<|close|>response<|sep|><|close|>message<|sep|>",
            "a",
            "b",
        ),
        ("<|open|>message", "<|open|>think<|sep|>a<|open|>response<|sep|>1", "a", "1"),
        (
            "to=self<|message|>",
            " to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>1",
            "a",
            "1",
        ),
        ("<mm:think>", "</mm:think>1", "", "1"),
        ("<ifm|think>", "<ifm|think_fast>a</ifm|think>1", "a", "1"),
    ],
)
def test_markup_is_neither_reasoning_nor_content(chat_with, sign, text, reasoning, content, choice):
    chat = chat_with(HARMONY if sign == ANALYSIS else "json", A, mentions=sign)
    assert dictated(chat, text, tool_choice=choice) == (reasoning, content, [], "")
    if content == "1":
        options = {"tool_choice": choice, "json_schema": INTEGER}
        assert dictated(chat, text + "x", **options) == (reasoning, content, [], "x")


def test_lfm2_gets_its_own_format_though_its_template_writes_no_calls(chat_with):
    text = '<|tool_call_start|>[f(a="<|im_end|>", b=[True])]<|tool_call_end|>'
    arguments = {"a": "<|im_end|>", "b": [True]}
    called = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    messages = [*ASKED, called, {"role": "tool", "content": "T"}]
    chat = chat_with("", {"type": "object"}, mentions="List of tools: ", messages=messages)
    assert chat.prompt_text() == f"?<|im_end|>{text}<|im_end|>T<|im_end|>"
    tokenizer = chat._generator.ctx.model.tokenizer
    tokens = [tokenizer.spellings[id] for id in chat.request()[0].prompt]
    assert (tokens.count("<|tool_call_start|>"), tokens.count("<|im_end|>")) == (1, 3)
    assert dictated(chat, text.replace("<|im_end|>", "a"))[2] == [("f", arguments | {"a": "a"})]


def test_a_notation_that_we_cannot_read_gives_way_to_the_one_that_we_teach(chat_with):
    chat = chat_with("<call>NAME" + EACH + "<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</call>", A)
    assert "<call>" not in chat.prompt_text()
    text = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert dictated(chat, text) == ("", "", [("f", {"a": 1})], "")
