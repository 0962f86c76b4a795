import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from refengine import Context, Model
from refengine.cli.terminal import COMPILING
from refengine.oracle.formats.goldens import BUILT_IN

GREEDY = "--temp", "0", "-n", "8", "--ignore-eos"


def test_run_continues_the_prompt_and_shifts(cli, talking_model):
    arguments = "-p", "hello", "-n", 400, "-c", 256, "-ctk", "q8_0", "--ignore-eos", "--seed", 1
    arguments += ("--context-shift",)
    code, out, err = cli("run", talking_model, *arguments)
    assert code == 0 and out.startswith("hello") and "400 generated at" in err
    assert cli("run", "-m", talking_model, *arguments, "-t", 3, "-ub", 1)[1] == out


@pytest.mark.parametrize(
    ("saved", "read"),
    [
        (b"he\nllo\n", "he\nllo"),
        (b"\xef\xbb\xbfhe\nllo", "he\nllo"),
        (b"he\r\nllo\r\n", "he\r\nllo\r"),
        (b"he\rllo", "he\rllo"),
    ],
)
def test_a_prompt_file_keeps_its_carriage_returns_and_says_so(
    cli, talking_model, tmp_path, saved, read
):
    (tmp_path / "prompt.txt").write_bytes(saved)
    code, out, err = cli("run", talking_model, "-f", tmp_path / "prompt.txt", *GREEDY)
    assert (code, out) == cli("run", talking_model, "-p", read, *GREEDY)[:2]
    assert ("carriage returns" in err) == ("\r" in read)


@pytest.mark.parametrize(
    "flags",
    ["--spec-type ngram-simple", "--spec-type lookahead", "-md MODEL", "--prompt-cache FILE"],
)
def test_what_saves_time_leaves_the_text_alone(cli, talking_model, tmp_path, flags):
    paths = {"MODEL": talking_model, "FILE": tmp_path / "cache"}
    plain = "run", talking_model, "-p", "hello hello hello", *GREEDY, "-n", 40
    for _ in range(2):
        code, out, err = cli(*plain, *(paths.get(word, word) for word in flags.split()))
        assert (code, out) == cli(*plain)[:2]
    assert ("reused" in err) == ("FILE" in flags)


def test_run_reports_log_probabilities(cli, talking_model):
    report = json.loads(cli("run", talking_model, "-p", "he", *GREEDY, "--json", "--n-probs", 3)[1])
    assert [each["token"] for each in report["logprobs"]] == report["tokens"]
    assert len(report["tokens"]) == 8 and len(report["logprobs"][0]["top"]) == 3


def test_info_gives_the_bytes_that_a_context_takes(cli, each_kind):
    model = each_kind.load()[0]
    facts = json.loads(cli("info", model.path, "-c", 2048, "-np", 2, "-ub", 64, "--json")[1])
    ctx = Context(model, n_ctx=2048, n_seq_max=2, n_ubatch=64, swa_full=False)
    assert {name: cache["bytes"] for name, cache in facts["memory"].items()} == ctx.memory.nbytes()
    assert f"{model.architecture}, {facts['parameters']:,} parameters" in cli("info", model.path)[1]


def test_info_describes_what_we_cannot_run(cli, model, tmp_path):
    (tmp_path / "other.gguf").write_bytes(model.path.read_bytes().replace(b"llama", b"gecko"))
    code, out, _ = cli("info", tmp_path / "other.gguf")
    assert code == 0 and "20 f32" in out and "'gecko' is not implemented" in out


def test_perplexity_scores_the_second_half_of_each_chunk(cli, talking_model):
    text, loaded = "the quick brown fox " * 35, Model.load(talking_model)
    tokens, surprises = loaded.tokenizer.encode(text), []
    for chunk in tokens[:300], tokens[300:600]:
        logits = np.float64(Context(loaded).decode(chunk, logits="all"))
        surprises += [
            np.logaddexp.reduce(logits[i]) - logits[i, chunk[i + 1]] for i in range(150, 299)
        ]
    facts = json.loads(cli("perplexity", talking_model, "-p", text, "-c", 300, "--json")[1])
    assert (facts["perplexity"], facts["tokens"]) == (
        pytest.approx(np.exp(np.mean(surprises))),
        298,
    )


