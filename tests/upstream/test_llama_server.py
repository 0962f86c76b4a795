"""No false alarm on upstream's own server, and an alarm when it is started wrongly."""

import json

import pytest
from support.models import SMOLLM
from support.servers import llama_server

from refengine import Model
from refengine.oracle.engines.server import ServerEngine
from refengine.oracle.formats.protocol import BatchToken, DecodeTokens, Open
from refengine.oracle.formats.scenario import Clear, Options
from refengine.oracle.tiny.variants import VARIANTS

pytestmark = pytest.mark.witness


def tiny_file(kind, folder):
    VARIANTS[kind].changed(vocabulary=True).write(path := folder / f"{kind}.gguf")
    return path


def test_the_basic_goldens_in_router_mode(cli, tmp_path):
    assert cli("check", "-k", "basic/", "--export", tmp_path)[0] == 0
    with llama_server("--models-dir", tmp_path / "models") as url:
        code, out, _ = cli("check", "--url", url, "--json")
    assert code == 0
    for row in json.loads(out)["results"]:
        assert row["status"] == "passed" or "minimax" in row["name"] or "factors" in row["name"]


@pytest.mark.parametrize("type", ["f16", "q8_0"])
def test_a_real_model(cli, tmp_path, type):
    path = Model.load(SMOLLM, type).path
    with llama_server("-m", path, "-c", 2048, "--slot-save-path", tmp_path) as url:
        code, out, _ = cli("check", "--url", url, "-m", path, "-v")
        print(out)
        assert code == 0 and "10 passed" in out
        assert cli("diff", path, "-p", "The capital of France is", "--url", url)[0] == 0
        # Flash attention sums in another order from 64 tokens on, which is noise and no fault.
        steps = [{"op": "decode", "batch": [{"count": count}]} for count in (30, 40, 1)]
        scenario = {"format": "refengine-scenario", "version": 1, "model": {"file": str(path)}}
        (calls := tmp_path / "calls.json").write_text(json.dumps(scenario | {"steps": steps}))
        assert cli("audit", calls, "--url", url)[0] == 0
    with llama_server("-m", path, "-c", 2048, "--rope-freq-base", 10000) as url:
        assert cli("check", "--url", url, "-m", path, "-k", "model/long-prompt")[0] == 1


@pytest.mark.parametrize("route", ["", "/v1"])
@pytest.mark.parametrize("kind", ["gemma3", "mamba2", "lfm2"])
def test_each_kind_of_memory(cli, tmp_path, kind, route):
    path = tiny_file(kind, tmp_path)
    with llama_server("-m", path, "-c", 2048, "-np", 2, "--slot-save-path", tmp_path) as url:
        assert cli("check", "--url", url + route, "-m", path, "--sums", "f16")[0] == 0
        assert cli("audit", path, "--url", url + route, "--cases", 25, "-o", tmp_path)[0] == 0


@pytest.mark.parametrize("strict", [False, True])
def test_going_back_to_a_checkpoint_loses_the_windows_oldest_token(tmp_path, strict):
    path, prompt = tiny_file("gemma3", tmp_path), [7 * i % 41 for i in range(40)]
    opening = Open(model=str(path), context=Options())

    def ask(ids):
        server.ask(Clear(op="clear"))
        tokens = [
            BatchToken(id=id, pos=pos, seqs=[0], logits=pos == len(ids) - 1)
            for pos, id in enumerate(ids)
        ]
        return server.ask(DecodeTokens(tokens=tokens)).logprobs[0]

    with llama_server("-m", path, "-c", 2048) as url:
        server = ServerEngine(url, strict=strict)
        server.ask(opening)
        *_, cached = map(ask, (prompt, [0, 1, 2, 3], prompt[:35]))
        server.ask(opening)
        afresh = ask(prompt[:35])
    assert (cached != pytest.approx(afresh, abs=5e-3)) == strict
