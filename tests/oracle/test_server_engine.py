"""A server as an engine: what it is sent, and what comes of each kind of reply."""

import socket
import time
from contextlib import contextmanager

import numpy as np
import pytest
from support.servers import Mock, TextOnly, serving

from refengine import Model
from refengine.errors import InvalidArgument
from refengine.oracle.engines import server_http
from refengine.oracle.engines.process import Hung
from refengine.oracle.engines.server import ServerEngine
from refengine.oracle.engines.targets import Target
from refengine.oracle.formats.protocol import (
    BatchToken,
    DecodeTokens,
    EngineError,
    Open,
    Unsupported,
)
from refengine.oracle.formats.scenario import Clear, Load, Options, Save, SeqAdd, SeqCp, SeqRm
from refengine.oracle.tiny.model import TinyModel

KEY = "sk-do-not-print"


def opening(path, n_seq_max=2):
    return Open(model=str(path), context=Options(n_seq_max=n_seq_max))


@contextmanager
def opened(mock, path, **options):
    with serving(mock) as url:
        engine = ServerEngine(url, **options)
        engine.ask(opening(path))
        mock.requests.clear()
        yield engine


def decode(*runs):
    """Each run is a sequence, its first position and its ids."""
    tokens = [
        BatchToken(id=id, pos=start + i, seqs=[seq], logits=i == len(ids) - 1)
        for seq, start, ids in runs
        for i, id in enumerate(ids)
    ]
    return DecodeTokens(tokens=tokens)


def sent(mock):
    found = [(b["id_slot"], b["prompt"], b["cache_prompt"]) for _, b in mock.requests]
    mock.requests.clear()
    return sorted(found)


def answering(candidates):
    """A mock with this answer to any prompt of two tokens."""

    class Odd(Mock):
        def top(self, body, prompt, n):
            return candidates if len(prompt) == 2 else super().top(body, prompt, n)

    return Odd


def test_calls_become_prompts_that_reuse_only_this_contexts_cache(talking_model):
    with opened(mock := Mock(talking_model), talking_model) as engine:
        assert (engine.n_seq_max, engine.n_ctx) == (2, 1024)
        reply = engine.ask(decode((1, 0, [8, 9]), (0, 0, [5, 6, 7])))
        assert sent(mock) == [(0, [5, 6, 7], False), (1, [8, 9], False)]
        assert reply.pos_max == [2, 1]
        for row, prompt in zip(reply.logprobs, ([8, 9], [5, 6, 7]), strict=True):
            expected = Mock(talking_model).logprobs({}, prompt)
            assert len(row) == 100 and list(row.values()) == list(expected[list(row)])

        engine.ask(SeqRm(op="seq_rm", seq=1))
        engine.ask(SeqCp(op="seq_cp", seq_src=0, seq_dst=1))
        assert engine.ask(SeqRm(op="seq_rm", seq=0, p0=1)).pos_max == [0, 2]
        assert not mock.requests
        engine.ask(decode((0, 1, [3]), (1, 3, [4])))
        assert sent(mock) == [(0, [5, 3], True), (0, [5, 6, 7, 4], True)]

        engine.ask(Clear(op="clear"))
        engine.ask(decode((1, 0, [8])))
        assert sent(mock) == [(1, [8], True)]
        engine.ask(opening(talking_model))
        engine.ask(decode((1, 0, [8])))
        assert sent(mock) == [(1, [8], False)]


def test_what_a_server_cannot_do_is_unsupported_and_changes_nothing(talking_model):
    with opened(mock := Mock(talking_model), talking_model) as engine:
        engine.ask(decode((0, 0, [5, 6, 7]), (1, 0, [8])))
        assert "save" not in engine.capabilities().operations
        for request in (
            SeqRm(op="seq_rm", seq=-1, p0=0, p1=2),
            SeqCp(op="seq_cp", seq_src=0, seq_dst=1),
            SeqAdd(op="seq_add", seq=0, delta=1),
            Save(op="save", seq=0),
            decode((0, 4, [1])),
            decode((0, 3, [1] * 1021)),
        ):
            with pytest.raises(Unsupported):
                engine.ask(request)
        mock.requests.clear()
        assert engine.ask(decode((0, 3, [1]))).pos_max == [3, 0]
        assert sent(mock) == [(0, [5, 6, 7, 1], True)]


def test_each_run_saves_under_names_of_its_own(talking_model):
    class Saving(Mock):
        def slots_0(self, body):
            return {} if "action" in body else (400, {})

        slots_1 = slots_0

    names = []
    for _ in range(2):
        with opened(mock := Saving(talking_model), talking_model) as engine:
            engine.ask(decode((0, 0, [5, 6])))
            engine.ask(Save(op="save", seq=0))
            assert engine.ask(Load(op="load", seq=1)).pos_max == [1, 1]
            (_, save), (route, load) = mock.requests[-2:]
            assert (route, load) == ("slots_1", save | {"action": "restore"})
            names.append(save["filename"])
    assert names[0] != names[1]


def test_text_is_mapped_to_ids_only_where_it_can_mean_one_token(talking_model):
    tokenizer = Model.load(talking_model).tokenizer
    with opened(TextOnly(talking_model), talking_model) as engine:
        for text in "hello", "hello w", "12 a", "a b c", "x\n":
            engine.ask(opening(talking_model))
            (row,) = engine.ask(decode((0, 0, ids := tokenizer.encode(text)))).logprobs
            assert list(row.values()) == list(Mock(talking_model).logprobs({}, ids)[list(row)])
        with pytest.raises(Unsupported, match="takes only text"):
            engine.ask(decode((1, 0, tokenizer.encode("h") + tokenizer.encode("e"))))


