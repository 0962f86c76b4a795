"""Which instruction set the fast kernels are lowered to."""

import os
import platform

from llvmlite import binding
from numba import config

from refengine.errors import InvalidArgument

from .numba_internals import host_cpu_features

ARM = "aarch64", "arm64"  # as Linux and macOS name it
CPU_NAME = config.CPU_NAME or binding.get_host_cpu_name()  # the one that Numba compiles for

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
_SUM_OF_SQUARES = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @sum_of_squares(<16 x i8> %bytes) {
  %wide = sext <16 x i8> %bytes to <16 x i32>
  %squares = mul <16 x i32> %wide, %wide
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %squares)
  ret i32 %sum
}
"""


def available_lowerings() -> list[str]:
    """The lowerings that the CPU Numba compiles for can run, best first."""
    listed = config.CPU_FEATURES
    if listed is None:
        listed = host_cpu_features()
    features = {name[1:] for name in listed.split(",") if name.startswith("+")}
    if {"avx512vnni", "avx512vl"} <= features:  # the same instructions in another encoding
        features.add("avxvnni")
    if platform.machine() in ARM and _has_dot_product(listed):
        features.add("dotprod")
    return [name for name, needs in _REQUIRES.items() if needs <= features]


def _has_dot_product(features: str) -> bool:
    """On Arm, LLVM lists few features and goes by the CPU's name. So see what code it writes."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(CPU_NAME, features)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_SUM_OF_SQUARES))


def _choose() -> str:
    available = available_lowerings()
    wanted = os.environ.get("REFENGINE_SIMD") or available[0]
    if wanted not in available:
        raise InvalidArgument(
            f"REFENGINE_SIMD is {wanted!r}, but this CPU runs only {', '.join(available)}"
        )
    return wanted


LOWERING = _choose()
