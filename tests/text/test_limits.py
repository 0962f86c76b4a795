"""No schema, expression or template can end or hang the process."""

import json
import subprocess
import sys
from functools import partial

import llguidance
import pydantic
import pytest
from support import hostile
from support.hostile import SPELLINGS, WRAPPERS, chain
from support.schemas import matcher_for
from support.serving import Served

from refengine import Chat, Context, Generator, InvalidArgument, Model, ModelError
from refengine.text.chat import template
from refengine.text.chat.call_formats import GENERIC
from refengine.text.chat.reply_format import ReplyFormat
from refengine.text.chat.reply_grammar import reply_grammar
from refengine.text.chat.template import Template
from refengine.text.constraints import matcher
from refengine.text.constraints.expression import regex_part
from refengine.text.constraints.json_schema import json_part
from refengine.text.constraints.part import blaming

TOO_DEEP = [chain(3000), chain(1000, WRAPPERS[1])]


def test_the_server_refuses_a_long_chain_of_refs_and_goes_on(talking_model):
    with Served(talking_model, "-c", 256, "-t", 1) as served:
        for schema in TOO_DEEP:
            asked = {"messages": [{"role": "user", "content": "a"}]}
            wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
            response = served.http.post(
                "/v1/chat/completions", json=asked | {"response_format": wanted}
            )
            assert response.status_code == 400 and "128 deep" in response.text
            response = served.http.post("/completion", json={"prompt": "a", "json_schema": schema})
            assert response.status_code == 400 and "128 deep" in response.text
        assert served.post("/completion", prompt="a", json_schema=chain(100))["content"] == "1"


@pytest.mark.parametrize("schema", TOO_DEEP)
def test_the_command_refuses_it_too(cli, talking_model, tmp_path, schema):
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    status, _, errors = cli("run", talking_model, "-p", "a", "-jf", tmp_path / "schema.json")
    assert status == 2 and "128 deep" in errors


@pytest.mark.parametrize("spell", SPELLINGS)
@pytest.mark.parametrize("is_lenient", [False, True])
def test_depth_is_counted_through_every_keyword_and_spelling(spell, is_lenient):
    for wrap in WRAPPERS:
        json_part("it", chain(40, wrap, spell), is_lenient)
        with pytest.raises(InvalidArgument, match="128 deep"):
            json_part("it", chain(130, wrap, spell), is_lenient)


def test_an_ordinary_schema_is_far_from_the_limits():
    model = int
    for i in range(25):
        model = pydantic.create_model(f"M{i}", a=(list[model] | None, None), b=(model, ...))
    part = json_part("it", model.model_json_schema())
    assert any(matcher_for(part, llguidance.LLTokenizer("byte")).compute_bitmask())


@pytest.mark.parametrize(
    ("compile", "source", "message"),
    [
        (partial(json_part, "it"), {"anyOf": [{"$ref": "#"}, {}]}, "leads back to itself"),
        (partial(json_part, "it"), {"$id": "a" * 3000}, "2048 characters"),
        (partial(json_part, "it"), "[" * 100_000, "nested too deep"),
        (regex_part, "(" * 65 + ")" * 65, "64 deep"),
        (regex_part, "a?" * 2001, "2000 groups and repetitions"),
        (Template, "a" * (2**19 + 1), "524288 characters"),
        (Template, "{{ a" + "|e" * 100 + " }}", "100 deep"),
        (Template, "{{ " + "(" * 9999 + " }}", "too deep"),
        (Template, "{{ 'a'.center(10**12) }}", "1024 MiB of memory"),
    ],
    ids=lambda value: str(value)[:20].partition(" at ")[0],
)
def test_a_limit_is_named(compile, source, message):
    with pytest.raises((InvalidArgument, ModelError), match=message):
        compile(source).render([])


def test_one_step_that_takes_too_long_is_stopped(talking_model, monkeypatch):
    monkeypatch.setattr(matcher, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(template, "MAX_SECONDS", 0.2)
    generator = Generator(Context(Model.load(talking_model), n_threads=1))
    with pytest.raises(InvalidArgument, match=r"regex: too complex .* 0\.2 seconds"):
        generator.complete("a", regex="(?i)" + r"[\x00-\U0010ffff]" * 9000)
    with pytest.raises(ModelError, match=r"0\.2 seconds"):
        Chat(generator, template="{{ 9 ** (9 ** (messages|length + 9)) }}").say("a")


def test_a_forced_text_of_any_length_cannot_fill_our_memory(talking_model):
    generator = Generator(Context(Model.load(talking_model), n_threads=1))
    with pytest.raises(InvalidArgument, match="regex: too complex"):
        generator.request("a", regex="a{1000000000}")


def test_parameters_cannot_multiply_a_tools_definitions():
    properties = {str(n): {"$ref": "#/$defs/a", "minimum": n} for n in range(99)}
    schema = {"$defs": {"a": {"title": "a" * 10**5}}, "properties": properties}
    format = ReplyFormat(calls=GENERIC, functions={"f": schema})
    with pytest.raises(InvalidArgument, match="too many parameters"):
        reply_grammar(format)


def test_a_panic_in_rust_is_an_error():
    with pytest.raises(InvalidArgument, match="it: llguidance failed on it: oh"), blaming("it"):
        raise type("PanicException", (BaseException,), {})("oh")


def test_a_templates_argument_must_be_data():
    with pytest.raises(InvalidArgument, match="plain data"):
        Template("{{ f() }}").render([], arguments={"f": lambda: 1})


@pytest.mark.parametrize(("seed", "count"), [(0, 60), pytest.param(1, 450, marks=pytest.mark.slow)])
def test_a_fuzz_never_ends_or_hangs_the_process(seed, count):
    command = [sys.executable, "-P", hostile.__file__, str(seed), str(count), "0.3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    assert len(json.loads(done.stdout)["outcomes"]) == 6  # some of each kind served, some refused
