"""The pinned upstream: the library inside llama-cpp-python. It runs only in a child process."""

import importlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from refengine.errors import Error
from refengine.oracle.formats.arithmetic import UPSTREAM, Arithmetic

from .library.builds import Build, find_build
from .library.launch import Launch
from .process import ProcessEngine

PACKAGE, VERSION, COMMIT = "llama-cpp-python", "0.3.38", "f5e6915c2"


class UpstreamError(Error):
    """Upstream is not installed, or did not survive a request."""


def why_unavailable() -> str | None:
    try:
        installed = importlib.metadata.version(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        installed = "none"
    if installed == VERSION:
        return None
    return f"upstream is needed: pip install {PACKAGE}=={VERSION} (installed: {installed})"


def pinned_build() -> Build:
    if reason := why_unavailable():
        raise UpstreamError(reason)
    spec = importlib.util.find_spec("llama_cpp")
    assert spec and spec.origin
    return find_build(Path(spec.origin).parent)


def plain_environment() -> dict[str, str]:
    """Without the variables that change upstream's answers."""
    return {name: v for name, v in os.environ.items() if not name.startswith(("LLAMA_", "GGML_"))}


def pinned_engine(
    timeout: float = 60,
    n_threads: int = 1,
    arithmetic: Arithmetic = UPSTREAM,
    launch: Launch | None = None,
) -> ProcessEngine:
    """Upstream behind the protocol, to answer a golden's questions."""
    command = pinned_build().command(launch)
    return ProcessEngine(command, timeout, n_threads, plain_environment(), arithmetic)


class Upstream:
    """For work that is not a golden's question, such as a benchmark."""

    def __init__(self) -> None:
        pinned_build()
        self._process = _start()

    def __enter__(self) -> "Upstream":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.shutdown(cancel_futures=True)

    def call(self, function: str, *arguments: Any) -> Any:
        """Call "module:function" in the child. Naming it keeps its imports out of this process."""
        try:
            return self._process.submit(_call, function, arguments).result()
        except BrokenProcessPool:
            self._process = _start()
            raise UpstreamError("upstream aborted on this input") from None


def _start() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare)


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # die quietly; the parent reports Ctrl-C
    for name in os.environ.keys() - plain_environment().keys():
        del os.environ[name]
    os.environ["GGML_NO_BACKTRACE"] = "1"
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A pool's worker outlives a parent that was killed, and would keep its models in memory."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _call(function: str, arguments: tuple[Any, ...]) -> Any:
    module, name = function.split(":")
    return getattr(importlib.import_module(module), name)(*arguments)
