import json
from types import SimpleNamespace

import pytest

from refengine.bench import bandwidth, roofline, suite, workloads
from refengine.kernels.fast.limits import WAYS_TO_READ, Peaks
from refengine.oracle.formats.scenario import Options
from refengine.oracle.tiny.model import TinyModel


def test_the_rows_that_have_all_the_words_report_their_figures(cli, monkeypatch, model):
    monkeypatch.setattr("refengine.oracle.engines.upstream.PACKAGE", "not-installed")
    monkeypatch.setattr("refengine.cli.bench.measure_bandwidth", lambda *_: 3e9)
    monkeypatch.setattr(suite, "measure_peaks", lambda _: Peaks(2e9, 1e9))
    monkeypatch.setattr(suite, "model_file", lambda _, type, __: {"q4_0": model.path}.get(type))
    command = ["bench", "-k", "pp128 q4_0", "-k", "tg64 135M q4_k_m", "-t", 1, "-r", 1]

    code, out, _ = cli(*command, "--json")
    skipped, timed = json.loads(out)["results"]
    assert code == 0 and skipped == {"work": "tg64 135M q4_k_m", "skipped": True}
    assert timed["work"] == "pp128 250M q4_0" and timed["ratio"] is None
    assert timed["of_limit"] == timed["ours"] / timed["limit"]

    _, heading, skipped, timed, limits = cli(*command)[1].splitlines()
    assert skipped.endswith(" skipped") and timed.endswith("%") and len(timed) == len(heading)
    assert limits == "limits: reads 3.0 GB/s, int8 2 GOP/s, float32 1 GFLOP/s"
    assert cli("bench", "-k", "pp128 135M")[0] == 2


def test_two_rates_are_compared_round_by_round_after_one_to_warm_up():
    ours, other = iter([1000, 2, 9, 40]), iter([1, 1, 9, 5])
    figure = suite._in_turns(ours.__next__, other.__next__, 3, unit="MB/s", against="memcpy")
    assert (figure.ours, figure.theirs, figure.ratio) == (9, 5, 2)


def test_a_slow_moment_does_not_lower_the_arithmetic_peak(monkeypatch, model):
    readings = iter([Peaks(267, 91), Peaks(448, 147), Peaks(300, 100)])
    monkeypatch.setattr(suite, "measure_peaks", lambda n_threads: next(readings))
    bench = suite.Suite(n_threads=2, n_rounds=1, upstream=None)
    first, second = (bench._limit(model, workloads.prompt(), Options(), 1) for _ in range(2))
    assert first == second and bench.peaks == Peaks(448, 147)


@pytest.mark.parametrize("work", [workloads.generation(16), workloads.shift(256)])
def test_a_step_is_held_against_the_fastest_read_of_its_own_moment(monkeypatch, model, work):
    """The machine gets slower with each step, and a step always takes as long as two best reads."""
    clock = SimpleNamespace(now=0, slowness=1)

    def step(*_):
        clock.slowness += 1
        clock.now += 2 * clock.slowness

    def seconds(_, way):
        return clock.slowness * (1 if way == WAYS_TO_READ[3] else 1.5)

    monkeypatch.setattr(bandwidth, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(bandwidth.Reader, "seconds", seconds)
    runner = workloads.OurRunner(model, work.fitted(Options()), 1)
    runner.feed = runner.shift = step
    assert bandwidth.share_of_bandwidth(runner, work, 1 << 16) == 0.5


def test_a_token_reads_only_its_own_experts():
    def n_bytes(n_used):
        model = TinyModel(architecture="qwen3moe", metadata={"expert_used_count": n_used}).load()[0]
        return roofline.bytes_read(model, workloads.generation(), Options())

    n_layers, one_expert = 2, 3 * 64 * 32 * 4
    assert n_bytes(3) - n_bytes(2) == pytest.approx(n_layers * one_expert)


@pytest.mark.parametrize("architecture", ["gemma3", "deepseek4"])
def test_a_token_sees_no_more_cells_than_its_window(architecture):
    model = TinyModel(architecture=architecture).load()[0]
    layers = roofline._attention_layers(model, workloads.generation(depth=4096))
    assert min(n_cells for _, _, n_cells in layers) == 16
