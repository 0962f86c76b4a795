"""Upstream's Jinja engine, for recording chat templates.

It is C++ in libllama-common, which llama-cpp-python installs without its headers. So a small
program is compiled against those in upstream's source, and it speaks the protocol.
"""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from refengine.system.kept_files import folder_of_this_run

from .process import ProcessEngine
from .upstream import PACKAGE, VERSION, UpstreamError, pinned_build, plain_environment


def pinned_jinja() -> ProcessEngine:
    source = Path(os.environ.get("LLAMA_CPP_SOURCE", ""))
    if not (source / "common" / "jinja" / "runtime.h").is_file():
        raise UpstreamError(
            "to record a chat template, set LLAMA_CPP_SOURCE to the folder vendor/llama.cpp "
            f"in the source of {PACKAGE} {VERSION}"
        )
    libraries = pinned_build().folder.parent.parent / "lib"  # beside the package llama_cpp
    environment = plain_environment() | {"LD_LIBRARY_PATH": str(libraries)}
    return ProcessEngine([str(_compiled(source, libraries))], env=environment)


@cache
def _compiled(source: Path, libraries: Path) -> Path:
    if not (compiler := shutil.which("c++")):
        raise UpstreamError("to record a chat template, a C++ compiler is needed")
    program = folder_of_this_run() / "jinja"
    command = [compiler, "-std=c++17", str(Path(__file__).with_suffix(".cpp")), "-o", str(program)]
    command += [f"-I{source / 'common'}", f"-L{libraries}", "-lllama-common"]
    command += [f"-Wl,-rpath,{libraries}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        lines = done.stderr.splitlines() or ["the compiler gives no reason"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise UpstreamError(f"cannot compile against upstream's Jinja engine: {reason}")
    return program
