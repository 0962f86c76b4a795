"""Chat with each of llama.cpp's templates: against its server, and against what must hold."""

import json
import os
import re
import warnings
from pathlib import Path

import httpx2 as httpx
import pytest
from support.scripted import with_special_tokens, writing
from support.servers import llama_server

from refengine import Chat, Context, Generator, Model
from refengine.text.chat.reply_format import GENERIC

pytestmark = pytest.mark.witness

FOLDER = Path(os.environ.get("LLAMA_CPP_SOURCE", "."), "models", "templates")
NAMES = [path.stem for path in sorted(FOLDER.glob("*.jinja"))]
NOT_CHAT = "-tts", "-ASR", "translategemma"  # those for speech and translation
NOT_SERVED = "-tts"

SAMPLED = {"seed": 0, "ignore_eos": True, "regex": "[a-z]{20}"}
CONVERSATION = [
    {"role": role, "content": text}
    for role, text in zip(
        ["system", "user", "assistant", "user"], ["Be é.", "One", "Two", "Three"], strict=True
    )
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Any."}}}
FUNCTION = {
    "name": "weather",
    "description": "Look.",
    "parameters": SCHEMA | {"required": ["city"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": '{"city": "Paris"}'}
CALLED = [
    {"role": "assistant", "tool_calls": [{"type": "function", "id": "a" * 9, "function": CALL}]},
    {"role": "tool", "tool_call_id": "a" * 9, "content": "SUNNY"},
]


@pytest.fixture(params=NAMES or [None])
def path(request):
    if not request.param:
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source; `make witness` fetches it")
    warnings.filterwarnings("ignore", "the context of")
    return FOLDER / f"{request.param}.jinja"


@pytest.fixture
def source(path):
    if any(word in path.stem for word in NOT_CHAT):
        pytest.skip("this template takes no conversation")
    return path.read_text()


@pytest.fixture(scope="module")
def model(talking_model, tmp_path_factory):
    return Model.load(with_special_tokens(talking_model, tmp_path_factory.mktemp("m") / "m.gguf"))


def held(generator):
    return generator.ctx.model.tokenizer.decode(
        generator.scheduler.slots.all[0].tokens, special=True
    )


def test_it_renders_as_in_upstreams_server(path, talking_model):
    if path.stem.endswith(NOT_SERVED):
        pytest.skip("llama-server does not start with this template")
    generator, source = Generator(Context(Model.load(talking_model))), path.read_text()
    with llama_server("-m", talking_model, "--chat-template-file", path) as url:
        while httpx.get(f"{url}/health", trust_env=False).status_code != 200:
            pass
        cases = [(CONVERSATION[1:2], None)]
        if not any(word in path.stem for word in NOT_CHAT):
            cases += [(CONVERSATION[:2], None), (CONVERSATION, None)]
        if Chat(generator, template=source)._format.can.call_format is not GENERIC:
            cases += [(CONVERSATION[:2], TOOLS), ([*CONVERSATION[:2], *CALLED], TOOLS)]
        for messages, tools in cases:
            body = {"messages": messages, "tools": tools or []}
            theirs = httpx.post(f"{url}/apply-template", json=body, trust_env=False)
            ours = Chat(generator, None, messages, source, tools=tools).prompt_text()
            if "Mistral-Nemo" in path.stem and messages[-1]["role"] == "tool":
                assert "Be é.\n\n" in ours  # the system prompt, which this template would lose here
                ours = ours.replace("Be é.\n\n", "")
            assert ours == theirs.json().get("prompt", theirs.text)


def test_the_system_prompt_and_the_cache_outlast_a_full_context(source, model):
    size = len(
        Chat(Generator(Context(model)), "SYSTEM", CONVERSATION[1:2], source).prompt_text().encode()
    )
    generator = Generator(Context(model, size + 700), context_shift=True)
    chat, n_decoded = Chat(generator, "SYSTEM", template=source, reasoning=False), []
    for turn in range(30):
        (reply := chat.say(f"turn {turn} " + "x" * 40, 40, **SAMPLED)).read()
        n_decoded.append(reply.usage.n_decoded)
        assert "SYSTEM" in held(generator) and f"turn {turn} " in held(generator)
    assert "turn 1 " not in held(generator)
    # A turn costs its own text and the last answer, with whatever the template ends a prompt with.
    ending = Chat(generator, None, CONVERSATION[1:2], source).prompt_text().rpartition("One")[2]
    assert max(n_decoded[10:]) <= max(n_decoded[1:3]) + 8 < len(ending) + 300


def test_tools_go_there_and_back(source, model):
    generator = Generator(Context(model, 16384))
    chat = Chat(generator, "SYSTEM", template=source, tools=TOOLS, reasoning=False)
    # The model writes the call just as the template would have.
    history = Chat(generator, None, [CONVERSATION[1], *CALLED], source, tools=TOOLS)
    text, format = history.prompt_text(), history._format.can.call_format
    if format is GENERIC:
        written = json.dumps({"tool_calls": [CALL | {"arguments": {"city": "Paris"}}]})
    else:
        written = re.findall(f"(?s)(?=({format.trigger}{format.before_name}weather.*))", text)[-1]
        written = written if isinstance(written, str) else written[0]
    (reply := chat.say("One", 200, parallel_tool_calls=False, **writing(model, written))).read()
    ((id, name, arguments),) = (vars(each).values() for each in reply.tool_calls)
    assert (name, json.loads(arguments), reply.content) == ("weather", {"city": "Paris"}, "")
    chat.add(CALLED[1] | {"tool_call_id": id})
    assert all(word in chat.prompt_text() for word in ("SYSTEM", "Look.", "Paris", "SUNNY"))
