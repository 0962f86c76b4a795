"""What `refengine run` costs as a process: its time to start, and its memory."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

# The system's count of a child's peak memory starts from its parent's, so that must be small.
_PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024


def start_ratio(
    model: Path, n_threads: int, n_rounds: int, keep_packed: bool
) -> tuple[float, float]:
    """Seconds to the first token, and that as a multiple of importing Numba."""
    run = partial(_to_first_token, model, n_threads, REFENGINE_KEEP_PACKED=str(int(keep_packed)))
    run()
    times, ratios = [], []
    for _ in range(n_rounds):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-P", "-c", "import numba"], check=True)
        importing = time.perf_counter() - start
        times.append(run())
        ratios.append(times[-1] / importing)
    return median(times), median(ratios)


def first_run_seconds(model: Path, n_threads: int) -> float:
    with tempfile.TemporaryDirectory() as nothing_compiled:
        return _to_first_token(model, n_threads, REFENGINE_CACHE=nothing_compiled)


def peak_bytes(model: Path, n_threads: int, n_ctx: int) -> int:
    """Of a prompt of about 512 tokens, then 64 more."""
    command = [sys.executable, "-P", "-c", _PEAK_OF]
    command += _run_command(model, n_threads, prompt="1 2 3 4 " * 64, n_predict=64)
    command += ["-c", str(n_ctx), "--ignore-eos"]
    return _PEAK_UNIT * int(subprocess.run(command, capture_output=True, check=True).stdout)


def _run_command(model: Path, n_threads: int, prompt: str, n_predict: int) -> list[str]:
    command = [sys.executable, "-P", "-m", "refengine", "run", str(model)]
    return [*command, "-t", str(n_threads), "-p", prompt, "-n", str(n_predict)]


def _to_first_token(model: Path, n_threads: int, **environment: str) -> float:
    command = _run_command(model, n_threads, prompt="The capital of France is", n_predict=1)
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=os.environ | environment) as child:
        assert child.stdout
        child.stdout.read(1)  # the prompt is shown together with the first token
        seconds, said = time.perf_counter() - start, child.communicate()[1]
    if child.returncode:
        raise ChildProcessError(f"refengine run failed: {said.decode(errors='replace')}")
    return seconds
