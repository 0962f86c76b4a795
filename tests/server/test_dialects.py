"""Responses and Messages, through the official clients. A chat completion says what is right."""

import json

import anthropic
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState as StreamState
from openai.types.chat import ChatCompletionChunk
from support.serving import Served

from refengine import Context, Generator, Model
from refengine.server.dialects import ChatCompletions, Messages, Responses
from refengine.server.refusals import Refusal
from refengine.server.text_service import TextService

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# It shows every field of a message, and opens the reasoning if that is switched on.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.reasoning_content %}<think>"
    "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
    "{{ reasoning_effort }}assistant:{{ '<think>' if enable_thinking }}"
)
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "room": {"enum": ["küche", "hall"]}},
    "required": ["on", "room"],
    "additionalProperties": False,
}
LIGHT = {"name": "light", "description": "Switch it."}
ASKED = [{"role": "user", "content": "héllo"}]
SEEDED = {"extra_body": {"seed": 3}, "model": "any"}
THINKING = {"seed": 3, "reasoning_budget_tokens": 6, "ignore_eos": True}
THINKING |= {"chat_template_kwargs": {"enable_thinking": True}}


class Light(pydantic.BaseModel):
    on: bool


@pytest.fixture(scope="module")
def served(talking_model):
    flags = "-c", 2048, "-t", 1, "--chat-template", TEMPLATE, "-rea", "off"
    with Served(talking_model, *flags) as served:
        yield served


@pytest.fixture(scope="module")
def claude(served):
    """Both clients check each reply and event against their types."""
    served.client._strict_response_validation = True
    return anthropic.Anthropic(
        base_url=served.url, api_key="none", max_retries=0, _strict_response_validation=True
    )


def chat(served, messages=ASKED, **body):
    reply = served.post("/v1/chat/completions", messages=messages, **{"seed": 3} | body)
    return reply["choices"][0]["message"], reply["usage"]


def both_responses(served, **options):
    """The whole reply, once it is seen to be what the stream adds up to."""
    whole = served.client.responses.create(**options)
    events = list(served.client.responses.create(stream=True, **options))
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert events[-1].type == f"response.{whole.status}"
    done = [each.item for each in events if each.type == "response.output_item.done"]
    assert done == events[-1].response.output
    for at, (item, streamed) in enumerate(zip(whole.output, done, strict=True)):
        deltas = (e.delta for e in events if e.type.endswith(".delta") and e.output_index == at)
        assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
        assert item.model_dump(exclude={"id"}) == streamed.model_dump(exclude={"id"})
    return whole


def both_messages(claude, **options):
    whole = claude.messages.create(**options)
    with claude.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    fields = {"type", "text", "thinking", "signature", "id", "name", "input"}
    assert [block.model_dump(include=fields) for block in streamed.content] == [
        block.model_dump(include=fields) for block in whole.content
    ]
    assert (streamed.stop_reason, streamed.seed) == (whole.stop_reason, whole.seed)
    assert streamed.usage.input_tokens == 1 and streamed.usage.cache_read_input_tokens > 0
    return whole


def test_one_conversation_gives_one_text_and_one_reasoning(served, claude):
    expected, usage = chat(
        served, [{"role": "system", "content": "Be brief."}, *ASKED], max_tokens=30, **THINKING
    )
    assert expected["reasoning_content"] and expected["content"]

    response = both_responses(
        served,
        model="any",
        instructions="Be brief.",
        input="héllo",
        max_output_tokens=30,
        extra_body=THINKING,
    )
    assert response.output[0].content[0].text == expected["reasoning_content"]
    assert (response.output_text, response.status) == (expected["content"], "incomplete")
    assert response.usage.total_tokens == usage["total_tokens"]
    assert 6 <= response.usage.output_tokens_details.reasoning_tokens < 30

    options = {"model": "any", "system": "Be brief.", "messages": ASKED}
    options["thinking"] = {"type": "enabled", "budget_tokens": 6}
    extra = {"seed": 3, "ignore_eos": True}
    message = both_messages(claude, max_tokens=30, extra_body=extra, **options)
    thought, text = message.content
    assert (thought.thinking, text.text) == (expected["reasoning_content"], expected["content"])
    assert thought.signature and message.stop_reason == "max_tokens"
    assert claude.messages.count_tokens(**options).input_tokens == usage["prompt_tokens"]


