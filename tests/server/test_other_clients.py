"""Programs that nobody here wrote for this server."""

import asyncio
import json
import subprocess
import sys

import anthropic
import openai
import pydantic
import pytest
from support.models import SMOLLM
from support.serving import Served

from refengine import Context, Generator, Model

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a green banana"], "label": 0},
    {"text": "Two plus two equals", "choices": ["Zürich", "four"], "label": 1},
    {"text": "The sun rises in the", "choices": ["east", "teapot"], "label": 0},
]
TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: label
metric_list: [{metric: acc}]
"""


@pytest.mark.witness
def test_lm_eval_gets_the_librarys_log_likelihoods(tmp_path):
    pytest.importorskip("lm_eval")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "local.yaml").write_text(TASK)
    with Served(SMOLLM, "-q", "q8_0") as served:
        settings = f"model={SMOLLM},base_url={served.url}/v1/completions,num_concurrent=4"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions"]
        command += ["--model_args", settings, "--tasks", "local", "--include_path", "."]
        subprocess.run([*command, "--log_samples", "-o", "out"], cwd=tmp_path, check=True)

    generator = Generator(Context(model := Model.load(SMOLLM, "q8_0")))
    (samples,) = tmp_path.glob("out/*/samples_local_*.jsonl")
    for question, line in zip(QUESTIONS, samples.read_text().splitlines(), strict=True):
        sample, n_asked = json.loads(line), len(model.tokenizer.encode(question["text"]))
        for choice, (theirs, _) in zip(question["choices"], sample["filtered_resps"], strict=True):
            (
                ours := generator.complete(f"{question['text']} {choice}", 0, prompt_logprobs=0)
            ).read()
            assert float(theirs) == sum(e.logprob for e in ours.prompt_logprobs[n_asked - 1 :])
        assert sample["acc"] == 1


@pytest.mark.slow
def test_our_own_audit_finds_nothing(cli, talking_model):
    with Served(talking_model, "-t", 1) as served:
        code, out, err = cli("audit", talking_model, "--url", served.url, "--cases", 10)
    assert code == 0 and "cannot tell" not in out, out + err


# --- Agents, on their default settings. SmolLM2-135M seldom calls a tool unless it must.


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


ASK = "Use the tool to get the temperature in Paris."


@pytest.fixture(scope="module")
def agents_server():
    with Served("HuggingFaceTB/SmolLM2-360M-Instruct", "-q", "q8_0", "--seed", 1) as served:
        yield served


@pytest.fixture
def temperature(agents_server, monkeypatch):
    """A tool that notes what it is asked, and the variables by which clients find the server."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{agents_server.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", agents_server.url)
    for name in "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_AGENTS_DISABLE_TRACING":
        monkeypatch.setenv(name, "1")

    def get_temperature(city: str) -> str:
        """Get the temperature in a city."""
        get_temperature.asked.append(city)
        return "17 degrees"

    get_temperature.asked = []
    return get_temperature


def check(temperature, streamed, structured):
    print(temperature.asked, streamed, structured)
    assert set(temperature.asked) == {"Paris"} and len(temperature.asked) >= 2
    assert len(streamed) > 1 and "17" in "".join(streamed)
    assert structured == Weather(city="Paris", degrees=17)


@pytest.mark.witness
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(temperature, provider):
    agent = pytest.importorskip("pydantic_ai").Agent(f"{provider}:any", tools=[temperature])

    async def run():
        async with agent.run_stream(ASK) as result:
            streamed = [text async for text in result.stream_text(delta=True, debounce_by=None)]
        return streamed, (await agent.run(ASK, output_type=Weather)).output

    check(temperature, *asyncio.run(run()))


@pytest.mark.witness
def test_openai_agents(temperature):
    agents = pytest.importorskip("agents")
    agent = agents.Agent("Assistant", tools=[agents.function_tool(temperature)])

    async def run():
        events = agents.Runner.run_streamed(agent, ASK).stream_events()
        raw = [each.data async for each in events if each.type == "raw_response_event"]
        streamed = [each.delta for each in raw if each.type == "response.output_text.delta"]
        return streamed, (
            await agents.Runner.run(agent.clone(output_type=Weather), ASK)
        ).final_output

    check(temperature, *asyncio.run(run()))


@pytest.mark.witness
def test_anthropic(temperature):
    messages = anthropic.Anthropic().beta.messages
    options = {"model": "any", "max_tokens": 200, "tools": [anthropic.beta_tool(temperature)]}
    options["messages"] = [{"role": "user", "content": ASK}]
    streams = messages.tool_runner(stream=True, **options)
    streamed = [text for stream in streams for text in stream.text_stream]
    final = messages.tool_runner(output_format=Weather, **options).until_done()
    check(temperature, streamed, final.parsed_output)


@pytest.mark.witness
def test_openai(temperature):
    class get_temperature(pydantic.BaseModel):
        """Get the temperature in a city."""

        city: str

    responses = openai.OpenAI().responses
    options = {"model": "any", "tools": [openai.pydantic_function_tool(get_temperature)]}

    def after_the_call(**more):
        items = [{"role": "user", "content": ASK}]
        (call,) = responses.parse(input=items, **options, **more).output
        result = temperature(call.parsed_arguments.city)
        return [
            *items,
            call,
            {"type": "function_call_output", "call_id": call.call_id, "output": result},
        ]

    with responses.stream(input=after_the_call(), **options) as events:
        streamed = [each.delta for each in events if each.type == "response.output_text.delta"]
    options["text_format"] = Weather
    check(temperature, streamed, responses.parse(input=after_the_call(), **options).output_parsed)
