"""Seeded random grammars, what they mean by definition, and what upstream makes of them.

A tree is a str (a string), a `Class`, a `Raw` symbol, an int (a rule), a list (a sequence), a
`Choice` or a `Repeat`. A grammar is a list of trees, of which the first is root.
"""

import os
import resource
import signal
from functools import cache
from typing import NamedTuple

import numpy as np

from refengine.bench.upstream_runner import pinned_binding
from refengine.vocab.byte_bpe import BYTE_OF

from .vocabularies import write_vocabulary

LETTERS = "ab\né東"
SYMBOL_OF = {byte: symbol for symbol, byte in BYTE_OF.items()}


class Class(NamedTuple):
    text: str
    letters: str  # those of LETTERS that it matches


class Raw(NamedTuple):
    text: str


class Choice(NamedTuple):
    trees: list


class Repeat(NamedTuple):
    tree: object
    least: int
    most: int | None


CLASSES = [
    Class("[ab]", "ab"),
    Class("[a-z]", "ab"),
    Class("[^a]", "b\né東"),
    Class(r"[^\n\x62]", "aé東"),
    Class("[^é]", "ab\n東"),
    Class(r"[\u00e0-\U00010000]", "é東"),
    Class(r"[-b\]\-]", "b"),
    Class("[z-a東a-]", "a東"),
    Class(".", LETTERS),
]
TOKEN_RULES = [Raw(each) for each in "<think> </think> !</think> <[3]> <[4,6-8]> !<[1-5]>".split()]

# Whole texts for upstream's own grammars, which lead where a random walk seldom does.
TEXTS = {
    "arithmetic": ["1+2=3\n", "(x1 *2)=y \n\n"],
    "c": ["int f(char c){/* a*b */if(c<=1){return g(-c, 2);}intx = 1;}"],
    "chess": ["1. e4 Nf6\n2. exd8=Q+ O-O-O\n"],
    "english": ["Well, it's 5\no'clock."],
    "japanese": ["東京は、ハレ です"],
    "json": ['{"a": [-1.5e3, {}, "é\\u00e9"],\n  "b":null} '],
    "json_arr": ['[\n{"a": [1, 2]},\n true]'],
    "list": ["- one\n- 二\n"],
}


def write_small_vocabulary(path):
    """Every byte and pair of letters, tokens that cut a character, and two that are special."""
    texts = [(a + b).encode() for a in LETTERS for b in LETTERS] + ["é".encode(), "東".encode()]
    texts += [b"a\xc3", b"\xa9a", b"\xe6\x9d", b"\x9d\xb1", b"\xb1\xc3", b"ing", b"sing", b"aaa"]
    tokens = ["<think>", "</think>", *("".join(map(SYMBOL_OF.get, text)) for text in texts)]
    kinds = [3, 4, 3] + [1] * (len(texts) + 256)  # </think> is a control token
    return write_vocabulary(path, tokens, {"token_type": kinds})


def random_grammar(rng, extras=()):
    n_rules = rng.randint(1, 4)

    def symbol(depth):
        kind = rng.random()
        if kind < 0.3:
            return "".join(rng.choices(LETTERS, [5, 4, 1, 1, 1], k=rng.choice([1, 1, 2, 3])))
        if kind < 0.5 or depth > 2:
            return rng.choice([*CLASSES, *extras])
        if kind < 0.62:  # mostly behind a letter, since upstream refuses left recursion
            rule = rng.randrange(n_rules)
            return rule if rng.random() < 0.3 else Choice([[rng.choice(LETTERS), rule]])
        if kind < 0.75:
            return choice(depth + 1)
        least = rng.choice([0, 0, 1, 2])
        return Repeat(symbol(depth + 1), least, rng.choice([None, least or 1, least + 2]))

    def choice(depth):
        lengths = rng.choices([0, 1, 2, 3], [1, 6, 7, 4], k=rng.choice([1, 1, 2, 2, 3, 4]))
        return Choice([[symbol(depth) for _ in range(length)] for length in lengths])

    return [choice(0) for _ in range(n_rules)]


