from refengine.bench import targets
from refengine.kernels.fast.limits import Limits


def test_a_slow_moment_lowers_the_bandwidth_but_not_the_arithmetic_peak(monkeypatch):
    readings = iter([Limits(18, 267, 91), Limits(25, 448, 147), Limits(15, 300, 100)])
    monkeypatch.setattr(targets, "measure_limits", lambda n_threads: next(readings))
    bench = targets.Bench(n_threads=2, n_rounds=1, upstream=None)
    assert bench._limits_now() == Limits(25, 448, 147)
    assert bench._limits_now() == Limits(15, 448, 147)
