"""Seeing what a kernel was given, so that a page can show the engine's own numbers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from refengine.context import Context


@contextmanager
def watching(ctx: Context, kernel: Callable[..., None]) -> Iterator[list[SimpleNamespace]]:
    """Yield a list that gets each call's arguments, by name, as they are after the call.

    The context must use the "spec" kernels. A kernel writes its results into its arguments.
    """
    calls, call = [], ctx.kernels.call

    def watched(loop: Callable[..., None], *arguments: Any) -> None:
        call(loop, *arguments)
        if loop is kernel:
            named = inspect.signature(kernel).bind(*map(copy, arguments))
            calls.append(SimpleNamespace(**named.arguments))

    with patch.object(ctx.kernels, "call", watched):
        yield calls
