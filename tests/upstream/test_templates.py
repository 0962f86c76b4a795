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
# Those for speech and translation take no conversation.
NOT_CHAT = "-tts", "-ASR", "translategemma"
NAMES = [p.stem for p in sorted(FOLDER.glob("*.jinja")) if not any(s in p.stem for s in NOT_CHAT)]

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


@pytest.fixture(params=NAMES or [None])
def path(request):
    if not request.param:
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source; `make witness` fetches it")
    warnings.filterwarnings("ignore", "the context of")
    return FOLDER / f"{request.param}.jinja"


@pytest.fixture(scope="module")
def model(talking_model, tmp_path_factory):
    return Model.load(with_special_tokens(talking_model, tmp_path_factory.mktemp("m") / "m.gguf"))


def held(generator):
    return generator.ctx.model.tokenizer.decode(generator._slots[0].tokens, special=True)


def test_it_renders_as_in_upstreams_server(path, talking_model):
    generator = Generator(Context(Model.load(talking_model)))
    with llama_server("-m", talking_model, "--chat-template-file", path) as url:
        while httpx.get(f"{url}/health", trust_env=False).status_code != 200:
            pass
        for messages in CONVERSATION[1:2], CONVERSATION[:2], CONVERSATION:
            theirs = httpx.post(
                f"{url}/apply-template", json={"messages": messages}, trust_env=False
            )
            ours = Chat(generator, None, messages, path.read_text())._prompt_text()
            assert ours == theirs.json().get("prompt", theirs.text)


def test_the_system_prompt_and_the_cache_outlast_a_full_context(path, model):
    size = len(
        Chat(Generator(Context(model)), "SYSTEM", CONVERSATION[1:2], path.read_text())
        ._prompt_text()
        .encode()
    )
    generator = Generator(Context(model, size + 700))
    chat, n_decoded = Chat(generator, "SYSTEM", template=path.read_text(), reasoning=False), []
    for turn in range(30):
        (reply := chat.say(f"turn {turn} " + "x" * 40, 40, **SAMPLED)).read()
        n_decoded.append(reply.usage.n_decoded)
        assert "SYSTEM" in held(generator) and f"turn {turn} " in held(generator)
    assert "turn 1 " not in held(generator)
    assert max(n_decoded[10:]) <= max(n_decoded[1:3]) + 8 < 900


def test_tools_go_there_and_back(path, model):
    generator = Generator(Context(model, 16384))
    chat = Chat(generator, "SYSTEM", template=path.read_text(), tools=TOOLS, reasoning=False)
    call = {"name": "weather", "arguments": {"city": "Paris"}}
    asked, called = CONVERSATION[1], {"role": "assistant", "tool_calls": [{"function": call}]}
    result = {"role": "tool", "content": "SUNNY"}
    # The model writes the call just as the template would have.
    history = Chat(generator, None, [asked, called, result], path.read_text(), tools=TOOLS)
    text, format = history._prompt_text(), history._format.can.call_format
    if format is GENERIC:
        written = json.dumps({"tool_calls": [call]})
    else:
        written = re.findall(f"(?s)(?=({format.trigger}{format.before_name}weather.*))", text)[-1]
        written = written if isinstance(written, str) else written[0]
    (reply := chat.say("One", 200, parallel_tool_calls=False, **writing(model, written))).read()
    ((id, name, arguments),) = (vars(each).values() for each in reply.tool_calls)
    assert (name, json.loads(arguments), reply.content) == ("weather", {"city": "Paris"}, "")
    chat.add(result | {"tool_call_id": id})
    assert all(word in chat._prompt_text() for word in ("SYSTEM", "Look.", "Paris", "SUNNY"))
