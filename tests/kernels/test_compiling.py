"""Compiling and keeping kernels, tried on a tiny one that compiles in a moment."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from numba.core import event

from refengine.kernels import compiled_files
from refengine.kernels.jit import helper, kernel

X = np.float32([1, 2])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REFENGINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiled_files, "_folder", lambda: tmp_path / "cache" / "kernels")
    return tmp_path / "cache" / "kernels"


def add_pair(x):
    return x[0] + x[1]


def subtract_pair(x):
    return x[0] - x[1]


def was_compiled(function, expected):
    """Call it as a new process would."""
    fresh = kernel(function)
    assert fresh(X) == expected
    return bool(fresh.stats.cache_misses)


def flip_a_bit_of_the_code(data):
    at = len(data) // 4
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[: len(d) // 2], lambda d: bytes(len(d)), flip_a_bit_of_the_code],
    ids=["emptied", "truncated", "zeroed", "one bit"],
)
def test_a_damaged_file_is_compiled_again(folder, damage):
    assert was_compiled(add_pair, 3) and not was_compiled(add_pair, 3)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert was_compiled(add_pair, 3) and not was_compiled(add_pair, 3)


def test_one_kernels_file_does_not_pass_for_anothers(folder):
    assert was_compiled(add_pair, 3) and was_compiled(subtract_pair, -1)
    adding, subtracting = sorted(folder.iterdir())
    adding.write_bytes(subtracting.read_bytes())
    assert was_compiled(add_pair, 3)


@pytest.mark.parametrize("fault", ["not a folder", "full disk"])
def test_a_folder_that_cannot_be_written(folder, monkeypatch, fault):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "full disk":
        monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    else:
        folder.parent.touch()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert was_compiled(add_pair, 3) and was_compiled(add_pair, 3)
    assert ["nothing is kept" in str(each.message) for each in said] == [True]
    assert not list(folder.glob("*"))


class PressesCtrlC:
    """In a finalizer, where Python drops exceptions, as it does in LLVM's callbacks."""

    def __del__(self):
        signal.raise_signal(signal.SIGINT)


class AtPass(event.Listener):
    def __init__(self, n):
        self.n, self.n_done = n, 0

    def on_start(self, _):
        pass

    def on_end(self, _):
        if self.n_done == self.n:
            PressesCtrlC()
        self.n_done += 1


def with_a_helper():
    inner = helper(add_pair)

    def outer(x):
        return inner(x)

    return kernel(outer)


def test_ctrl_c_stops_a_compilation_and_the_next_call_works(folder):
    handler = signal.getsignal(signal.SIGINT)
    for n in itertools.count(step=7):
        compiled = with_a_helper()
        with event.install_listener("numba:run_pass", AtPass(n)) as passes:
            try:
                compiled(X)
            except KeyboardInterrupt:
                assert passes.n_done <= n + 3  # the passes that were under way, and no new one
            else:
                assert passes.n_done <= n
                break
        assert compiled(X) == 3 and signal.getsignal(signal.SIGINT) is handler
        shutil.rmtree(folder)
    assert n > 30


def test_python_is_told_that_the_jit_is_disabled():
    code = "import refengine\ntry: refengine.Context\nexcept refengine.Error as error: print(error)"
    env = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    assert b"NUMBA_DISABLE_JIT" in subprocess.check_output([sys.executable, "-Pc", code], env=env)
