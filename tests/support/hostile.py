"""Schemas, expressions and templates that try to end or hang the process.

As a program, `python hostile.py SEED COUNT [SECONDS]` feeds them to the engine on a thread with a
small stack, under a cap on memory and CPU time. SECONDS shortens the engine's own limits of time.
"""

import collections
import json
import random
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from refengine import Error
from refengine.text.chat import template
from refengine.text.constraints import matcher
from refengine.text.constraints.expression import regex_part
from refengine.text.constraints.json_schema import json_part

SIZES = [1, 2, 3, 8, 20, 40, 60, 120, 300, 1000, 1900, 3000, 9000]
NUMBERS = [0, 1, 7, 1000, 10**5, 10**7, 10**9, 2**31, 2**32 + 1, 2**63, 10**30]

# Ways to put one schema inside another. Those that use it twice double the work at each level.
WRAPPERS = [
    lambda s: s,
    lambda s: {"type": "object", "properties": {"a": s}, "required": ["a"]},
    lambda s: {"type": "object", "properties": {"a": s, "b": s}, "required": ["a", "b"]},
    lambda s: {"additionalProperties": s},
    lambda s: {"patternProperties": {"^a": s}, "properties": {"ab": s}},
    lambda s: {"type": "array", "items": s, "minItems": 1000},
    lambda s: {"items": [s], "additionalItems": s},
    lambda s: {"prefixItems": [s, s]},
    lambda s: {"allOf": [s, s]},
    lambda s: {"anyOf": [s, s], "minLength": 1},
    lambda s: {"oneOf": [s, {"type": "null"}]},
    lambda s: {"properties": {"a": s | {"type": "object"}, "b": s | {"type": "object"}}},
]
# For a number: the $ref, the definition's name, and what the definition must say of itself.
SPELLINGS = [
    lambda i: (f"#/$defs/{i}", f"{i}", {}),
    lambda i: (f"#/%24defs/a~1~0%20{i}", f"a/~ {i}", {}),
    lambda i: (f"#a{i}", f"{i}", {"$anchor": f"a{i}"}),
    lambda i: (f"urn:a:{i}", f"{i}", {"$id": f"urn:a:{i}"}),
    lambda i: (f"d{i}.json", f"{i}", {"$id": f"d{i}.json"}),
]


def chain(n, wrap=WRAPPERS[0], spell=SPELLINGS[0], last=None):
    """n definitions, of which each refers to the next."""
    definitions = {}
    for i in range(n + 1):
        _, name, says = spell(i)
        inner = wrap({"$ref": spell(i + 1)[0]}) if i < n else last or {"const": 1}
        definitions[name] = inner | says
    return {"$ref": spell(0)[0], "$defs": definitions}


def schema(rng):
    n, number, wrap = rng.choice(SIZES), rng.choice(NUMBERS), rng.choice(WRAPPERS)
    spell, combine = rng.choice(SPELLINGS), rng.choice(["allOf", "anyOf", "oneOf"])
    counted = rng.choice(["Items", "Length", "Properties"])
    bound = rng.choice(["minimum", "exclusiveMaximum", "multipleOf", "const"])
    leaves = [
        lambda: {"pattern": expression(rng), "type": "string", "minLength": rng.choice([0, n])},
        lambda: {rng.choice(["min", "max"]) + counted: number, "items": {"const": 1}},
        lambda: {bound: rng.choice([number, -number, 1 / (number + 1), 1e-300, 1e300, "é" * 99])},
        lambda: {"type": "integer", "multipleOf": 11 * n * n + 1, "minimum": n, "maximum": number},
        lambda: {"properties": {f"p{i}": {} for i in range(n)}},
        lambda: {"required": [f"p{i}" for i in range(n)], "type": "object"},
        lambda: {
            "properties": {f"p{i}": {} for i in range(n)},
            "additionalProperties": False,
            "minProperties": 1,
        },
        lambda: {"patternProperties": {f"^p{i}$": {} for i in range(n)}},
        lambda: {combine: [{"pattern": f"a{i}"} for i in range(n)]},
        lambda: {combine: [{"anyOf": [{"required": [f"{i}"]}, {"const": i}]} for i in range(n)]},
        lambda: {"enum": ["a" * (i % 300) + str(i) for i in range(n)]},
        lambda: {"x-guidance": {"whitespace_pattern": expression(rng)}},
        lambda: {rng.choice(["type", "items", "allOf", "$ref", "format", "$id", "required"]): [[]]},
    ]
    leaf = rng.choice(leaves)()
    if (
        rng.random() < 0.3
    ):  # after a choice, the work falls on a later token and not on the compiler
        leaf = {"type": "array", "prefixItems": [{"type": "boolean"}, leaf], "minItems": 2}
    if rng.random() < 0.1:
        opening, closing = rng.choice([('{"items":', "}"), ('{"allOf":[', "]}"), ("[", "]")])
        return rng.choice(["%s", '{"const":%s}']) % (opening * n + "{}" + closing * n)
    if rng.random() < 0.5:
        return leaf
    last = rng.choice([leaf, None, {"$ref": spell(0)[0]}, wrap({"$ref": spell(0)[0]})])
    return chain(rng.choice(SIZES), wrap, spell, last)


