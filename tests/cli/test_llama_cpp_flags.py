"""A flag of llama.cpp's does the same here, or is refused by name. It is never misread."""

import json

import pytest

from refengine.cli import refengine
from refengine.cli.foreign_flags import _LLAMA_CPP


@pytest.fixture
def run(cli, talking_model):
    def with_flags(*flags):
        code, out, err = cli("run", "-p", "hello", "--json", "--ignore-eos", *flags)
        assert code == 0, err
        return json.loads(out)

    return with_flags


@pytest.mark.parametrize("name", refengine.list_commands(None))
def test_what_a_command_lacks_is_refused_by_name(cli, name):
    own = {
        flag
        for each in refengine.get_command(None, name).params
        for flag in each.opts + each.secondary_opts
    }
    for flag in _LLAMA_CPP - own:
        assert cli(name, flag, "1") == (
            2,
            "",
            f"error: {flag} is a flag of llama.cpp that {name} lacks\n",
        )


def test_flags_that_change_no_token(run, talking_model):
    expected = run(talking_model, "-n", 6, "--temp", 0)["tokens"]
    flags = "-ngl 0 -fa on -no-cnv -np 2 -tb 2 -b 2 --jinja -t -1 --temperature 0 --predict 6"
    assert run("-hf", talking_model, *flags.split())["tokens"] == expected


def test_minus_two_stops_when_the_context_is_full(run, talking_model):
    answer = run(talking_model, "-n", -2, "-c", 256)
    assert answer["finish_reason"] == "length"
    assert answer["usage"]["n_decoded"] + len(answer["tokens"]) == 256


def test_values_may_look_like_flags_or_be_attached(cli, talking_model):
    code, out, _ = cli("run", talking_model, "-p", "-mli", "-n0")
    assert (code, out) == (0, "-mli\n")
