"""Chat with each of llama.cpp's templates: against its server, and against what must hold."""

import json
import os
import re
import warnings
from itertools import permutations
from pathlib import Path

import httpx2 as httpx
import pytest
from support.scripted import dictated, with_special_tokens, writing
from support.servers import llama_server

from refengine import Chat, Context, Generator, Model
from refengine.text.chat.call_formats import GENERIC
from refengine.text.slot import common_prefix

pytestmark = pytest.mark.witness

FOLDER = Path(os.environ.get("LLAMA_CPP_SOURCE", "."), "models", "templates")
NAMES = [path.stem for path in sorted(FOLDER.glob("*.jinja"))]
NOT_CHAT = "-tts", "-ASR", "translategemma"  # those for speech and translation
NOT_SERVED = "-tts"

# No two of these letters merge. An answer that is tokenized in another way is decoded again.
SAMPLED = {"seed": 0, "ignore_eos": True, "regex": "[m-v]{20}"}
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
        can = Chat(generator, template=source)._format.can
        if not can.example_call:  # or we describe the tools, and upstream does not
            cases += [(CONVERSATION[:2], TOOLS)]
            cases += [([*CONVERSATION[:2], *CALLED], TOOLS)] * can.tool_calls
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
    n_moved = 0  # tokens of the last answer, if it came after markup that the history leaves out
    for turn in range(30):
        (reply := chat.say(f"turn {turn} " + "x" * 40, 40, **SAMPLED)).read()
        n_decoded.append(reply.usage.n_decoded - n_moved)
        n_moved = len(reply.content) * ("<response>" in reply.text)  # as Granite 3.3 may write
        assert "SYSTEM" in held(generator) and f"turn {turn} " in held(generator)
    assert "turn 1 " not in held(generator)
    # A turn costs its own text and the last answer, with whatever the template ends a prompt with.
    ending = Chat(generator, None, CONVERSATION[1:2], source).prompt_text().rpartition("One")[2]
    assert max(n_decoded[10:]) <= max(n_decoded[1:3]) + 8 < len(ending) + 300


def test_tools_go_there_and_back(source, model):
    generator = Generator(Context(model, 16384))
    chat = Chat(generator, "SYSTEM", template=source, tools=TOOLS, reasoning=False)
    can = chat._format.can
    written = can.write_calls([CALL | {"arguments": {"city": "Paris"}}])
    written = written[re.search(can.call_format.opening, written).start() :]
    (reply := chat.say("One", 200, parallel_tool_calls=False, **writing(model, written))).read()
    ((id, name, arguments),) = (vars(each).values() for each in reply.tool_calls)
    assert (name, json.loads(arguments), reply.content) == ("weather", {"city": "Paris"}, "")
    chat.add(CALLED[1] | {"tool_call_id": id})
    assert all(word in chat.prompt_text() for word in ("SYSTEM", "Look.", "Paris", "SUNNY"))


# --- Each family's own format, with the text that its template writes as what the model writes

NOT_READ = {
    "MiniMax-M3": "a value's lists and objects are nested tags, a notation of its own",
    "meetkai-functionary-medium-v3.2": "no markup opens a call: the prompt ends where a name goes",
}
# These fail on any call, or they do not list tools.
UNWRITTEN = "llama-cpp-deepseek-r1", "Distill-Llama-8B"
ONE_CALL = "meta-llama", "gpt-oss", "GigaChat"
ENDS_AFTER_CALLS = "<|call|>", "<|calls|>", "<|eom_id|>", "<|tool_response>", "<\uff5cend▁of▁sen"
PLAN = {
    "type": "object",
    "properties": {
        "offset": {"type": "integer", "description": "Any."},
        "stops": {"type": "array", "items": {"type": "object"}, "description": "Any."},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Any."},
        "path": {"type": "string", "description": "Any."},
    },
    "required": ["path", "offset"],
}
PLANS = [
    {"type": "function", "function": {"name": name, "description": "Plan.", "parameters": schema}}
    for name, schema in [("plan", PLAN), ("plan_all", {"type": "object", "properties": {}})]
]
ARGUMENTS = {"path": "1 <é>\n {b},", "stops": [{"at": "x", "on": True}], "note": None, "offset": -3}


def as_written(chat, content="", reasoning="", calls=()):
    """What the template has after the prompt, for an assistant's message with these parts."""
    format, asked = chat._format, CONVERSATION[1:2]
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        each = {"type": "function", "id": "a" * 9}
        message["tool_calls"] = [each | {"function": call} for call in calls]
    texts = format.text(asked), format._render([*asked, message], format.tools, False)
    prompt, whole = (re.findall(r"(?s)<[^<>]*>|.", text.rpartition("One")[2]) for text in texts)
    text = "".join(whole[common_prefix(prompt, whole) :])
    if "Action:" in text and calls:  # Command R+ has instructions before a reply, and after it
        return text.partition("<|CHATBOT_TOKEN|>")[2].partition("\n<|START_OF_TURN_TOKEN|>")[0]
    return text


@pytest.fixture
def chat(source, talking_model, tmp_path):
    """Its model has a control token for each tag that the template writes in a reply."""

    def chat_of(path):
        generator = Generator(Context(Model.load(path), 16384))
        return Chat(generator, None, CONVERSATION[1:2], source, tools=PLANS)

    plain = chat_of(talking_model)
    text = as_written(plain, "Two", "Hm.") + "<|return|><|call|>"
    if plain._format.can.tool_calls:
        text += as_written(plain, calls=[{"name": "plan", "arguments": {"path": ""}}])
    tags = set(re.findall(r'<\|"\|>|<[^<>\s"=]+>|\[[A-Z_]+\]', text)) - {"<|im_end|>"}
    return chat_of(with_special_tokens(talking_model, tmp_path / "m.gguf", sorted(tags), []))


def test_a_call_in_the_templates_own_format_comes_back_whole(chat, path):
    if path.stem in NOT_READ:
        assert chat._format.can.call_format is GENERIC
        pytest.skip(NOT_READ[path.stem])
    if not chat._format.can.tool_calls:
        assert "tool_calls" not in path.read_text() or path.stem.endswith(UNWRITTEN)
        pytest.skip("this template writes no calls")
    for order in list(permutations(ARGUMENTS))[::7]:
        calls = [{"name": "plan", "arguments": {key: ARGUMENTS[key] for key in order}}]
        if not any(word in path.stem for word in ONE_CALL):
            calls.append({"name": "plan_all", "arguments": {}})
        text = as_written(chat, calls=calls)
        choice = "required" if order[0] == "path" else "auto"
        reasoning, content, found, barred = dictated(chat, text, tool_choice=choice)
        assert (reasoning, content, found) == ("", "", [tuple(each.values()) for each in calls])
        # Only what ends a turn is left unwritten.
        assert as_written(chat, "Two").endswith(barred) or barred.startswith(ENDS_AFTER_CALLS)


def test_reasoning_and_content_are_parted_as_the_template_writes_them(chat, path):
    text = as_written(chat, "Two", "Hm.")
    if "Hm." not in text or not chat.request()[1].may_reason:
        pytest.skip("this template writes no reasoning, or by default asks for none")
    # The text stops at the last tag, which ends the turn.
    reasoning, content, _, _ = dictated(chat, re.sub(r"(<[^<>]*>|\[e~\[)\s*$", "", text))
    assert (reasoning, content.rstrip()) == ("Hm.", "Two")
