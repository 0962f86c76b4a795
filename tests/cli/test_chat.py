import io
import json

import pytest
from support.terminal import ChatTerminal

MESSAGES = [{"role": "system", "content": "é"}, {"role": "user", "content": "hello"}]
ONCE = "--temp", 0, "-n", 12, "--ignore-eos"


def test_thirty_turns_at_a_terminal_with_editing_and_history(talking_model):
    terminal = ChatTerminal(talking_model, "-c", 512, "-sys", "SYSTEM", "-n", 30, "--ignore-eos")
    terminal.type("first\r")
    for turn in range(30):  # seven tokens of template and of the last answer, and the message
        assert terminal.type(f"turn{turn:02}\r")[1] == 7 + 6
    assert terminal.type("\x1b[A\x01ab\r")[1] == 7 + 8  # up, to the start of the line, and type
    assert terminal.type("a\\\rb\r")[1] == 7 + 3
    assert terminal.leave() == 0


def test_ctrl_c_stops_the_answer_and_not_the_chat(talking_model):
    terminal = ChatTerminal(talking_model, "-c", 512, "--ignore-eos", "--seed", 1)
    for _ in range(2):
        terminal.child.send("go\r")
        terminal.child.expect("(?s)go.{400}")
        terminal.child.sendintr()
        _, n_decoded, n_reused = terminal.answer()
    assert n_decoded <= 9 < n_reused
    assert terminal.leave() == 0


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(MESSAGES).encode(),
        json.dumps({"messages": MESSAGES}, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(MESSAGES, ensure_ascii=False).replace("user", "User").encode(),
    ],
)
def test_a_file_of_messages_is_the_same_as_flags(cli, talking_model, tmp_path, saved):
    (tmp_path / "messages.json").write_bytes(saved)
    expected = cli("chat", talking_model, "-sys", "é", "-p", "hello", "-st", *ONCE)[:2]
    found = cli("chat", talking_model, "--messages", tmp_path / "messages.json", "-st", *ONCE)[:2]
    assert found == expected and expected[0] == 0


def test_a_pipe_gives_a_turn_a_line(cli, talking_model, monkeypatch):
    results = []
    for typed in "one\ntwo\n", "\ufeffone\r\n\r\ntwo":
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        results.append(cli("chat", talking_model, *ONCE))
    assert results[0][:2] == results[1][:2] and results[0][2].count("12 generated") == 2
