import shlex
import sys
from pathlib import Path

import pexpect
import pytest
from support.models import TOKENS, rewritten
from wcwidth import wcswidth

from refengine.drawing.as_text import panels_text
from refengine.drawing.panels import Box, Strip
from refengine.explain import TOPICS

# What each topic's captions claim, as its run must show it.
CLAIMS = {
    "context-shift": ["cells 4-7: freed", "cells 4-5: filled", "cells 8-11: keys rotated"],
    "sequences": ["cells 0-2: joined", "grey (pos 3, seq 1) # # # . . # .", "cells 3-4,7: filled"],
    "sliding-window": ["swa, cells 0-2: overwritten", "has lost positions 1 to 2"],
    "mla": ["latent 96 + 32 for RoPE 128", "0" * 96],
    "dsa": ["o not picked by the indexer", "indexer, cells 1-2: freed"],
    "recurrent": ["It returns False", "token ? differently"],
    "self-extend": ["pos 0 0 1 1 2 2 3 3", "decode(seq 0 at 8-10)", "19 of 256"],
    "rope": ["turned +57.30° +18.12°"],
    "quantization": ["The block: 18 bytes", "4.97206 refengine.kernels.matmul 4.97206"],
    "state": ["0xaf143cd8", "token Save these three ? ? ?", "Refused: truncated"],
}


@pytest.mark.parametrize("topic", TOPICS)
def test_a_topic_shows_what_it_claims(cli, topic, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    code, out, _ = cli("explain", topic)
    assert code == 0 and max(map(wcswidth, out.splitlines())) <= 100
    assert [claim for claim in CLAIMS[topic] if claim not in " ".join(out.split())] == []


def test_stepping_in_a_terminal():
    command = ["-P", "-m", "refengine", "explain", "sequences"]
    child = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=180)
    for expected, key in (1, "\r"), (2, " "), (3, "b"), (2, "q"):
        child.expect_exact(f"[{expected}/6]")
        child.expect_exact("q: quit")
        child.waitnoecho()
        child.send(key)
    child.expect(pexpect.EOF)
    assert "/6]" not in child.before and child.wait() == 0


def test_a_defect_is_marked_at_its_step(cli):
    out = cli("explain", "defects/seq-div-reversed")[1]
    assert out.count("differs from the record") == 1 and "record at step 2 (decode)" in out
    assert "differs" not in cli("explain", "cache/context-shift")[1]


def test_an_engine_is_marked_where_it_diverges(cli):
    port = Path(__file__).parents[1] / "support" / "port.py"
    engine = shlex.join([sys.executable, "-P", str(port), "other-pairing"])
    out = " ".join(cli("explain", "cache/context-shift", "--engine", engine)[1].split())
    assert "diverges at step 0" in out and "diverges here: layer 0, Q after RoPE" in out


def test_a_real_prompt_shows_its_tokens_as_text(cli, talking_model, tmp_path):
    tokens = [*TOKENS[:2], "\x1b[2J\n", *TOKENS[3:]]
    tokens += [f"[PAD{i}]" for i in range(len(tokens), 288)]
    model = rewritten(talking_model, tmp_path / "m.gguf", {"tokenizer.ggml.tokens": tokens})
    code, out, _ = cli("explain", model, "-p", "hello w\x1b[2J\n")
    assert code == 0 and "\x1b" not in out and r"token hello ␣w \x1b[2J\n" in " ".join(out.split())


def test_wide_characters_keep_columns_straight():
    boxes = [Box(["猫", "0"]), Box(["a", "1"])]
    assert panels_text([Strip("", ["t", "p"], boxes)], 80).splitlines()[1:] == [
        "  t  猫  a",
        "  p  0   1",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "one of the topics: context-shift"),
        (["context_shift"], "one of the topics"),
        (["missing.json"], "missing.json"),
        (["model.gguf"], "needs a prompt"),
        (["rope", "--upstream"], "on a scenario"),
        (["rope", "--html", "no/such/folder.html"], "cannot write no/such/folder.html"),
    ],
)
def test_a_mistake_is_named(cli, arguments, cause):
    code, out, err = cli("explain", *arguments)
    assert (code, out) == (2, "") and cause in err and err.count("\n") == 1
