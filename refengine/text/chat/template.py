"""A chat template: the Jinja program, kept in the GGUF, that lays messages out as text.

It comes with the model, so it is not trusted. Jinja's sandbox limits what it can reach, but not
what it can use up: `"a".center(10**12)` is one step. So it is compiled and run in a confined child.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, NoReturn, TypeVar

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from refengine.errors import InvalidArgument, ModelError
from refengine.system.confinement import Overrun, confined

MAX_SOURCE = 2**19  # characters
MAX_DEPTH = 100  # of blocks and expressions in one another
MAX_CHARACTERS = 2**25  # that it writes
MAX_LINES = 10**6  # of Python that it runs, for fewer than 100 messages and tools
MAX_SECONDS = 10  # of CPU time; three times as many for a longer conversation

T = TypeVar("T")


class Refused(InvalidArgument):
    """The template called raise_exception."""


class Runaway(ModelError):
    """The template used up its time or its memory."""


class Template:
    def __init__(self, source: str, **special_tokens: str) -> None:
        if len(source) > MAX_SOURCE:
            raise ModelError(f"the chat template is over the limit of {MAX_SOURCE} characters")
        self._source, self._special_tokens = source, special_tokens
        _in_child(partial(_check, source), MAX_SECONDS)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """The conversation as text.

        tools: those that the model may call, in OpenAI's form.
        add_generation_prompt: go on to where the assistant's next words go.
        arguments: further variables that this template reads, such as `enable_thinking`.
        """
        variables = {**self._special_tokens, **(arguments or {})}
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        if tools:  # otherwise it is undefined, as in upstream
            variables["tools"] = tools
        is_long = len(messages) + len(tools or ()) >= 100  # some templates take quadratic time
        call = partial(_rendered, self._source, variables, counts_lines=not is_long)
        return _in_child(call, MAX_SECONDS * (3 if is_long else 1))


def _in_child(call: Callable[[], T], seconds: float) -> T:
    try:
        return confined(call, seconds)
    except Overrun as error:
        raise Runaway(f"the chat template failed: {error}") from None


# The rest runs in the child.


def strftime_at(when: time.struct_time, format: str) -> str:
    """A template's `strftime_now`, for a clock that stands still."""
    return time.strftime(format, when)


def _check(source: str) -> None:
    with _blamed():
        _compiled(source)


def _rendered(source: str, variables: dict[str, Any], counts_lines: bool) -> str:
    parts, size = [], 0
    with _blamed():
        template = _compiled(source)
        with _counting_lines() if counts_lines else nullcontext():
            for part in template.generate(variables):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHARACTERS:
                    raise OverflowError(f"it wrote over {MAX_CHARACTERS} characters")
    return "".join(parts)


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    # The settings and helpers are those of transformers, which templates are written for. But as in
    # llama.cpp a template may change a list, as Kimi K2's does. It has only a copy of the data.
    sandbox = SandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
        undefined=_Undefined,
    )
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    sandbox.filters["safe"] = str  # Jinja's would have any text added to it escaped as HTML
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    source = re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", r"\1\2with\3", source)  # a marker
    tree = sandbox.parse(source)
    level = list(tree.iter_child_nodes())
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in node.iter_child_nodes()]
    if level:
        raise OverflowError(f"it is nested more than {MAX_DEPTH} deep")
    return sandbox.from_string(tree)


class _Undefined(jinja2.Undefined):
    """As in llama.cpp, it can be added to a text, and adds nothing."""

    def __add__(self, other: Any) -> Any:
        return other if isinstance(other, str) else self._fail_with_undefined_error()

    __radd__ = __add__


def _refuse(message: str) -> NoReturn:
    raise Refused(f"the chat template refuses these messages: {message!s:.2000}")


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except (Refused, MemoryError):
        raise
    except RecursionError:
        raise ModelError("the chat template failed: it is nested too deep for Python") from None
    except Exception as error:  # it is a program, so it can raise anything
        cause = str(error)[:2000] or type(error).__name__
        raise ModelError(f"the chat template failed: {cause}") from None


@contextmanager
def _counting_lines() -> Iterator[None]:
    """This stops an endless loop long before the clock would."""
    budget = iter(range(MAX_LINES))

    def count(*_: Any) -> Any:
        if next(budget, None) is None:
            raise TimeoutError("it runs for too long")
        return count

    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(None)