def source_of(grammar, rng):
    """In one of the many ways to write it."""

    def name(rule):
        return f"Rule-{rule}" if rule else "root"

    def letter(each):
        escapes = [rf"\u{ord(each):04X}", rf"\U{ord(each):08x}"]
        return rng.choice([each, each.replace("\n", r"\n"), *escapes])

    def alternatives(trees, spaces):
        texts = [rng.choice(spaces).join(map(written, each)) for each in trees]
        texts[-1] = texts[-1] or '""'  # or the next line would belong to this rule
        return rng.choice(["|", " | ", " | # or\n\t"]).join(texts)

    def written(tree):
        match tree:
            case str():
                return '"' + "".join(map(letter, tree)) + '"'
            case int():
                return name(tree)
            case Choice(trees):
                return "(" + alternatives(trees, [" ", "\n  ", " # and\r\n"]) + ")"
            case Repeat(inner, least, most):
                short = {(0, None): "*", (1, None): "+", (0, 1): " ?", (most, most): f"{{{most}}}"}
                ways = [f"{{ {least} , {'' if most is None else most} }}", short.get((least, most))]
                return written(inner) + (rng.choice(ways) or ways[0])
        return tree.text

    rules = [f"{name(i)} ::= {alternatives(t.trees, [' ', chr(9)])}" for i, t in enumerate(grammar)]
    rng.shuffle(rules)
    return rng.choice(["\n", "\r\n", " # a comment\n\n"]).join(rules) + rng.choice(["", "\n"])


def language_of(grammar, longest):
    """All its texts over LETTERS up to this length, and all that a text may start with."""
    known = [(set(), {""}) for _ in grammar]

    def joined(firsts, seconds):
        fitting = [[each for each in seconds if len(each) <= n] for n in range(longest + 1)]
        return {a + b for a in firsts for b in fitting[longest - len(a)]}

    def sequence(meanings):
        whole, starts = {""}, {""}
        for next_whole, next_starts in meanings:
            whole, starts = joined(whole, next_whole), starts | joined(whole, next_starts)
        return whole, starts

    def either(meanings):
        return tuple(set().union(*sets) for sets in zip(*meanings, strict=True))

    def meaning(tree):
        match tree:
            case str():
                return sequence(({each}, {each}) for each in tree)
            case int():
                return known[tree]
            case list():
                return sequence(map(meaning, tree))
            case Class(_, letters):
                return set(letters), set(letters)
            case Choice(trees):
                return either(map(meaning, trees))
            case Repeat(inner, least, most):
                once, most = meaning(inner), max(least, longest) if most is None else most
                return either(sequence([once] * n) for n in range(least, most + 1))

    while (more := [meaning(tree) for tree in grammar]) != known:
        known = more
    return known[0]


@cache
def _vocabulary(path):
    c = pinned_binding().c
    params = c.llama_model_default_params()
    params.vocab_only = True
    return c.llama_model_get_vocab(c.llama_model_load_from_file(os.fsencode(path), params))


def upstreams_masks(path, source, walks, seconds):
    """In upstream's process. For each list of tokens, what it allows before each and at the end.

    A list stops at a token that it does not allow. If it refuses the grammar, this gives its
    reason. On some grammars it would fill the memory, so limits end the process.
    """
    c, ffi, vocab = pinned_binding().c, pinned_binding().ffi, _vocabulary(path)
    resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        if not (start := c.llama_sampler_init_grammar(vocab, source.encode(), b"root")):
            return pinned_binding().errors[-1]
        rows = np.zeros(c.llama_vocab_n_tokens(vocab), "i4,f4,f4")  # id, logit, probability
        rows["f0"] = range(len(rows))
        fields = {"data": ffi.from_buffer("llama_token_data[]", rows), "size": len(rows)}
        results = []
        for walk in walks:
            sampler, masks = c.llama_sampler_clone(start), []
            for token in [*walk, None]:
                rows["f1"] = 0
                c.llama_sampler_apply(sampler, ffi.new("llama_token_data_array *", fields))
                masks.append(rows["f1"] == 0)
                if token is None or not masks[-1][token]:
                    break
                c.llama_sampler_accept(sampler, token)
            c.llama_sampler_free(sampler)
            results.append(masks)
        c.llama_sampler_free(start)
        return results
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
