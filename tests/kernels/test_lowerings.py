"""The lowering is fixed on import, so each of the others is forced in a process of its own.

Numba is told of a lesser CPU as well, or LLVM would use the newer instructions regardless.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from refengine.kernels.target import LOWERING, available_lowerings

LESSER_CPU = {
    "avx512vnni": {},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
    "portable": {"NUMBA_CPU_NAME": "generic"} if platform.machine() == "x86_64" else {},
}

FINGERPRINT = """
import hashlib, sys
from refengine import Context, Model
from refengine.kernels.target import LOWERING
ctx = Context(Model.load(sys.argv[1]), type_k="q8_0")
ctx.decode(range(40), pos=1000)
ctx.memory.seq_add(0, 0, -1, -77)
print(LOWERING, hashlib.sha256(ctx.decode(range(9), logits="all")).hexdigest())
"""


def python(lowering, *arguments):
    cpu = LESSER_CPU.get(lowering, {}) if lowering != LOWERING else {}
    env = os.environ | {"REFENGINE_SIMD": lowering} | cpu
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("lowering", [name for name in LESSER_CPU if name != LOWERING])
def test_another_lowering_gives_the_same_bits(lowering, tiny):
    if lowering not in available_lowerings():
        pytest.skip(f"this CPU cannot run {lowering}")
    twins = python(lowering, "-m", "pytest", "-q", Path(__file__).with_name("test_twins.py"))
    assert twins.returncode == 0, twins.stdout

    path = tiny(type="q4_0").path
    here, there = (python(name, "-c", FINGERPRINT, path) for name in (LOWERING, lowering))
    assert there.stdout.split() == [lowering, here.stdout.split()[1]], there.stderr


def test_an_unknown_lowering_is_refused():
    assert "REFENGINE_SIMD is 'mmx'" in python("mmx", "-c", "import refengine.kernels").stderr
