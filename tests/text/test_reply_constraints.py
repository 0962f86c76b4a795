"""A schema, an expression or a grammar as the content of a reply, and the lexer's greed there."""

import json

import pytest
from support.scripted import QWEN_XML, with_special_tokens, writing

from refengine import Chat, Context, Generator, InvalidArgument, Model


def template(call, mentions="<think>"):
    """It writes only the calls, and mentions its reasoning tags."""
    call = call.replace("NAME", "{{ c.function.name }}")
    call = call.replace("JSON", "{{ c.function.arguments | tojson }}")
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}"
        f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
        f"{{{{ 'a:' if add_generation_prompt }}}}{{# {mentions} #}}"
    )


HERMES = template('<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>')
LLAMA = template('{"name": "NAME", "parameters": JSON}')
XML = template(QWEN_XML)
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


def tool(properties=None, strict=None, **keywords):
    parameters = {"properties": properties or {}, **keywords}
    return [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]


@pytest.fixture(scope="module")
def said(talking_model, tmp_path_factory):
    path = with_special_tokens(talking_model, tmp_path_factory.mktemp("scripted") / "model.gguf")
    generator = Generator(Context(model := Model.load(path), n_ctx=1024))

    def said(text, source=HERMES, tools=None, **options):
        chat = Chat(generator, template=source, tools=tools)
        (reply := chat.say("", len(text) + 20, **writing(model, text), **options)).read()
        return reply

    return said


@pytest.mark.parametrize("tools", [None, tool()], ids=["alone", "beside tools"])
@pytest.mark.parametrize("before", ["", "<think>Hm.</think>"])
@pytest.mark.parametrize(
    ("option", "gap", "content"),
    [
        ({"grammar": 'root ::= word "ing"\nword ::= [a-z]+'}, "\n\n", "sing"),
        ({"grammar": 'root ::= " yes"'}, "\n\n", " yes"),
        ({"grammar": r'root ::= [ \n]+ "a"'}, "", "\n a"),
        ({"grammar": r'root ::= "\ta"'}, " \n", "\ta"),
        ({"grammar": 'root ::= "a"?'}, "\n", ""),
        ({"grammar": 'root ::= "a" <think> !</think>* </think>'}, "\n", "a<think>b</think>"),
        ({"grammar": "root ::= .*"}, "", "So " + CALL),
        ({"regex": "[a-z]+ing"}, "\n\n", "sing"),
        ({"regex": " yes"}, "\n\n", " yes"),
        ({"regex": r"\n+a?"}, " ", "\n\n"),
        ({"regex": "a?"}, "\n", ""),
        ({"json_schema": {"type": "integer"}}, "\n\n", "12"),
        ({"json_schema": {"type": "string"}}, "\n\n", '"<tool_call> </think>"'),
    ],
)
def test_the_content_means_what_it_would_alone(said, option, gap, content, before, tools):
    text = (before and before + gap) + content
    reply = said(text, tools=tools, **option)
    assert (reply.text, reply.finish_reason) == (text, "eos")
    assert (reply.content, reply.tool_calls) == (content, [])


@pytest.mark.parametrize("option", [{"grammar": "root ::= .{0,30}"}, {"regex": "(?s:.{0,30})"}])
def test_what_the_parser_takes_for_reasoning_or_a_call_does_not_pass_as_content(said, option):
    reply = said("<think>" + "a" * 40 + "</think>b", **option)
    assert (reply.reasoning, reply.content) == ("a" * 40, "b")
    option = {kind: source.replace("30", "99") for kind, source in option.items()}
    reply = said(CALL.replace("{}", "[]"), tools=tool(), parallel_tool_calls=False, **option)
    assert reply.content == "" and next(reply.parsed.deltas()).name == "f" and "[" not in reply.text


def test_an_answer_may_begin_as_a_call_does(said):
    schema = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    assert said('{"name": "Ada"}', LLAMA, tool(), json_schema=schema).content == '{"name": "Ada"}'
    assert said('{"name": "f", "parameters": {}}', LLAMA, tool(), json_schema=schema).tool_calls


def test_no_call_escapes_its_schema_behind_white_space(said):
    reply = said('<think></think>\t{"name": "f", "parameters": {"x": 1}}', LLAMA, tool())
    assert [call.arguments for call in reply.tool_calls] == ["{}"]


@pytest.mark.parametrize("text", ["", "<think>a</think>", "\n", "<tool_call", "<<tool_call"])
def test_free_text_may_end_anywhere(said, text):
    reply = said(text, tools=tool())
    assert (reply.text, reply.finish_reason) == (text, "eos")


@pytest.mark.parametrize("before", ["<", "<tool", "a" + "\n" * 40, "\n" * 40])
def test_a_trigger_is_found_behind_any_text(said, before):
    reply = said(before + CALL.replace('"f"', '"g"'), tools=tool(), parallel_tool_calls=False)
    assert reply.text == before + CALL


@pytest.mark.parametrize(
    "arguments",
    [
        {"a": "", "ab": 1, "b": "x"},
        {"a": "\n</parameter", "ab": 10, "b": "xy"},
        {"a": "</parameter>\n\n", "b": "😀"},
    ],
)
def test_each_xml_parameter_ends_where_it_should(said, arguments):
    types = {"a": {"type": "string"}, "ab": {"type": "integer"}, "b": {"enum": ["x", "xy", "😀"]}}
    body = "".join(f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in arguments.items())
    reply = said(f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>", XML, tool(types))
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [arguments]


@pytest.mark.parametrize(
    ("source", "schema", "keywords", "refused"),
    [
        (HERMES, {"type": "array", "contains": {}}, {}, "contains"),
        (XML, {"type": "array", "contains": {}}, {}, "contains"),
        (XML, {"type": "string"}, {"minProperties": 1}, "at the top of its schema"),
    ],
)
def test_a_strict_tool_is_enforced_in_full_or_refused(said, source, schema, keywords, refused):
    assert said("Hi", source, tool({"a": schema}, strict=False, **keywords)).content == "Hi"
    with pytest.raises(InvalidArgument, match=refused):
        said("Hi", source, tool({"a": schema}, strict=True, **keywords))
    assert said("Hi", source, tool({"a": {"enum": ["b"]}}, strict=True)).content == "Hi"


def test_strict_is_true_or_false(said):
    with pytest.raises(InvalidArgument, match="true or false as its strict"):
        said("Hi", tools=tool(strict="yes"))


@pytest.mark.parametrize("source", [HERMES, XML])
def test_a_strict_tools_set_has_no_item_twice(said, source):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}
    call = CALL.replace("{}", '{"a": [1, 1]}')
    if source is XML:
        call = "<tool_call>\n<function=f>\n<parameter=a>\n[1, 1]\n</parameter>\n</function>"
    (found,) = said(call, source, tool({"a": schema}, strict=True)).parsed.calls(only_whole=False)
    assert "".join(found.arguments.split()).startswith('{"a":[1,2]')