def expression(rng):
    n, number = rng.choice(SIZES), rng.choice(NUMBERS)
    atom = rng.choice(["a", ".", r"\w", "[ab]", "(a|)", "(a|b)", r"(?i:[\x00-\U0010ffff])", r"\pL"])
    repeat = rng.choice(["", "?", "*", "+", f"{{{number}}}", f"{{0,{number}}}", f"{{2,{n + 2}}}"])
    shapes = [
        lambda: (atom + repeat) * n,
        lambda: "(" * n + atom + f"){repeat}" * n,
        lambda: "(a|" * n + atom + f"){repeat}b" * n,
        lambda: f"({atom}{repeat}){{{number}}}",
        lambda: f"{atom}*a{atom}{{{n}}}",
        lambda: "|".join(f"{atom}{i}" for i in range(n)),
        lambda: "".join(rng.choices([*"()[]{}|*+?^$\\-,/1a\n", "(?", "[^"], k=n)),
        lambda: rng.choice(["[", "{1", "(?P<", r"\p{", "[[:"]) * n * 25,
    ]
    return rng.choice(["", "[xy]", "[xy]{5}"]) + rng.choice(shapes)()


GROWING = """
x ~ x; x + x; [x, x]; {1: x, 2: x}; x * N; x ** N; x * x; x|center(N); x|string|indent(N, true);
x|replace("", x); range(999)|join(x); "%Ns"|format(x); "%Ns" % x; "%*s" % (N, x); x.zfill(N);
x|batch(N, x)|list; x|slice(N)|list; x.ljust(N); "{:N}".format(x); "\t".expandtabs(N); lipsum(N);
[[x]]|tojson(indent=N); strftime_now("%NY" * 9999); x|round(N, "ceil"); x.to_bytes(N, "big");
x|wordwrap(1, wrapstring=x); x.translate({97: x}); x|pprint; [x|list, x|list]|sum(start=[]);
x|map("center", N)|list; f(x); g(40); x.strip(x)
"""


def template_source(rng):
    n, number = rng.choice(SIZES), rng.choice(NUMBERS)
    step = rng.choice(GROWING.split(";")).strip().replace("N", str(number))
    start = rng.choice(['"aa a"', "9", "[1]"])
    macros = "{% macro f(x) %}{{ f(x ~ x) }}{% endmacro %}"
    macros += "{% macro g(n) %}{{ g(n - 1) ~ g(n - 1) if n }}{% endmacro %}"
    loop = "{% set s = namespace(x=START) %}{% for _ in range(COUNT) %}{% set x = s.x %}"
    loop += "{% set s.x = STEP %}{% endfor %}{{ s.x }}"
    opening, closing = rng.choice(
        [
            ("(", ")"),
            ("[", "]"),
            ("-", ""),
            ("", "|e"),
            ("", "+x"),
            ("", ".a"),
            ("x if x else ", ""),
        ]
    )
    block = rng.choice(["if x", "for x in 'ab'", "with", "filter upper", "macro f()", "set x"])
    shapes = [
        macros + loop.replace("START", start).replace("COUNT", str(n)).replace("STEP", step),
        macros + "{% set x = " + start + " %}{{ " + step + " }}",
        macros + "{{ " + step.replace("x", start) + " }}",  # which Jinja computes as it compiles
        "{{ " + opening * n + "x" + closing * n + " }}",
        f"{{% {block} %}}" * n + "a" + f"{{% end{block.split()[0]} %}}" * n,
        "{% if x %}" + "{% elif x %}" * n + "{% endif %}",
    ]
    return rng.choices(shapes, weights=[4, 2, 2, 2, 2, 1])[0]


def follow(part, rng, trie):
    """Write forty tokens under a constraint."""
    following = matcher.compiled("it", matcher.tried_grammar("it", [part]), trie)
    for _ in range(40):
        if allowed := [id for id, bias in enumerate(following.compute_logit_bias()) if bias]:
            following.consume_token(rng.choice(allowed))
    if following.is_error():
        raise Error(following.get_error())


def fuzz(seed, count):
    import llguidance

    trie = llguidance.LLTokenizer("byte")
    tries = {
        "schema": lambda rng: follow(json_part("it", schema(rng), rng.random() < 0.3), rng, trie),
        "expression": lambda rng: follow(regex_part(expression(rng)), rng, trie),
        "template": lambda rng: template.Template(template_source(rng)).render([]),
    }
    outcomes, slowest = collections.Counter(), (0, "")
    for i in range(count):
        kind = list(tries)[i % 3]
        print(case := f"{kind} {seed} {i}", file=sys.stderr, flush=True)
        start = time.process_time()
        try:
            tries[kind](random.Random(case))
            outcomes[f"{kind} served"] += 1
        except Error:
            outcomes[f"{kind} refused"] += 1
        slowest = max(slowest, (time.process_time() - start, case))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return {"outcomes": outcomes, "slowest": slowest, "megabytes": megabytes}


if __name__ == "__main__":
    seed, count = map(int, sys.argv[1:3])
    if sys.argv[3:]:
        matcher.MAX_SECONDS = template.MAX_SECONDS = float(sys.argv[3])
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    resource.setrlimit(resource.RLIMIT_CPU, (30 + count // 4, 30 + count // 4))
    threading.stack_size(2**18)
    with ThreadPoolExecutor(1) as thread:
        print(json.dumps(thread.submit(fuzz, seed, count).result()))
