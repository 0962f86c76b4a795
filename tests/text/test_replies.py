"""Reasoning and tool calls. Each template here is cut down to how its family writes those."""

import json
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scripted import QWEN_XML, parsed, with_special_tokens, writing

from refengine import Chat, Context, Generator, InvalidArgument, Model

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]},
    },
    "required": ["city"],
    "$defs": {"day": {"type": "integer", "minimum": 0, "maximum": 9}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather.now", "description": "No arguments."}},
]
ARGUMENTS = {"city": 'Zürich "}\\\n{', "days": [1, 2], "unit": "C"}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
CALLS = [("weather", ARGUMENTS), ("weather.now", {})]


def template(call, opening="a:", mentions=""):
    call = call.replace("NAME", "{{ c.function.name }}")
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
        "{% for c in m.tool_calls %}"
        + call.replace("JSON", "{{ c.function.arguments | tojson }}")
        + "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}"
        + f"{opening}{{% endif %}}{{# {mentions} #}}"
    )


HERMES = template('<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>', "a:", "<think>")
HARMONY = template(
    " to=functions.NAME<|channel|>commentary json<|message|>JSON",
    "<|start|>assistant",
    "<|channel|>analysis<|message|>",
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# The template, what the model writes, and the reasoning, content and number of calls in that.
FAMILIES = {
    "hermes": (
        HERMES,
        "<think>\nUse <tool_call>.\n</think>\n\nOne moment.\n"
        f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather.now", "arguments": {}}\n</tool_call>',
        ("Use <tool_call>.", "One moment.", 2),
    ),
    "qwen-xml": (
        template(QWEN_XML, "a:<think>\n"),
        f"Hm.\n</think>\n\n<tool_call>\n<function=weather>\n{XML}</function>\n</tool_call>\n"
        "<tool_call>\n<function=weather.now>\n</function>\n</tool_call>",
        ("Hm.", "", 2),
    ),
    "llama-3": (
        template('{"name": "NAME", "parameters": JSON}'),
        f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {JSON}}}',
        ("", "", 1),
    ),
    "mistral-nemo": (
        template(
            "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
            '{"name": "NAME", "arguments": JSON, "id": "{{ c.id }}"}{{ "]" if loop.last }}'
        ),
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}, "id": "abcdefghi"}}, '
        '{"name": "weather.now", "arguments": {}}]',
        ("", "", 2),
    ),
    "mistral": (
        template("[TOOL_CALLS]NAME[ARGS]JSON", "a:", "[THINK]"),
        f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]weather.now[ARGS]{{}}",
        ("Hm.", "Wait.", 2),
    ),
    "harmony": (
        HARMONY,
        f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        ("Hm.", "", 1),
    ),
    "harmony with a preamble": (
        HARMONY,
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f" to=functions.weather<|channel|>commentary json<|message|>{JSON}",
        ("Hm.", "Wait.", 1),
    ),
    "generic": (
        None,
        f'Wait.\n<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather.now", "arguments": {}}\n</tool_call>',
        ("", "Wait.", 2),
    ),
}


@pytest.fixture(scope="module")
def generator(talking_model, tmp_path_factory):
    path = with_special_tokens(talking_model, tmp_path_factory.mktemp("scripted") / "model.gguf")
    return Generator(Context(Model.load(path), n_ctx=2048))


@pytest.fixture(scope="module")
def formats(generator):
    asked = [{"role": "user", "content": ""}]
    chats = {
        key: Chat(generator, None, asked, row[0], tools=TOOLS) for key, row in FAMILIES.items()
    }
    return {family: chat.request()[1] for family, chat in chats.items()}


def said(chat, text, **options):
    reply = chat.say("Weather?", 400, **writing(chat._generator.ctx.model, text), **options)
    reply.read()
    return reply


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_parsed_and_the_conversation_goes_on(generator, family):
    source, text, (reasoning, content, n_calls) = FAMILIES[family]
    chat = Chat(generator, template=source, tools=TOOLS)
    reply = said(chat, text)
    assert (reply.text, reply.finish_reason) == (text, "eos")
    assert (reply.reasoning, reply.content, calls_of(reply)) == (
        reasoning,
        content,
        CALLS[:n_calls],
    )
    assert len({call.id for call in reply.tool_calls}) == n_calls

    chat.add(*({"role": "tool", "tool_call_id": c.id, "content": "SUN"} for c in reply.tool_calls))
    assert chat.messages[1].get("reasoning_content", "") == reasoning
    prompt = chat.prompt_text()
    assert "No arguments." in prompt and "Zürich" in prompt and prompt.count("SUN") == n_calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_fits_its_schema_whatever_the_model_wants(generator, family):
    tokenizer = generator.ctx.model.tokenizer
    ends = {tokenizer.encode(text, parse_special=True)[-1]: 3 for text in ("}", "]", '"')}
    named = {"type": "function", "function": {"name": "weather"}}
    tools = TOOLS
    if family == "qwen-xml":  # noise would never spell the end of a string
        numbers = {"days": WEATHER["properties"]["days"], "city": {"enum": ["a", "b"]}}
        tools = [
            named
            | {"function": {"name": "weather", "parameters": WEATHER | {"properties": numbers}}}
        ]
    for seed in range(3):
        chat = Chat(generator, template=FAMILIES[family][0], tools=tools, reasoning=False)
        options = {"tool_choice": named, "parallel_tool_calls": False, "logit_bias": ends}
        (reply := chat.say("Weather?", 600, seed=seed, **options)).read()
        ((name, arguments),) = calls_of(reply)
        jsonschema.validate(arguments, WEATHER | {"additionalProperties": False})
        assert (name, reply.content, reply.finish_reason) == ("weather", "", "eos")


