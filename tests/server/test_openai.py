"""The official client, against a real server process. The library says what is right."""

import json

import numpy as np
import openai
import pydantic
import pytest
from support.models import SMOLLM
from support.serving import Served

from refengine import Chat, Context, Embedder, Generator, Model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo"}]
ENDLESS = {"extra_body": {"ignore_eos": True}}
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "room": {"enum": ["küche", "hall"]}},
    "required": ["on", "room"],
}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": SWITCH}}]


@pytest.fixture(scope="module")
def served(talking_model):
    with Served(talking_model, "-c", 1024, "-t", 1, "-a", "tiny/one", "--embeddings") as served:
        yield served


@pytest.fixture(scope="module")
def generator(talking_model):
    return Generator(Context(Model.load(talking_model), 1024))


def chat(served, messages=ASKED, **options):
    return served.client.chat.completions.create(model="any", messages=messages, **options)


def complete(served, prompt, **options):
    return served.client.completions.create(model="any", prompt=prompt, **options)


def test_models(served):
    assert [model.id for model in served.client.models.list()] == ["tiny/one"]
    assert served.client.models.retrieve("tiny/one").meta["n_ctx"] == 1024
    with pytest.raises(openai.NotFoundError, match="tiny/one"):
        served.client.models.retrieve("gpt-5")


def test_a_chat_is_the_librarys_whole_or_streamed_cached_or_not(served, generator):
    expected = Chat(generator, messages=ASKED).reply(40, seed=7, ignore_eos=True, logprobs=2)
    options = {"max_tokens": 40, "seed": 7, "logprobs": True, "top_logprobs": 2} | ENDLESS
    (choice,) = (first := chat(served, **options)).choices
    assert (choice.message.content, choice.finish_reason) == (expected.read(), "length")
    assert [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content] == [
        list(each.top.values()) for each in expected.logprobs
    ]
    n_prompt = expected.usage.n_decoded + expected.usage.n_reused
    assert (first.usage.prompt_tokens, first.usage.total_tokens) == (n_prompt, n_prompt + 40)

    *chunks, last = chat(served, stream=True, stream_options={"include_usage": True}, **options)
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content or "" for part in parts) == expected.text
    scores = [score for part in parts if part.logprobs for score in part.logprobs.content]
    assert scores == choice.logprobs.content
    assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
    assert last.usage.prompt_tokens_details.cached_tokens == n_prompt - 1


def test_choice_i_is_what_the_seed_plus_i_gives(served):
    several = chat(served, n=6, seed=3, max_completion_tokens=9, **ENDLESS)
    alone = [chat(served, seed=3 + i, max_tokens=9, **ENDLESS).choices[0] for i in range(6)]
    assert [c.message for c in several.choices] == [c.message for c in alone]
    assert len({c.message.content for c in alone}) == 6
    assert several.usage.completion_tokens == 54


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_left_out(served, stream):
    options = {"seed": 1, "max_tokens": 30, "extra_body": {"regex": "[a-z]{30}"}}
    whole = complete(served, "a", **options).choices[0].text
    result = complete(served, "a", stop=["never", whole[9:12]], stream=stream, **options)
    parts = [each.choices[0] for each in (result if stream else [result])]
    assert "".join(part.text for part in parts) == whole[: whole.index(whole[9:12])]
    assert parts[-1].finish_reason == "stop"


def test_echo_scores_the_prompt(served, generator):
    prompts = ["hello wörld", "12 hello"]
    result = complete(served, prompts, echo=True, max_tokens=0, logprobs=1)
    for prompt, choice in zip(prompts, result.choices, strict=True):
        (expected := generator.complete(prompt, 0, prompt_logprobs=0)).read()
        scores = choice.logprobs
        assert choice.text == prompt
        assert scores.token_logprobs == [None, *(e.logprob for e in expected.prompt_logprobs)]
        for token, at in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith("bytes:") or prompt.startswith(token, at)
    ids = generator.ctx.model.tokenizer.encode(prompts[1])
    assert complete(served, ids, echo=True, max_tokens=0, logprobs=1).choices[0].logprobs == scores


