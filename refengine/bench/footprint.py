"""What `refengine run` costs as a process: its time to start, and its memory."""

import os
import subprocess
import sys
import time
from pathlib import Path

# The system's count of a child's peak memory starts from its parent's, so that must be small.
_PEAK_OF = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024


def import_seconds() -> float:
    """For Numba alone, which no start can do without."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-P", "-c", "import numba"], check=True)
    return time.perf_counter() - start


def peak_bytes(model: Path, n_threads: int, n_ctx: int) -> int:
    """Of a prompt of about 512 tokens, then 64 more."""
    command = [sys.executable, "-P", "-c", _PEAK_OF]
    command += _run_command(model, n_threads, prompt="1 2 3 4 " * 64, n_predict=64)
    command += ["-c", str(n_ctx), "--ignore-eos"]
    return _PEAK_UNIT * int(subprocess.run(command, capture_output=True, check=True).stdout)


def _run_command(model: Path, n_threads: int, prompt: str, n_predict: int) -> list[str]:
    command = [sys.executable, "-P", "-m", "refengine", "run", str(model)]
    return [*command, "-t", str(n_threads), "-p", prompt, "-n", str(n_predict)]


def start_seconds(model: Path, n_threads: int, **environment: str) -> float:
    """Until the first token."""
    command = _run_command(model, n_threads, prompt="The capital of France is", n_predict=1)
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, env=os.environ | environment) as child:
        assert child.stdout
        child.stdout.read(1)  # the prompt is shown together with the first token
        seconds, said = time.perf_counter() - start, child.communicate()[1]
    if child.returncode:
        raise ChildProcessError(f"refengine run failed: {said.decode(errors='replace')}")
    return seconds
