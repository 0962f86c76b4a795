"""Which instruction set the fast kernels are lowered to."""

import os

from numba.core import codegen, config

from refengine.errors import InvalidArgument

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw"}
_REQUIRES = {  # best first
    "avx512vnni": _AVX512 | {"avx512vnni"},
    "avx512": _AVX512,
    "avxvnni": _AVX2 | {"avxvnni"},
    "avx2": _AVX2,
    "neon": {"dotprod"},
    "portable": set(),
}


def available_lowerings() -> list[str]:
    """The lowerings that the CPU Numba compiles for can run, best first."""
    listed = config.CPU_FEATURES
    if listed is None:
        listed = codegen.get_host_cpu_features()
    features = {name[1:] for name in listed.split(",") if name.startswith("+")}
    if {"avx512vnni", "avx512vl"} <= features:  # the same instructions in another encoding
        features.add("avxvnni")
    return [name for name, needs in _REQUIRES.items() if needs <= features]


def _choose() -> str:
    available = available_lowerings()
    wanted = os.environ.get("REFENGINE_SIMD") or available[0]
    if wanted not in available:
        raise InvalidArgument(
            f"REFENGINE_SIMD is {wanted!r}, but this CPU runs only {', '.join(available)}"
        )
    return wanted


LOWERING = _choose()
