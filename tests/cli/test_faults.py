"""Exit code 1 means a divergence, so nothing else may end with it."""

import os
import signal
import subprocess
import sys

import click
import pytest

from refengine.cli import refengine
from refengine.cli.terminal import COMPILING

COMMAND = [sys.executable, "-P", "-m", "refengine"]


def path_parameters():
    ctx = click.Context(refengine)
    for name in refengine.list_commands(ctx):
        for parameter in refengine.get_command(ctx, name).params:
            is_model = "model" in parameter.name or parameter.name == "subject"
            if is_model or isinstance(parameter.type, click.Path | click.File):
                flag = parameter.opts[:1] if isinstance(parameter, click.Option) else []
                yield pytest.param([name, *flag, ""], id=" ".join([name, parameter.opts[0]]))


@pytest.mark.parametrize("arguments", list(path_parameters()))
def test_an_empty_path(cli, arguments):
    code, out, err = cli(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and "the path is empty" in err


@pytest.mark.parametrize(
    ("closed", "arguments"),
    [
        ("stdout", ["--version"]),
        ("stdout", ["info", "MODEL"]),
        ("stderr", ["info", "missing.gguf"]),
    ],
)
def test_a_closed_pipe(talking_model, closed, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: writing}
    arguments = [talking_model if each == "MODEL" else each for each in arguments]
    done = subprocess.run([*COMMAND, *arguments], **streams)
    os.close(writing)
    assert (done.returncode, done.stdout or b"", done.stderr or b"") == (141, b"", b"")


def test_a_bug(cli, monkeypatch):
    monkeypatch.setattr("refengine.cli.info.find_gguf", lambda *_: 1 / 0)
    code, _, err = cli("info", "model.gguf")
    assert code == 70 and "ZeroDivisionError" in err


def test_a_disabled_jit(talking_model):
    env = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run([*COMMAND, "info", talking_model], env=env, capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert b"NUMBA_DISABLE_JIT" in done.stderr


def test_converting_to_stdout(cli, hf_folder, tmp_path):
    (link := tmp_path / "stdout").symlink_to("/dev/stdout")  # so a fault replaces only our own link
    assert cli("convert", hf_folder, "-o", tmp_path / "file.gguf")[0] == 0
    piped = subprocess.check_output([*COMMAND, "convert", hf_folder, "-o", link])
    assert piped == (tmp_path / "file.gguf").read_bytes()


def test_ctrl_c_during_the_first_compilation(talking_model, tmp_path):
    command = [*COMMAND, "run", talking_model, "-p", "hi"]
    env = os.environ | {"REFENGINE_CACHE": str(tmp_path)}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr.readline() == f"{COMPILING}\n"
        child.send_signal(signal.SIGINT)
        assert (child.stderr.read().strip(), child.wait()) == ("", 130)