def test_once_begun_a_call_cannot_name_an_unknown_function(generator):
    text = '<tool_call>\n{"name": "rm", "arguments": {}}\n</tool_call>'
    reply = said(Chat(generator, template=HERMES, tools=TOOLS[1:]), text, parallel_tool_calls=False)
    assert calls_of(reply) == CALLS[1:]


@pytest.mark.parametrize(
    ("source", "text", "expected"),
    [
        (HERMES, " A <tool, <think> and \n", ("", " A <tool, <think> and \n")),
        (HERMES, "<think>a</think>\n\nb", ("a", "b")),
        (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>b to=c", ("Hm.", "b to=c")),
        (FAMILIES["llama-3"][0], 'As {"name": 1}', ("", 'As {"name": 1}')),
        (None, "<think>a</think>b", ("", "<think>a</think>b")),  # its template has no reasoning
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_plain_answer_stays_content(generator, source, text, expected, tools):
    reply = said(Chat(generator, template=source, tools=tools), text)
    assert (reply.reasoning, reply.content, reply.tool_calls) == (*expected, [])


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (HERMES, '<think>Hm.</think>\n\n{"a": 1}'),
        (HARMONY, ANALYSIS + '<|channel|>final<|message|>{"a": 1}'),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    "wanted",
    [{"json_schema": {}}, {"regex": r'\{"a": [0-9]\}'}, {"grammar": r'root ::= "{\"a\": 1}"'}],
)
def test_a_schema_applies_to_the_content_and_not_the_reasoning(
    generator, source, text, tools, wanted
):
    reply = said(Chat(generator, template=source, tools=tools), text, **wanted)
    assert (reply.reasoning, reply.content) == ("Hm.", '{"a": 1}')


def test_reasoning_can_be_switched_off_and_arguments_reach_the_template(generator):
    def ending(source, **settings):
        messages = [{"role": "user", "content": ""}]
        chat = Chat(generator, None, messages, source, **settings)
        return chat.prompt_text().rpartition("<|im_end|>")[2]

    switched = template("", "{{ 'on' if enable_thinking else 'off' }}{{ effort }}", "<think>")
    assert [ending(switched, reasoning=each) for each in (None, True, False)] == ["on", "on", "off"]
    assert ending(switched, template_arguments={"enable_thinking": False, "effort": 3}) == "off3"
    assert ending(template("", "<think>\n"), reasoning=False) == "<think>\n</think>"
    assert ending(HARMONY, reasoning=False).endswith("<|message|><|end|><|start|>assistant")


def test_a_call_that_is_cut_short_is_not_a_call(generator):
    chat = Chat(generator, template=HERMES, tools=TOOLS)
    text = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}'
    reply = chat.say("Weather?", 45, **writing(generator.ctx.model, text))
    deltas = list(reply.deltas())
    assert deltas[0].name == "weather" and JSON.startswith("".join(d.arguments for d in deltas))
    assert (reply.finish_reason, reply.tool_calls) == ("length", [])
    assert chat.messages[-1] == {"role": "assistant", "content": ""}


def test_an_assistants_message_is_continued(generator):
    asked = {"role": "user", "content": "Why?"}
    begun = {"role": "assistant", "content": None, "reasoning_content": "Let me"}
    chat = Chat(generator, None, [asked, begun], HERMES)
    assert chat.prompt_text().endswith("a:<think>Let me")
    chat.reply(**writing(generator.ctx.model, " see.</think>As")).read()
    chat.reply(**writing(generator.ctx.model, " so.")).read()
    assert chat.messages[1:] == [begun | {"content": "As so.", "reasoning_content": "Let me see."}]


def test_with_the_choice_none_the_model_is_not_told_of_tools(generator):
    chat, plain = Chat(generator, tools=TOOLS), Chat(generator)
    assert chat.say("a", 9, temp=0, tool_choice="none").read() == plain.say("a", 9, temp=0).read()


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        (None, "required", "there are no tools"),
        (TOOLS, "any", "tool_choice is"),
        (TOOLS, {"function": {"name": "rm"}}, "not among the tools"),
        (TOOLS * 2, None, "a name of its own"),
        ([{"function": {"name": 'a"b'}}], None, "a name of its own"),
        ([{"function": {"name": "a", "parameters": {"properties": 3}}}], None, "tools: "),
        ([{"function": {"name": "a", "description": "x" * 2**18}}], None, "over the limit"),
    ],
)
def test_bad_tools_are_refused_by_cause(generator, tools, choice, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Chat(generator, tools=tools).say("a", tool_choice=choice)


@given(st.sampled_from(list(FAMILIES)), st.lists(st.integers(0, 300)), st.integers(0, 300))
def test_the_result_does_not_depend_on_where_tokens_end(formats, family, cuts, length):
    text = FAMILIES[family][1][:length]
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), 300])]
    assert parsed(formats[family], pieces) == parsed(formats[family], [text])