def test_the_token_that_ends_a_text_has_its_log_probability(served):
    result = complete(served, "ab", echo=True, max_tokens=1, logprobs=1, logit_bias={"1": 100})
    assert result.choices[0].logprobs.tokens == ["a", "b", "<|im_end|>"]
    assert (result.choices[0].text, result.choices[0].finish_reason) == ("ab", "stop")


def test_response_format(served):
    class Light(pydantic.BaseModel):
        on: bool

    parsed = served.client.chat.completions.parse(model="x", messages=ASKED, response_format=Light)
    assert isinstance(parsed.choices[0].message.parsed, Light)
    anything = chat(served, response_format={"type": "json_object"}, max_tokens=1)
    assert anything.choices[0].message.content == "{"


def test_tools_there_and_back(served):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    (choice,) = chat(served, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments).keys() == {"on", "room"}

    with served.client.chat.completions.stream(model="x", messages=ASKED, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.arguments) == (call.id, call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    after = chat(served, [*ASKED, choice.message, result], tools=TOOLS, max_tokens=1)
    assert after.usage.prompt_tokens_details.cached_tokens > 200


def test_reasoning_comes_apart_and_can_be_switched_off(talking_model):
    template = "{{ messages[-1].content }}{{ word }}{{ '<think>' if enable_thinking }}"
    spelling = Model.load(talking_model).tokenizer.encode("</think>")
    with Served(talking_model, "--chat-template", template, "-t", 1) as served:
        (thinking,) = chat(served, max_tokens=5, logit_bias={str(spelling[2]): 100}).choices
        assert (thinking.message.reasoning_content, thinking.message.content) == ("ttttt", "")
        options = {"max_tokens": 1, "logit_bias": {str(spelling[2]): 100}}
        assert chat(served, reasoning_effort="none", **options).choices[0].message.content == "t"
        arguments = {"word": "!", "enable_thinking": False}
        shown = served.post("/apply-template", messages=ASKED[1:], chat_template_kwargs=arguments)
        assert shown == {"prompt": "héllo!"}


def test_embeddings_of_a_decoder(served, generator):
    expected = Embedder(generator.ctx.model).embed(["one", "two words"])
    for format in openai.omit, "float":
        result = served.client.embeddings.create(
            model="x", input=["one", "two words"], encoding_format=format
        )
        assert np.array_equal(np.float32([each.embedding for each in result.data]), expected)


def test_an_encoder_serves_only_embeddings(encoder):
    texts = [f"hello {i}" for i in range(40)]
    with Served(encoder, "-t", 1, "-c", 64) as served:
        result = served.client.embeddings.create(model="x", input=texts)
        vectors = np.float32([each.embedding for each in result.data])
        assert np.array_equal(vectors, Embedder(Model.load(encoder)).embed(texts))
        with pytest.raises(openai.BadRequestError, match="no model here writes text"):
            chat(served)
        with pytest.raises(openai.BadRequestError, match="context length is exceeded"):
            served.client.embeddings.create(model="x", input="a " * 900)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n_characters", [1100, 4_000_000])
def test_a_prompt_that_is_too_long_is_refused(served, stream, n_characters):
    text = "x" * n_characters
    for ask in (
        lambda: complete(served, text, stream=stream),
        lambda: chat(served, [{"role": "user", "content": text}], stream=stream),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"


def test_an_answer_ends_where_the_context_does(served):
    result = complete(served, "x" * 1000, **ENDLESS)
    assert (result.choices[0].finish_reason, result.usage.total_tokens) == ("length", 1024)


# --- llama-server's routes


def test_completion_whole_and_streamed(served, generator):
    body = {"prompt": ["he", 7], "n_predict": 8, "seed": 2, "n_probs": 2, "ignore_eos": True}
    prompt = [*generator.ctx.model.tokenizer.encode("he"), 7]
    expected = generator.complete(prompt, 8, seed=2, ignore_eos=True)
    result = served.post("/completion", return_tokens=True, **body)
    assert (result["content"], result["tokens"]) == (expected.read(), expected.tokens)
    assert (result["stop_type"], result["tokens_evaluated"]) == ("limit", len(prompt))

    lines = served.http.post("/completion", json=body | {"stream": True}).text.split("\n\n")[:-1]
    *chunks, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert "".join(chunk["content"] for chunk in chunks) == expected.text and last["stop"]
    scores = [score for chunk in chunks for score in chunk.get("completion_probabilities", ())]
    assert scores == result["completion_probabilities"]


def test_probabilities_after_sampling(served):
    body = {"prompt": "a", "n_predict": 1, "n_probs": 3, "top_k": 2, "min_p": 0, "temperature": 0.5}
    body |= {"ignore_eos": True, "response_fields": ["completion_probabilities", "timings/cache_n"]}
    own, drawn = (served.post("/completion", post_sampling_probs=x, **body) for x in (False, True))
    assert list(drawn) == body["response_fields"]
    odds = np.exp(
        [2 * t["logprob"] for t in own["completion_probabilities"][0]["top_logprobs"][:2]]
    )
    found = [t["prob"] for t in drawn["completion_probabilities"][0]["top_probs"]]
    assert found == pytest.approx(odds / odds.sum())


@pytest.mark.parametrize(
    "path", ["/completion", "/v1/completions", "/v1/messages", "/v1/responses"]
)
def test_a_stream_tells_how_far_its_prompt_has_got(served, path):
    body = {"stream": True, "return_progress": True, "max_tokens": 1, "cache_prompt": False}
    body["input" if path == "/v1/responses" else "prompt"] = "x" * 600
    body["messages"] = [{"role": "user", "content": "x" * 600}]
    lines = served.http.post(path, json=body).text.splitlines()
    told = [json.loads(line[6:])["prompt_progress"] for line in lines if "prompt_progress" in line]
    counts = [each["processed"] for each in told]
    assert counts == sorted(set(counts)) and (counts[0], counts[-1]) == (0, told[0]["total"])


def test_tokens_and_facts(served):
    pieces = served.post("/tokenize", content="hello é<|im_end|>", with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == ["hello", " ", [0xC3], [0xA9], "<|im_end|>"]
    ids = [each["id"] for each in pieces]
    assert served.post("/detokenize", tokens=ids) == {"content": "hello é<|im_end|>"}
    assert served.http.get("/health").json() == {"status": "ok"}
    props = served.http.get("/props").json()
    assert (props["total_slots"], props["eos_token"]) == (4, "<|im_end|>")
    before = served.metric("tokens_predicted_total")
    complete(served, "a", max_tokens=3, **ENDLESS)
    assert served.metric("tokens_predicted_total") == before + 3


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///x"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/completions", b"{", 400, "Invalid JSON"),
        ("/v1/completions", b"[]", 400, "the body"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "Invalid JSON"),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400, "temp must be"),
        ("/v1/completions", b"[" * 100_000, 400, "Invalid JSON"),
        ("/v1/completions", b" " * 9_000_000, 413, "over the limit"),
        ("/v1/completions", {}, 400, "prompt"),
        ("/v1/completions", {"prompt": ""}, 400, "empty"),
        ("/v1/completions", {"prompt": [1.5]}, 400, "prompt must be"),
        ("/v1/completions", {"prompt": [10**30]}, 400, "token"),
        ("/v1/completions", {"prompt": ["a", [999]]}, 400, "token id"),
        ("/v1/completions", {"prompt": ["a"] * 65, "n": 2}, 400, "over the limit"),
        ("/v1/completions", {"prompt": "a", "top_p": 3}, 400, "top_p"),
        ("/v1/completions", {"prompt": "a", "max_tokens": -5}, 400, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400, "suffix is not implemented"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"999": 1}}, 400, "logit_bias"),
        ("/completion", {"prompt": "a", "grammar": "root ::= ("}, 400, "grammar"),
        ("/completion", {"prompt": "a", "json_schema": {"$ref": "file:///x"}}, 400, "json_schema"),
        ("/completion", {"prompt": "a", "json_schema": {"title": "x" * 2**18}}, 400, "the limit"),
        ("/completion", {"prompt": "a", "dry_multiplier": 1, "dry_base": 0.5}, 400, "dry_base"),
        *[
            ("/v1/chat/completions", {"messages": ASKED, name: value}, 400, f"{name} is not")
            for name, value in [
                ("continue_final_message", True),
                ("add_generation_prompt", False),
                ("echo", True),
                ("reasoning", {"effort": "high"}),
            ]
        ],
        ("/v1/chat/completions", {"messages": [ASKED[1] | {"images": ["x"]}]}, 400, "images"),
        ("/v1/chat/completions", {"messages": []}, 400, "messages"),
        ("/v1/chat/completions", {"messages": [{"content": "a"}]}, 400, "role"),
        ("/v1/chat/completions", {"messages": IMAGE}, 400, "must be text"),
        ("/v1/embeddings", {"input": ["a", ""]}, 400, "input 1 is empty"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, 400, "dimensions"),
        ("/detokenize", {"tokens": [-1]}, 400, "out of range"),
        ("/v1/embeddings", {"input": [1, 2], "model": "x"}, 400, "Token ids are refused"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, 400, "no model here ranks"),
        ("/completion", {"prompt": "a", "thinking_budget_tokens": 3}, 400, "is not implemented"),
        (
            "/completion",
            {"prompt": {"prompt_string": "a", "multimodal_data": ["x"]}},
            400,
            "images",
        ),
        ("/v1/responses", {}, 400, "no input"),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, 400, "previous_response_id"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, 400, "web_search"),
        ("/v1/responses", {"input": "a", "truncation": "auto"}, 400, "truncation"),
        ("/v1/responses", {"input": "a", "n": 2}, 400, "n is not"),
        ("/v1/responses", {"input": [{"id": "msg_1"}]}, 400, "item_reference"),
        ("/v1/responses", {"input": [{"role": "user", "content": 1}]}, 400, "a content is"),
        ("/v1/responses", {"input": IMAGE}, 400, "image_url"),
        ("/v1/images", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_name_their_cause_and_leave_nothing_running(served, path, body, status, cause):
    response = served.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert response.status_code == status and cause in error["message"], error
    assert error.keys() == {"message", "type", "param", "code"}
    served.wait_for("requests_processing", 0)


def check_twenty_turns(served, model, n_predict, temp):
    live, n_reused, n_prompts = Chat(Generator(Context(model))), 0, 0
    for turn in range(20):
        options = {"seed": turn, "temp": temp, "top_k": 0, "min_p": 0, "logprobs": 0}
        text = f"Make up word {turn}."
        messages = [*live.messages, {"role": "user", "content": text}]
        (reply := live.say(text, n_predict, **options)).read()
        cold = Chat(Generator(Context(model)), messages=messages).reply(n_predict, **options)
        assert (cold.read(), cold.logprobs) == (reply.text, reply.logprobs)

        body = {"messages": messages, "max_tokens": n_predict, "temperature": temp}
        answer = served.post("/v1/chat/completions", **options | body | {"logprobs": True})
        (choice,) = answer["choices"]
        assert choice["message"]["content"] == reply.content
        found = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert found == [each.logprob for each in reply.logprobs]
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= n_prompts - 1
        assert reply.usage.n_reused >= n_prompts - 1
        n_reused, n_prompts = n_reused + reply.usage.n_reused, answer["usage"]["prompt_tokens"]
    print(f"{n_reused} tokens reused; the last prompt has {n_prompts}")


def test_a_chat_is_the_same_live_from_messages_and_served(served, generator):
    check_twenty_turns(served, generator.ctx.model, 8, temp=1)


@pytest.mark.real_model
def test_a_real_chat_is_the_same_live_from_messages_and_served():
    with Served(SMOLLM, "-q", "q8_0") as served:
        check_twenty_turns(served, Model.load(SMOLLM, "q8_0"), 20, temp=1.5)
