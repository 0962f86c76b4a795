"""Against the running library, on inputs that no golden holds."""

import json
import shutil

import numpy as np
import pytest
from support.scripts import random_script

from refengine import Context, Model
from refengine.cli import main
from refengine.kernels.formats import FORMATS
from refengine.options import CACHE_TYPES
from refengine.oracle import goldens
from refengine.oracle.kernel_cases import KernelCases
from refengine.oracle.upstream import UpstreamError
from refengine.oracle.verdicts import BOUNDS, logit_bound, nmse
from refengine.weights.convert import convert_folder

pytestmark = pytest.mark.upstream

HEADS = {"metadata": {"attention.key_length": 64, "attention.value_length": 64}}


@pytest.fixture
def engine(upstream):
    return goldens.UpstreamEngine(upstream)


def assert_we_agree(scenario, engine):
    goldens.fill(scenario, engine)
    result = goldens.check_scenario("", scenario, goldens.OurEngine())
    assert result.status == "passed", result.detail


@pytest.mark.parametrize("unified", [True, False])
@pytest.mark.parametrize("seed", range(100, 130))
def test_random_scripts(engine, seed, unified):
    scenario = random_script(seed, unified, n_steps=60)
    assert logit_bound(scenario) == 1e-9
    assert_we_agree(scenario, engine)


@pytest.mark.parametrize("seed", range(200, 210))
def test_random_scripts_that_run_into_the_defects(engine, seed):
    quirks = ["seq-div-reversed", "seq-keep-one-stream"]
    assert_we_agree(random_script(seed, seed % 2 == 0, n_steps=60, quirks=quirks), engine)


@pytest.mark.parametrize("type", CACHE_TYPES)
def test_the_bounds_cover_upstreams_distance_from_itself(engine, type):
    """Prints the figures behind `verdicts.BOUNDS`, with -s."""
    worst = 0
    for seed in range(16):
        options = {"type_k": type, "type_v": type, "flash_attn": type != "f32"}
        runs = [
            random_script(seed, seed % 2 == 0, 20, HEADS, options | {"n_ubatch": n})
            for n in (1, 512)
        ]
        goldens.fill(runs[0], engine)
        goldens.fill(runs[1], engine)
        for a, b in zip(runs[0].steps, runs[1].steps, strict=True):
            for rows in zip(a.expect.logits or [], b.expect.logits or [], strict=True):
                worst = max(worst, nmse(*np.array(rows)))
    print(f"{type} cache: upstream is up to {worst:.1e} from itself")
    assert 0 < worst < logit_bound(runs[0])


def test_quantized_bytes_of_many_blocks(engine):
    cases = [
        {
            "name": f"{type} {runtime} {scale}",
            "kernel": "quantize",
            "type": type,
            "runtime": runtime,
        }
        | {"x": {"shape": [512, 256], "seed": 99, "scale": scale}}
        for type in FORMATS
        for runtime in (False, True)
        for scale in (1e-6, 1, 1e6)
    ]
    document = KernelCases(format="refengine-kernels", version=1, cases=cases)
    ours, theirs = goldens.OurEngine().compute(document), engine.compute(document)
    for case, a, b in zip(document.cases, ours, theirs, strict=True):
        assert a.tobytes() == b.tobytes(), case.name


@pytest.mark.parametrize("type", CACHE_TYPES)
def test_upstream_loads_what_we_convert(upstream, hf_folder, tmp_path, type):
    path, tokens = tmp_path / "out.gguf", list(range(3, 12))
    convert_folder(hf_folder, path, type)
    theirs = upstream.call("support.in_child:all_logits", path, tokens)
    assert (
        nmse(Context(Model.load(path)).decode(tokens, logits="all"), theirs) < BOUNDS["quantized"]
    )


def test_a_typed_scenario_is_recorded_and_then_passes(upstream, tmp_path):
    steps = [{"op": "decode", "batch": [{"tokens": [1, 2]}]}, {"op": "seq_rm", "seq": 0, "p0": 1}]
    path = tmp_path / "typed.json"
    path.write_text(json.dumps({"format": "refengine-scenario", "version": 1, "steps": steps}))
    assert main(["record", str(path)]) == main(["check", str(path)]) == 0
    assert json.loads(path.read_text())["steps"][1]["expect"]["pos_max"] == [0]


def test_an_abort_is_an_error_and_leaves_the_file_alone(engine, tmp_path):
    path = shutil.copy(goldens.BUILT_IN / "cache" / "seq_cp-streams.json", tmp_path / "abort.json")
    path.write_text(text := path.read_text().replace('"p0": -1', '"p0": 3'))
    with pytest.raises(UpstreamError, match="aborted"):
        goldens.record(path, engine)
    assert path.read_text() == text
    assert_we_agree(random_script(0, True, n_steps=3), engine)


def test_bench_compares_with_upstream(upstream, model, capfd):
    assert main(["bench", str(model.path), "-p", "32", "-n", "4", "-r", "1", "--json"]) == 0
    for row in json.loads(capfd.readouterr().out)["results"]:
        assert row["ratio"] == pytest.approx(row["ours"] / row["upstream"])