def test_no_token_is_forced_if_that_shows_in_the_probabilities(talking_model):
    class AfterSampling(Mock):
        def logprobs(self, body, prompt):
            row = super().logprobs(body, prompt)
            for id, bias in body.get("logit_bias", {}).items():
                row[int(id)] += bias
            return row - np.logaddexp.reduce(row)

        def top(self, body, prompt, n):  # its first try ends the text
            is_first = len(prompt) == 2 and body["seed"] == 0
            return [] if is_first else super().top(body, prompt, n)

    with opened(AfterSampling(talking_model), talking_model) as engine:
        (row,) = engine.ask(decode((0, 0, [5, 6]))).logprobs
    expected = Mock(talking_model).logprobs({}, [5, 6])
    assert len(row) == 100 and list(row.values()) == pytest.approx(expected[list(row)])


def test_probabilities_that_underflow_are_left_out(talking_model):
    values = -0.5, -1.0, -100.0, -3.4e38, None
    mock = answering([{"id": id, "logprob": value} for id, value in enumerate(values)])
    with opened(mock(talking_model), talking_model) as engine:
        assert engine.ask(decode((0, 0, [5, 6]))).logprobs == [{0: -0.5, 1: -1.0}]


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ({"id": 0, "logprob": None}, "not numbers"),
        ({"id": 288, "logprob": -1}, "names the token 288"),
        ({"id": 0, "logprob": "low"}, "another form"),
    ],
)
def test_a_wrong_reply_is_the_servers_failure(talking_model, candidate, message):
    with opened(answering([candidate])(talking_model), talking_model) as engine:
        with pytest.raises(EngineError, match=message):
            engine.ask(decode((0, 0, [5, 6])))


def test_a_crash_a_hang_and_an_endless_reply(talking_model, monkeypatch):
    with opened(mock := Mock(talking_model), talking_model) as engine:
        mock.completion = lambda body: None
        with pytest.raises(Hung, match="gives no answer"):
            engine.ask(decode((0, 0, [5])))
        monkeypatch.setattr(server_http, "MAX_REPLY_BYTES", 1 << 20)
        mock.completion = lambda body: b" " * (2 << 20)
        with pytest.raises(EngineError, match="over 1 MB"):
            engine.ask(decode((0, 0, [5])))
        engine.connection.timeout, mock.completion = 0.1, lambda body: time.sleep(0.5)
        with pytest.raises(Hung, match=r"within 0\.1 s"):
            engine.ask(decode((0, 0, [5])))


def test_a_server_that_cannot_be_used_is_bad_input(talking_model, cli):
    class Silent(Mock):
        def completion(self, body):
            return {"content": "a"}

    class Website(Mock):
        def props(self, body):
            return b"<html>"

        v1_models = props

    def refusal(url):
        code, out, err = cli("diff", talking_model, "-p", "hello", "--url", url)
        assert (code, out, err.count("\n")) == (2, "", 1)
        return err

    with serving(Silent(talking_model)) as url:
        assert "offers no log-probabilities" in refusal(url)
    with serving(Website()) as url:
        assert "neither a llama-server nor" in refusal(url)
    with socket.socket() as reserved:  # ours, and not listening
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert "gives no answer" in refusal(f"http://{address}")
        assert "needs an address" in refusal(address)
        assert "needs an address" in refusal("")
        assert KEY not in refusal(f"http://me:{KEY}@{address}")


def test_the_key_is_sent_and_never_shown(talking_model):
    mock = Mock(talking_model)
    mock.key = KEY
    with serving(mock) as url:
        for key, message in (None, "needs an API"), ("other", "refuses"), (f"{KEY}\n", "ASCII"):
            with pytest.raises(InvalidArgument, match=message) as caught:
                ServerEngine(url, key)
            assert KEY not in str(caught.value)
        target = Target(url=url, api_key=KEY)
        assert target.flags() == ["--url", url] and KEY not in repr(target)
        with target.running() as engine:
            engine.ask(opening(talking_model))
            mock.completion = lambda body: (500, {"error": {"message": f"{KEY} broke"}})
            with pytest.raises(EngineError, match=r"500: \[key\] broke"):
                engine.ask(decode((0, 0, [5])))


def test_another_model_is_refused(talking_model, tmp_path):
    first, second = (tmp_path / f"{name}.gguf" for name in ("first", "second"))
    for seed, path in enumerate((first, second)):
        TinyModel(seed=seed, vocabulary=True).write(path)

    class Remote(Mock):
        def props(self, body):
            return super().props(body) | {"model_path": "far/away.gguf"}

        def v1_models(self, body):
            return {"data": [{"id": "first", "meta": self.meta}]}

    def refused(mock, path, message):
        with pytest.raises(Unsupported, match=message), opened(mock, path):
            pass

    refused(Mock(first), second, "the two files differ")
    refused(Mock(first, second), talking_model, "none of the server's 2 models")
    Remote.meta = {"n_vocab": 7}
    refused(Remote(first), first, "it has 7 tokens")
    Remote.meta = {"n_params": 32, "size": 34}
    refused(Remote(first), first, r"8\.5 bits a weight, and the file has 32\.0")
    with opened(mock := Mock(first, second), second) as engine:
        engine.ask(decode((0, 0, [5])))
        assert mock.requests[0][1]["model"] == "second"