def test_a_call_there_and_back(served, claude):
    tools = [{"type": "function", "function": LIGHT | {"parameters": SWITCH}}]
    once = {"tool_choice": "required", "parallel_tool_calls": False}
    called, _ = chat(served, tools=tools, **once)
    (call,) = called["tool_calls"]
    called["reasoning_content"], arguments = "Hm.", call["function"]["arguments"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": "done"}
    history = [*ASKED, called, result, {"role": "user", "content": "And?"}]
    expected, usage = chat(served, history, tools=tools, max_tokens=9)

    flat = [{"type": "function", "parameters": SWITCH, "strict": True, **LIGHT}]
    (item,) = both_responses(served, input=ASKED, tools=flat, **once, **SEEDED).output
    assert (item.call_id, item.arguments) == (call["id"], arguments)
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    output = {"type": "function_call_output", "call_id": item.call_id, "output": "done"}
    items = [*ASKED, thought, item, output, history[-1]]
    after = served.client.responses.create(input=items, tools=flat, max_output_tokens=9, **SEEDED)
    assert after.output_text == expected["content"]
    assert after.usage.input_tokens == usage["prompt_tokens"]

    options = SEEDED | {"tools": [LIGHT | {"input_schema": SWITCH}]}
    choice = {"type": "tool", "name": "light"}
    message = both_messages(claude, messages=ASKED, tool_choice=choice, max_tokens=200, **options)
    (block,) = message.content
    assert (block.input, message.stop_reason) == (json.loads(arguments), "tool_use")
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "any"}
    output = {"type": "tool_result", "tool_use_id": block.id, "content": "done"}
    messages = [*ASKED, {"role": "assistant", "content": [thought, block]}]
    messages.append({"role": "user", "content": [{"type": "text", "text": "And?"}, output]})
    after = claude.messages.create(messages=messages, max_tokens=9, **options)
    assert after.content[0].text == expected["content"]
    assert after.usage.input_tokens + after.usage.cache_read_input_tokens == usage["prompt_tokens"]


def test_a_call_that_is_cut_off_can_be_sent_back(served, claude):
    options = SEEDED | {"tools": [LIGHT | {"input_schema": SWITCH}]}
    asked = options | {"messages": ASKED, "tool_choice": {"type": "tool", "name": "light"}}
    n_tokens = claude.messages.create(max_tokens=200, **asked).usage.output_tokens - 20
    cut = claude.messages.create(max_tokens=n_tokens, **asked)
    assert cut.stop_reason == "max_tokens" and len(cut.content[0].input) < 2

    flat = SEEDED | {"tools": [{"type": "function", "parameters": SWITCH, "strict": True, **LIGHT}]}
    create = served.client.responses.create
    (item,) = create(input=ASKED, tool_choice="required", max_output_tokens=n_tokens, **flat).output
    assert item.status == "incomplete" and not item.arguments.endswith("}")
    output = {"type": "function_call_output", "call_id": item.call_id, "output": "not JSON"}
    assert create(input=[*ASKED, item, output], max_output_tokens=1, **flat).output


def test_structured_output(served, claude):
    response = served.client.responses.parse(input=ASKED, text_format=Light, **SEEDED)
    message = claude.messages.parse(messages=ASKED, output_format=Light, max_tokens=99, **SEEDED)
    assert isinstance(response.output_parsed, Light)
    assert message.parsed_output == response.output_parsed and message.stop_reason == "end_turn"


def test_a_chats_fields_are_not_overwritten_by_a_dialects_defaults(served):
    format = {"type": "json_schema", "schema": {"const": 7}}
    reply = served.post("/v1/responses", input="a", response_format=format, logprobs=True)
    (part,) = reply["output"][0]["content"]
    assert part["text"].strip() == "7" and part["logprobs"]


def test_what_responses_echo_stays_json(served):
    body = '{"input": "a", "max_output_tokens": 1, "metadata": {"a": 1e999}}'
    assert served.http.post("/v1/responses", content=body).json()["metadata"] == {"a": None}


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"reasoning": {"context": "current_turn"}}, "context"),
        ({"reasoning": {"mode": "pro"}}, "mode"),
        ({"reasoning": {"experimental": {"persistent": {"deadline": "24h"}}}}, "experimental"),
        ({"multi_agent": {"enabled": True}}, "multi_agent"),
        ({"personality": "friendly"}, "personality"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
    ],
)
def test_responses_refuse_what_would_change_the_answer(served, fields, name):
    with pytest.raises(openai.BadRequestError, match=f"{name} is not implemented"):
        served.client.responses.create(input="a", max_output_tokens=1, extra_body=fields)


def translated(*messages):
    return Messages.read(json.dumps({"messages": messages}).encode()).messages


def test_a_result_that_has_failed_is_an_error():
    def result(**fields):
        block = {"type": "tool_result", "tool_use_id": "1", "content": "no", **fields}
        return translated({"role": "user", "content": [block]})

    assert result(status="failed") == result(is_error=True) != result(status="completed")
    with pytest.raises(Refusal, match="running"):
        result(status="running")


def test_a_system_message_may_last_only_until_the_users_next():
    note, answer = {"role": "system", "content": "Hurry."}, {"role": "assistant", "content": "Hi"}
    brief = note | {"clear_at": "next_user_message"}
    assert translated(*ASKED, brief) == translated(*ASKED, note)
    assert translated(*ASKED, brief, answer, *ASKED) == translated(*ASKED, answer, *ASKED)
    with pytest.raises(Refusal, match="output_config"):
        translated(*ASKED, note | {"output_config": {"effort": "low"}})


