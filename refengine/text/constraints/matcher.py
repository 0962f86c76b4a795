"""Compiling llguidance's grammars into a matcher, in a way that cannot end this process.

Its compiler is native and recursive, and some of its work is exponential in the size of a schema.
So a confined child compiles each grammar first, and this process compiles only what passed there.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from refengine.errors import InvalidArgument
from refengine.system.confinement import MAX_STACK, Overrun, confined
from refengine.system.forks import fork_safe_lock

from .part import Part, blaming

MAX_SECONDS = 2

_stack_size_lock = fork_safe_lock()  # the size is one setting for the whole process


def matcher_for(kind: str, parts: list[Part], trie: Any) -> Any:
    """kind: what to blame for an error. trie: the vocabulary, as llguidance's LLTokenizer."""
    with blaming(kind):
        grammar = json.dumps({"grammars": parts})
    try:
        confined(partial(_try_out, kind, grammar), MAX_SECONDS)
    except Overrun as error:
        raise InvalidArgument(f"{kind}: too complex to compile: {error}") from None
    with ThreadPoolExecutor(1) as thread:  # the caller's own stack may be smaller than the child's
        with _stack_size_lock:
            usual = threading.stack_size(4 * MAX_STACK)
            try:
                matcher = thread.submit(_compiled, kind, grammar, trie)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def _compiled(kind: str, grammar: str, trie: Any) -> Any:
    import llguidance

    limits = llguidance.LLParserLimits(verbose_errors=False)
    with blaming(kind):
        matcher = llguidance.LLMatcher(trie, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
    return matcher


def _try_out(kind: str, grammar: str) -> None:
    _compiled(kind, grammar, _trie_of_bytes())


@cache
def _trie_of_bytes() -> Any:
    import llguidance

    return llguidance.LLTokenizer("byte")