def test_convert_writes_a_model(cli, hf_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("convert", hf_folder, "-q", "Q4_0") == (0, "my modèl-q4_0.gguf\n", "")
    assert Model.load("my modèl-q4_0.gguf").n_vocab == 288


def test_without_upstream_bench_says_skipped_and_record_refuses(cli, model, monkeypatch):
    monkeypatch.setattr("refengine.oracle.engines.upstream.PACKAGE", "not-installed")
    code, out, err = cli("bench", model.path, "-p", 32, "-n", 4, "-r", 1)
    assert code == 0 and "skipping the comparison" in err
    assert [line.split()[::2] for line in out.splitlines()[2:]] == [
        ["pp32", "skipped"],
        ["tg4", "skipped"],
    ]
    code, _, err = cli("record", BUILT_IN)
    assert code == 2 and "pip install" in err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.gguf -p hi", "absent.gguf: No such file"),
        ("run latin1.txt -p hi", "not a GGUF file"),
        ("run -p hi", "name one model"),
        ("run MODEL", "give one prompt"),
        ("run MODEL -p ", "prompt is empty"),
        ("run MODEL -f absent.txt", "absent.txt"),
        ("run MODEL -f latin1.txt", "not UTF-8"),
        ("run MODEL -f utf16.txt", "not UTF-8"),
        ("run MODEL -p hi -ctk q3", "'q3' is not one of"),
        ("run MODEL -p hi -c -5", "n_ctx must be"),
        ("run MODEL -p hi --temp nan", "temp must be"),
        (f"run MODEL -c 256 -p {'x' * 300}", "prompt has 300 tokens"),
        ("run NO_VOCAB -p hi", "no vocabulary"),
        ("run \x1b[2J\n.gguf -p hi", r"\x1b[2J\n.gguf"),
        ("run MODEL -p hi --n-probs 2", "needs --json"),
        ("run MODEL -p hi -gan 3", "512 is no multiple of 3"),
        ("run MODEL -p hi --spec-type draft-simple", "goes with -md"),
        ("run MODEL -p hi -md NO_VOCAB", "another vocabulary"),
        ("run MODEL -p hi --prompt-cache latin1.txt", "latin1.txt: not a saved state"),
        ("run MODEL -p hi --prompt-cache absent/cache", "No such file"),
        ("chat MODEL --messages latin1.txt", "not UTF-8"),
        ("chat MODEL -sys a -sysf utf16.txt", "-sys or -sysf"),
        ("info latin1.txt", "not a GGUF file"),
        ("perplexity MODEL -p hello", "make no chunk of 512"),
        ("convert latin1.txt", "not a folder"),
        ("check latin1.txt", "not usable as JSON"),
        ("check -k no-such-name", "nothing was checked"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_input_gets_one_line(
    cli, talking_model, model, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin1.txt").write_text("déjà vu", "latin-1")
    (tmp_path / "utf16.txt").write_text("hello", "utf-16-le")
    paths = {"MODEL": talking_model, "NO_VOCAB": model.path}
    code, _, err = cli(*(paths.get(word, word) for word in command.split(" ")))
    assert code == 2 and message in err and err.count("\n") == 1


def start(*arguments, **streams):
    return subprocess.Popen([sys.executable, "-m", "refengine", *arguments], **streams)


def test_a_terminal_gets_no_control_sequences(talking_model):
    ours, theirs = pty.openpty()
    assert start("run", talking_model, "-p", "\x1b[2J", *GREEDY, stdout=theirs).wait() == 0
    shown = os.read(ours, 1000).removesuffix(b"\x1b[0m")  # colorama's, if Numba finds that
    assert shown.startswith(rb"\x1b[2J") and b"\x1b" not in shown


def test_a_closed_pipe_ends_the_run_quietly(talking_model):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start("run", talking_model, "-p", "hello", "--ignore-eos", **pipes) as process:
        assert process.stdout.read(5) == b"hello"
        process.stdout.close()
        assert process.stderr.read().decode().strip() in ("", COMPILING)
