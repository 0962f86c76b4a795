"""A program that follows grammars, valid, damaged and huge, and prints how each one ended.

It runs under caps on memory and CPU time, on a thread with a small stack.
"""

import json
import random
import resource
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from refengine import InvalidArgument, Tokenizer
from refengine.text.constraints.constraint import constraint_from

from .grammars import TOKEN_RULES, random_grammar, source_of

PIECES = [*'"[]()<>{}|*+?!\\^-#,.\n\r\0 9é', "::=", "root", "{999}", "<[", r"\x", r"\U", "9" * 5000]


def chain(rule, n, last='"a"'):
    rules = [f"r{i} ::= " + rule.replace("@", f"r{i + 1}") for i in range(n)]
    return "\n".join(["root ::= r0", *rules, f"r{n} ::= {last}"])


def huge(n):
    """At n = 10,000 the longest are near the limit of characters."""
    return {
        "a chain": chain('"a" @', n),
        "a chain of first symbols": chain('@ "a"', n),
        "a chain of names": chain("@", n),
        "a circle": chain("@", n, "root"),
        "doubling": chain("@ @", n),
        "doubling nothing": chain("@ @", n, '""'),
        "doubling choices": chain('@"a"|@', n // 2),
        "nested": "root ::= " + "(" * 256 + '"a"' + ")+" * 256,
        "nested too deep": "root ::= " + "(" * 10 * n + '"a"' + ")" * 10 * n,
        "counts of counts": "root ::= [ab]" + "{2,9}" * n,
        "stars of stars": "root ::= [ab]" + "*" * n,
        "a large count": "root ::= [ab]{0,99999999999}",
        "optional": "root ::= " + '"a"? ' * n,
        "a long string": 'root ::= "' + "a" * 25 * n + '"',
        "many words": "root ::= (" + "|".join(f'"a{i:b}"' for i in range(n)) + ")+",
        "a large class": "root ::= [" + "".join(chr(0x4E00 + 2 * i) for i in range(n)) + "]*",
        "many tokens": "root ::= (" + "|".join(f"!<[{i}]>" for i in range(n)) + ")*",
        "every bracketing": "root ::= root root | root root root | .",
    }


def damaged(source, rng):
    for _ in range(rng.choice([0, 1, 1, 3])):
        at = rng.randrange(len(source) + 1)
        source = source[:at] + rng.choice(["", *PIECES]) + source[at + rng.choice([0, 1, 5]) :]
    return source


def outcome(tokenizer, source, rng):
    constraint = None
    try:
        constraint = constraint_from(tokenizer, None, None, source)
        for _ in range(4):
            if ids := np.flatnonzero(constraint.allowed()[1:]).tolist():  # token 0 ends a text
                constraint.accept(1 + rng.choice(ids))
    except InvalidArgument as error:
        if "too ambiguous" in str(error):
            return "too ambiguous"
        assert not constraint, source  # nothing else may fail in the middle of a text
        return "refused"
    return "followed"


def outcomes(tokenizer, n_seeds, size):
    counts = Counter()
    for rng in map(random.Random, range(n_seeds)):
        source = source_of(random_grammar(rng, TOKEN_RULES), rng)
        counts[outcome(tokenizer, damaged(source, rng), rng)] += 1
    return counts, {k: outcome(tokenizer, v, random.Random(0)) for k, v in huge(size).items()}


if __name__ == "__main__":
    path, *numbers = sys.argv[1:]
    n_seeds, size, seconds = map(int, numbers)
    n_pages = int(Path("/proc/self/statm").read_text().split()[0])
    memory = n_pages * resource.getpagesize() + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    threading.stack_size(2**18)
    with ThreadPoolExecutor(1) as thread:
        print(json.dumps(thread.submit(outcomes, Tokenizer.load(path), n_seeds, size).result()))
