"""The lines that do a step, read from the installed source so that they cannot go out of date."""

import inspect
import textwrap
from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any

from refengine.drawing.panels import Source
from refengine.memory.composite import Composite
from refengine.oracle.formats.protocol import Reply
from refengine.state.format import kind_of


def source_named(name: str) -> Source:
    """As in "memory.planner:Planner.plan"."""
    return _source(resolve_name(f"refengine.{name}"))


def sources_of_step(op: str, reply: Reply, memory: Composite) -> list[Source]:
    """The method that answers it, in each kind of sub-cache that this memory has."""
    if op == "can_shift":
        return [source_named("memory.composite:Composite.can_shift")]
    if op == "decode" and reply.returns == -1:
        return [source_named("memory.planner:Planner.check")]
    is_refused = op == "seq_rm" and not reply.returns
    method = "can_remove" if is_refused else "place" if op == "decode" else op
    is_state = op in ("save", "load")
    owners = (kind_of(each.shape) if is_state else type(each) for each in memory.caches.values())
    functions = (getattr(owner, method) for owner in owners)
    return list(map(_source, dict.fromkeys(functions)))


@cache
def _source(function: Callable[..., Any]) -> Source:
    function = inspect.unwrap(function)  # a kernel's Python
    lines, first = inspect.getsourcelines(function)
    dedented = textwrap.dedent("".join(lines)).splitlines()
    return Source(function.__qualname__, function.__module__, first, dedented)