# --- Stop strings, and a budget for reasoning

THOUGHT = "<think>a STOP\nb</think>\n\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "STOP"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "stop", "content", "n_calls", "reason"),
    [
        (THOUGHT + "c STOP d", "STOP", "c ", 0, "stop"),
        (THOUGHT + "c\nd", "\n", "c", 0, "stop"),
        (THOUGHT + "c <tool d", "<tool ", "c ", 0, "stop"),
        (THOUGHT + "c ST", "STOP", "c ST", 0, "eos"),
        (THOUGHT + "c ST" + CALL, "STOP", "c ST", 1, "eos"),
        (THOUGHT + "c\n" + CALL, ["\n", "}", "think"], "c", 1, "eos"),
        (THOUGHT + "c STOP" + CALL, "STOP", "c ", 0, "stop"),
    ],
)
def test_stop_strings_apply_to_the_content_alone(generator, text, stop, content, n_calls, reason):
    reply = said(Chat(generator, template=HERMES, tools=TOOLS), text, stop=stop)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("a STOP\nb", content, reason)
    assert calls_of(reply) == [("weather", {"city": "STOP"})] * n_calls
    assert reply.text == (text if reason == "eos" else THOUGHT + content)


def test_a_stop_string_may_spell_a_control_token_in_the_content(generator):
    text = "<think>a[ARGS]b</think>c[ARGS]d"
    reply = said(Chat(generator, template=HERMES), text, stop="[ARGS]")
    assert (reply.text, reply.finish_reason) == ("<think>ab</think>c", "stop")


@pytest.mark.parametrize("options", [{}, {"regex": "x+"}, {"stop": "y"}])
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("<a:think>", "</a:think>"),  # which takes several tokens
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ],
)
def test_reasoning_ends_when_its_budget_is_spent(generator, start, end, tools, options):
    (x,) = generator.ctx.model.tokenizer.encode("x")
    for budget in 0, 5:
        chat = Chat(generator, template=template("", start), tools=tools)
        reply = chat.say("", 30, reasoning_budget=budget, logit_bias={x: 100}, **options)
        assert reply.read().startswith("x" * budget + end[:7])
        assert (reply.reasoning, reply.parsed.n_reasoning_tokens()) == ("x" * budget, budget)
        assert set(reply.content) == {"x"}


def test_a_budget_spares_a_character_a_call_and_reasoning_that_is_short(generator):
    def reply_to(text, budget):
        return said(Chat(generator, template=HERMES, tools=TOOLS), text, reasoning_budget=budget)

    assert reply_to("<think>aé</think>b", 2).text == "<think>aé</think>b"
    assert reply_to("<think>ab</think>c", 9).parsed.n_reasoning_tokens() == 2
    assert calls_of(reply_to("<think>a" + CALL, 14)) == [("weather", {"city": "STOP"})]
    with pytest.raises(InvalidArgument, match="reasoning_budget"):
        reply_to("", -1)


# --- Calls in the history, and a named choice


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "generic"])
@pytest.mark.parametrize("arguments", ['{"city": "Osl', '["Osl"]'])
def test_a_call_that_comes_back_broken_is_shown_as_it_is(generator, family, arguments):
    call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Try again."},
    ]
    prompt = Chat(generator, None, messages, FAMILIES[family][0], tools=TOOLS).prompt_text()
    assert "invalid_json" in prompt and arguments in prompt.replace('\\"', '"')


def test_a_named_function_is_called_once(generator):
    chat, named = Chat(generator, template=HERMES, tools=TOOLS), {"function": {"name": "weather"}}
    assert len(said(chat, CALL * 2, tool_choice="required").tool_calls) == 2
    chat.take_back(0)
    assert said(chat, CALL * 2, tool_choice=named).text == CALL


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({}, "It is 09:30."),
        ({"json_schema": {}}, '{"answer": "It is 09:30."}'),
        ({"tool_choice": "required"}, '<tool_call>\n{"name": "final_answer"'),
    ],
)
def test_a_model_that_we_teach_sees_an_answer_of_the_kind_that_is_due(generator, options, answer):
    request, _ = Chat(generator, None, [{"role": "user", "content": "Q"}], tools=TOOLS).request(
        **options
    )
    turns = generator.ctx.model.tokenizer.decode(request.prompt, special=True).split("<|im_end|>")
    assert [turn[0] for turn in turns] == list("suauaua") and turns[4].startswith("a:" + answer)
