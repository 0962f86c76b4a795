"""A chat template: the Jinja program, kept in the GGUF, that lays messages out as text.

It comes with the model, so it is not trusted. It runs in Jinja's sandbox, with limits on its work.
"""

import json
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from jinja2 import Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from refengine.errors import InvalidArgument, ModelError

MAX_CHARACTERS = 2**25  # that it writes
MAX_LINES = 10**6  # of Python that it runs; a long conversation is allowed more


class Refused(InvalidArgument):
    """The template called raise_exception."""


class Template:
    def __init__(self, source: str, **special_tokens: str) -> None:
        # The settings and helpers are those of transformers, which templates are written for.
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.undefined = _Undefined
        sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
        sandbox.globals |= special_tokens
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        source = re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", r"\1\2with\3", source)  # a marker
        with _blamed():
            self._template = sandbox.from_string(source)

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
        variables = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        if tools:  # otherwise it is undefined, as in upstream
            variables["tools"] = tools
        parts, size = [], 0
        n_items = len(messages) + len(tools or ())
        with _blamed(), _limited(MAX_LINES * (1 + n_items // 100) ** 2):
            for part in self._template.generate({**(arguments or {}), **variables}):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHARACTERS:
                    raise OverflowError(f"it wrote over {MAX_CHARACTERS} characters")
        return "".join(parts)


class _Undefined(Undefined):
    """As in llama.cpp, it can be added to a text, and adds nothing."""

    def __add__(self, other: Any) -> Any:
        return other if isinstance(other, str) else self._fail_with_undefined_error()

    __radd__ = __add__


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})  # which can fill the memory in one step

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        a, b = (len(x) if hasattr(x, "__len__") else abs(x) for x in (left, right))
        if a * b > MAX_CHARACTERS or (operator == "**" and b > 64):
            raise OverflowError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise Refused(f"the chat template refuses these messages: {message}")


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except InvalidArgument:
        raise
    except Exception as error:  # it is a program, so it can raise anything
        raise ModelError(f"the chat template failed: {error or type(error).__name__}") from None


@contextmanager
def _limited(n_lines: int) -> Iterator[None]:
    budget, previous = iter(range(n_lines)), sys.gettrace()

    def count(*_: Any) -> Any:
        if next(budget, None) is None:
            raise TimeoutError("it runs for too long")
        return count

    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(previous)
