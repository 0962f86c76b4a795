"""Compiling llguidance's grammars into a matcher, in a way that cannot end this process.

Its compiler is native and recursive, and some of the work is exponential in the size of a schema.
So a confined child writes and compiles each grammar, and this process compiles what passed there.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from refengine.errors import InvalidArgument
from refengine.system.cancellation import check_cancelled
from refengine.system.confinement import MAX_STACK, Overrun, confined
from refengine.system.forks import fork_safe_lock

from .json_grammar import json_grammar
from .lark import new_matcher, trie_of_bytes
from .part import Part, blaming

MAX_SECONDS = 2

_stack_size_lock = fork_safe_lock()  # the size is one setting for the whole process


def tried_grammar(kind: str, parts: list[Part]) -> str:
    """kind: what to blame for an error."""
    try:
        return confined(partial(_try_out, kind, parts), MAX_SECONDS)
    except Overrun as error:
        raise InvalidArgument(f"{kind}: too complex to compile: {error}") from None


def compiled(kind: str, grammar: str, trie: Any) -> Any:
    """grammar: one that has been tried. trie: the vocabulary, as llguidance's LLTokenizer."""
    check_cancelled()
    with ThreadPoolExecutor(1) as thread:  # the caller's own stack may be smaller than the child's
        with _stack_size_lock:
            usual = threading.stack_size(4 * MAX_STACK)
            try:
                matcher = thread.submit(new_matcher, grammar, trie)
            finally:
                threading.stack_size(usual)
        with blaming(kind):
            return matcher.result()


def _try_out(kind: str, parts: list[Part]) -> str:
    with blaming(kind):
        for part in parts:
            if "schema" in part:
                part["lark_grammar"] = json_grammar(part.pop("schema"))
        grammar = json.dumps({"grammars": parts})
        # The first mask follows any text that is forced, with all the fuel that compiling has left.
        (matcher := new_matcher(grammar, trie_of_bytes())).compute_bitmask()
        if "lexer error" in matcher.get_error():
            raise ValueError(f"too complex: {matcher.get_error()}")
    return grammar
