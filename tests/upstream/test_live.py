"""Against the running library, on inputs that no golden holds."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from support.scripts import random_script

from refengine import Context, Model
from refengine.cli import main
from refengine.kernels.formats import FORMATS
from refengine.options import CACHE_TYPES
from refengine.oracle.compare import checking
from refengine.oracle.compare.verdicts import BOUNDS, nmse
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import compute
from refengine.oracle.formats import goldens
from refengine.oracle.formats.kernel_cases import KernelCases
from refengine.oracle.formats.protocol import EngineError
from refengine.oracle.search.fuzz import Fuzzer
from refengine.oracle.tiny.variants import VARIANTS
from refengine.quirks.names import QUIRKS
from refengine.weights.convert import convert_folder

pytestmark = pytest.mark.upstream

HEADS = {"metadata": {"attention.key_length": 64, "attention.value_length": 64}}


def bound_for(scenario):
    return checking.bound_for(scenario, scenario.model.load()[0])


def assert_we_agree(scenario, pinned):
    goldens.fill(scenario, pinned)
    result = checking.run(checking.Check("", None, scenario), OurEngine())
    assert result.status == "passed", result.detail


@pytest.mark.parametrize("unified", [True, False])
@pytest.mark.parametrize("seed", range(100, 115))
def test_random_scripts_away_from_the_defects(pinned, seed, unified):
    scenario = random_script(seed, unified, n_steps=60)
    assert bound_for(scenario) == 1e-9
    assert_we_agree(scenario, pinned)


@pytest.mark.parametrize("kind", VARIANTS)
def test_random_scripts_on_every_architecture(pinned, kind):
    fuzzer = Fuzzer(pinned, QUIRKS, [kind], exact_layout=True)
    assert list(fuzzer.search(0, math.inf, 600, lambda: None)) == []
    assert fuzzer.n_operations >= 600


@pytest.mark.parametrize("seq", [None, 0])
@pytest.mark.parametrize("flash_attn", [False, True])
def test_saved_state_continues_on_either_side(upstream, each_kind, tmp_path, seq, flash_attn):
    model, prompt, following = each_kind.load()[0], list(range(40)), [3, 1, 4]
    type = "f16" if flash_attn else "f32"
    if flash_attn and each_kind.chooses():  # F16 could tip a choice of experts or cells
        steady = VARIANTS[each_kind.architecture].for_a_rounded_cache().recipe()
        model = each_kind.model_copy(update=steady).load()[0]
    options = {"n_ctx": 512, "n_seq_max": 2, "flash_attn": flash_attn, "type_k": type}
    options["type_v"] = type
    bound = BOUNDS["f16" if flash_attn or model.architecture.startswith("gemma") else "f32"]
    target = None if seq is None else 1  # one sequence comes back as another

    arguments = model.path, options, prompt, following, seq, tmp_path
    expected, ctx = upstream.call("support.in_child:save", *arguments), Context(model, **options)
    ctx.load_state((tmp_path / "buffer").read_bytes(), target)
    assert nmse(ctx.decode(following, seq=target or 0, logits="all"), expected) < bound
    assert ctx.load_state_file(tmp_path / "file", target) == prompt
    assert nmse(ctx.decode(following, seq=target or 0, logits="all"), expected) < bound

    ctx.memory.clear()
    ctx.decode(prompt)
    (tmp_path / "buffer").write_bytes(ctx.save_state(seq))
    ctx.save_state_file(tmp_path / "file", prompt, seq)
    arguments = model.path, options, following, target, tmp_path
    *resumed, tokens = upstream.call("support.in_child:resume", *arguments)
    assert tokens == prompt and all(nmse(logits, expected) < bound for logits in resumed)


@pytest.mark.parametrize("type", CACHE_TYPES)
def test_the_bounds_cover_upstreams_distance_from_itself(pinned, type):
    """Prints the figures behind `verdicts.BOUNDS`, with -s."""
    worst = 0
    for seed in range(16):
        options = {"type_k": type, "type_v": type, "flash_attn": type != "f32"}
        runs = [
            random_script(seed, seed % 2 == 0, 20, HEADS, options | {"n_ubatch": n})
            for n in (1, 512)
        ]
        goldens.fill(runs[0], pinned)
        goldens.fill(runs[1], pinned)
        for a, b in zip(runs[0].steps, runs[1].steps, strict=True):
            for rows in zip(a.expect.logits or [], b.expect.logits or [], strict=True):
                worst = max(worst, nmse(*np.array(rows)))
    print(f"{type} cache: upstream is up to {worst:.1e} from itself")
    assert 0 < worst < bound_for(runs[0])


def test_quantized_bytes_of_many_blocks(pinned):
    cases = [
        {
            "name": f"{type} {runtime} {scale}",
            "kernel": "quantize",
            "type": type,
            "runtime": runtime,
        }
        | {"x": {"shape": [512, 256], "seed": 99, "scale": scale}}
        for type in FORMATS
        if FORMATS[type].writable
        for runtime in ([True] if type == "q8_k" else [False, True])
        for scale in (1e-6, 1, 1e6)
    ]
    document = KernelCases(format="refengine-kernels", version=1, cases=cases)
    for case in document.cases:
        assert compute(case, OurEngine()).tobytes() == compute(case, pinned).tobytes(), case.name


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


def test_an_abort_is_an_error_and_leaves_the_file_alone(pinned, tmp_path):
    path, steps = tmp_path / "abort.json", [{"op": "decode", "batch": [{"count": 300}]}]
    text = json.dumps({"format": "refengine-scenario", "version": 1, "steps": steps})
    path.write_text(text)
    with pytest.raises(EngineError, match=r"step 0 .* killed"):
        goldens.record(path, pinned)
    assert path.read_text() == text
    assert_we_agree(random_script(0, True, n_steps=3), pinned)


def test_bench_compares_with_upstream(upstream, model, capfd):
    assert main(["bench", str(model.path), "-p", "32", "-n", "4", "-r", "1", "--json"]) == 0
    for row in json.loads(capfd.readouterr().out)["results"]:
        assert row["ratio"] == pytest.approx(row["ours"] / row["upstream"])


@pytest.mark.parametrize("flags", ["-t 3 -fa on", "-t 2 -fa off"])
def test_upstream_raises_no_false_alarm(upstream, cli, flags):
    code, out, _ = cli("check", "--upstream", "--json", *flags.split())
    report = json.loads(out)
    assert code == report["failed"] == 0 and report["passed"] > 300


def test_its_defects_are_named_and_fail_only_when_strict(upstream, cli):
    code, out, _ = cli("check", "--upstream", "-k", "defects/")
    assert code == 0 and all(f"known defect {name}:" in out for name in QUIRKS)
    assert cli("check", "--upstream", "-k", "defects/", "--strict")[0] == 1


def test_the_adapter_for_llama_cpp_python(upstream, cli):
    command = f"{sys.executable} -P -m refengine.adapters.llama_cpp_python"
    code, out, _ = cli("check", "--engine", command, "-k", "lfm2-window/", "--json")
    assert code == 0 and json.loads(out)["passed"] > 10


def test_upstream_does_not_outlive_a_killed_parent(upstream):
    script = (
        "import os; from refengine.oracle.engines.upstream import Upstream\n"
        "child = Upstream(); print(child.call('os:getpid'), flush=True); os.kill(os.getpid(), 9)"
    )
    # The child shares its parent's output, which therefore ends only when both have gone.
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, timeout=60)
    assert done.returncode == -9 and int(done.stdout)