@pytest.fixture(scope="module")
def service(talking_model):
    generator = Generator(Context(Model.load(talking_model), 512, n_seq_max=4, kv_unified=True))
    return TextService("any", generator, {}, {"template": TEMPLATE, "template_arguments": None})


def finish(service, job):
    service.scheduler.start(job)
    while not job.finish_reason:
        service.scheduler.step()


def test_only_the_last_item_is_cut_off_however_late_the_stream_is_read(service):
    body = {"input": "a", "max_output_tokens": 30} | THINKING
    exchange = Responses.of(json.dumps(body).encode(), [service])
    finish(service, exchange.job)
    done = [e["item"] for e in exchange.new_events() if e["type"] == "response.output_item.done"]
    assert [item["status"] for item in done] == ["completed", "incomplete"]


def test_a_chats_choices_open_in_order_whichever_is_first_to_have_a_token(service):
    body = {"messages": ASKED, "n": 3, "regex": "abc", "reasoning_effort": "none"}
    exchange, state = ChatCompletions.of(json.dumps(body).encode(), [service]), StreamState()
    for i in 1, 0, 2:
        finish(service, exchange.jobs[i])
        for event in exchange.new_events():
            state.handle_chunk(ChatCompletionChunk(**event))
    messages = [choice.message for choice in state.get_final_completion().choices]
    assert [(each.role, each.content) for each in messages] == [("assistant", "abc")] * 3


def test_a_stop_sequence_is_named(claude):
    options = {"model": "any", "messages": ASKED, "extra_body": {"regex": "abcdef"}}
    message = claude.messages.create(max_tokens=20, stop_sequences=["x", "de"], **options)
    assert (message.content[0].text, message.stop_reason) == ("abc", "stop_sequence")
    assert message.stop_sequence == "de"


def test_responses_have_the_chats_log_probabilities(served):
    body = {"seed": 3, "regex": "abcdef", "top_logprobs": 2}
    expected = served.post("/v1/chat/completions", messages=ASKED, logprobs=True, **body)
    found = served.post("/v1/responses", input=ASKED, **body)["output"][0]["content"][0]
    assert found["logprobs"] == expected["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "context length"),
        ({"extra_body": {"mcp_servers": [{}]}}, "mcp_servers"),
        ({"extra_body": {"context_management": {"edits": [{}]}}}, "context_management"),
    ],
)
def test_errors_have_anthropics_shape(claude, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
        claude.messages.create(**{"model": "any", "max_tokens": 1, "messages": ASKED} | fields)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"].keys() - {"details"} == {"type", "message"}


def test_a_client_that_would_keep_its_thread_here_sends_all_of_it(claude):
    def light(on: bool) -> str:
        return "done"

    options = SEEDED | {"messages": ASKED, "max_tokens": 200, "max_iterations": 2}
    options["tool_choice"] = {"type": "tool", "name": "light"}
    replies = claude.beta.messages.tool_runner(tools=[anthropic.beta_tool(light)], **options)
    first, second = (r.usage.input_tokens + r.usage.cache_read_input_tokens for r in replies)
    assert second > first


def test_an_error_in_a_stream_is_raised_by_each_client(served, claude):
    impossible = {"regex": "ab", "logit_bias": [["b", False]]}
    options = {"model": "any", "stream": True, "extra_body": impossible}
    with pytest.raises(anthropic.APIStatusError, match="leaves no token"):
        list(claude.messages.create(messages=ASKED, max_tokens=9, **options))
    with pytest.raises(openai.APIError, match="leaves no token"):
        list(served.client.responses.create(input="a", **options))


def test_anthropics_client_lists_the_models(served, claude, talking_model):
    assert [model.id for model in claude.models.list()] == [str(talking_model)]


def test_the_log_has_a_line_for_each_request_and_no_text_of_a_clients(served):
    n_before = len(served.log().splitlines())
    secret = [{"role": "user", "content": "secret"}]
    served.post("/v1/messages", messages=secret, model="secret", max_tokens=2, ignore_eos=True)
    served.http.post("/v1/messages?secret", json={"messages": secret, "top_p": "secret"})
    served.http.request("SECRET", "/secret")
    served.http.get("/v1/models/secret")
    served.http.get("/health")
    lines = served.log().splitlines()[n_before:][:4]
    assert "secret" not in served.log().lower()
    assert lines[0].startswith("POST /v1/messages 200, ") and "2 generated" in lines[0]
    assert [line.rpartition(",")[0] for line in lines[1:]] == [
        "POST /v1/messages 400, error 400, in top_p",
        "- - 404, error 404",
        "GET /v1/models/{name:path} 404, error model_not_found, in model",
    ]
