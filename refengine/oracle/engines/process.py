"""An engine in a child process. If it dies or hangs, the next request gets a new one."""

import os
import selectors
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from typing import IO, Any

from pydantic_core import from_json

from refengine.errors import InvalidArgument
from refengine.oracle.formats.arithmetic import Arithmetic
from refengine.oracle.formats.protocol import Capabilities, EngineError, Hello, Reply, parse_reply

MAX_REPLY_BYTES = 1 << 30


class Hung(EngineError):
    pass


class Died(EngineError):
    pass


class ProcessEngine:
    def __init__(
        self,
        command: list[str],
        timeout: float = 60,
        n_threads: int = 1,
        env: dict[str, str] | None = None,
        arithmetic: Arithmetic | None = None,
    ) -> None:
        """`arithmetic` is the user's word, which outranks the engine's own."""
        self._arithmetic = arithmetic or Arithmetic()
        self.command, self.timeout, self.n_threads, self.env = command, timeout, n_threads, env
        self._child: subprocess.Popen[bytes] | None = None
        self._capabilities: Capabilities | None = None
        self._errors: IO[bytes]

    def __enter__(self) -> "ProcessEngine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def capabilities(self) -> Capabilities:
        return self._capabilities or self._start()

    def ask(self, request: Any) -> Reply:
        if self._child is None:
            self._start()
        reply: Reply = parse_reply(self._exchange(request), Reply)
        return reply

    def close(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # and whatever a wrapper script started
            with child, self._errors:
                pass

    def _start(self) -> Capabilities:
        self._errors = tempfile.TemporaryFile()
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        try:
            self._child = subprocess.Popen(
                self.command, bufsize=0, env=self.env, start_new_session=True, **pipes
            )
        except OSError as error:
            self._errors.close()
            raise InvalidArgument(f"cannot run {self.command[0]}: {error.strerror}") from None
        capabilities: Capabilities = parse_reply(self._exchange(Hello()), Capabilities)
        capabilities.arithmetic = capabilities.arithmetic.overridden_by(self._arithmetic)
        self._capabilities = capabilities
        return capabilities

    def _exchange(self, request: Any) -> Any:
        try:
            line = self._round_trip(request.model_dump_json(exclude={"expect"}).encode() + b"\n")
            try:
                return from_json(line)  # ten times as quick as `json` on a real model's logits
            except ValueError:
                raise EngineError(
                    f"it printed {line[:80]!r}, which is not one line of JSON; logs go to stderr"
                ) from None
        except BaseException:  # we no longer know which request it is answering
            self.close()
            raise

    def _round_trip(self, line: bytes) -> bytes:
        assert self._child and self._child.stdin and self._child.stdout
        to_child, from_child = self._child.stdin.fileno(), self._child.stdout.fileno()
        os.set_blocking(to_child, False)
        unsent, received, deadline = memoryview(line), bytearray(), time.monotonic() + self.timeout
        with selectors.DefaultSelector() as selector:
            selector.register(to_child, selectors.EVENT_WRITE)
            selector.register(from_child, selectors.EVENT_READ)
            while (left := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(min(left, 3600)):
                    if key.fd == to_child:
                        try:
                            unsent = unsent[os.write(to_child, unsent) :]
                        except BrokenPipeError:
                            raise self._died() from None
                        if not unsent:
                            selector.unregister(to_child)
                        continue
                    if not (chunk := os.read(from_child, 1 << 20)):
                        raise self._died()
                    received += chunk
                    if b"\n" in chunk:
                        return bytes(received)
                    if len(received) > MAX_REPLY_BYTES:
                        raise EngineError(f"its reply is over {MAX_REPLY_BYTES >> 20} MB")
        raise Hung(f"it did not answer within {self.timeout:g} s (does it flush its output?)")

    def _died(self) -> EngineError:
        assert self._child
        try:
            code = self._child.wait(timeout=2)
            how = f"exited with {code}" if code >= 0 else f"was killed ({signal.strsignal(-code)})"
        except subprocess.TimeoutExpired:
            how = "closed its output"
        self._errors.seek(max(0, os.fstat(self._errors.fileno()).st_size - 4096))
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return Died(f"it {how}" + (f", after printing: {lines[-1][-300:]}" if lines else ""))
