"""Reading a grammar in llama.cpp's GBNF.

Each rule becomes a graph, whose edges are symbols and whose paths are the rule's alternatives.
Groups and repetitions become rules without a name. Nothing here recurses, so no grammar can use
up the stack.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NoReturn

from refengine.system.cancellation import check_cancelled

from .part import blaming, checked_text

MAX_DEPTH = 256  # of groups in one another, as in llama.cpp
MAX_SYMBOLS = 300_000  # where x{m,n} counts as n

# A set of numbers: where its first run starts, where that stops, where the second starts, ...
Bounds = tuple[int, ...]

_N_CODE_POINTS = 0x110000
_NEVER_WRITTEN = [range(1), range(0xD800, 0xE000)]  # U+0000, as in llama.cpp, and the surrogates

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*+)*+")
_SPACE_OR_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*+)*+")
_NAME = re.compile(r"[\w-]+", re.ASCII)
_COUNT = re.compile(r"[0-9]+")
_HEX = re.compile(r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {each: each for each in '\\"[]-'}
_REPETITIONS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True, eq=False)
class Characters:
    """One character out of several, as in [a-z]."""

    bounds: Bounds


@dataclass(frozen=True, eq=False)
class Tokens:
    """One whole token, as in <think>, <[10,20-29]> or !<think>."""

    text: str  # as written, without the "!"
    ids: list[range] | None  # None if the text is the token's spelling
    is_negated: bool
    offset: int  # in the source


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A place in a rule, and the place that each symbol leads to. A rule is its first node."""

    letters: dict[str, "Node"] = field(default_factory=dict)
    others: dict["Node | Characters | Tokens", "Node"] = field(default_factory=dict)
    is_end: bool = False  # whether the rule may end here


Symbol = str | Node | Characters | Tokens


@dataclass(frozen=True)
class Grammar:
    source: str
    root: Node
    tokens: list[Tokens]
    cuts: list[int]  # no symbol tells apart the characters from one of these up to the next


def read_gbnf(source: str) -> Grammar:
    with blaming("grammar"):
        return _read(checked_text(source).removeprefix("\ufeff"))


@lru_cache(maxsize=1)  # each choice of a request has the same grammar
def _read(source: str) -> Grammar:
    return _Reader(source).grammar()


def line_of(source: str, offset: int) -> int:
    return 1 + len(re.findall(r"\r\n?|\n", source[:offset]))


def bounds_of(runs: Iterable[range]) -> Bounds:
    bounds: list[int] = []
    for start, stop in sorted((run.start, run.stop) for run in runs if run):
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], stop)
        else:
            bounds += start, stop
    return tuple(bounds)


def runs_of(bounds: Bounds) -> list[range]:
    return list(map(range, bounds[::2], bounds[1::2]))


def outside(runs: Iterable[range], stop: int) -> list[range]:
    """The numbers below `stop` that are in none of the runs."""
    return runs_of((0, *(min(each, stop) for each in bounds_of(runs)), stop))


def is_in(number: int, bounds: Bounds) -> bool:
    return bisect_right(bounds, number) % 2 == 1


class _Reader:
    def __init__(self, source: str) -> None:
        self._source, self._offset = source, 0
        self._rules: dict[str, Node] = defaultdict(self._node)
        self._defined: dict[str, int] = {}  # where each name is defined
        self._used: dict[str, int] = {}  # and where it is first used
        self._nodes: list[Node] = []
        self._classes: dict[Bounds, Characters] = {}
        self._repetitions: dict[tuple[Symbol, int, int | None], Node] = {}
        self._n_symbols = 0

    def grammar(self) -> Grammar:
        self._skip_space(lines=True)
        while self._offset < len(self._source):
            self._definition()
            self._skip_space(lines=True)
        for name, offset in self._used.items():
            if name not in self._defined:
                self._fail(f"the rule {name!r:.60} is not defined", offset)
        if "root" not in self._defined:
            raise ValueError("it has no rule named 'root', which is where the text starts")
        self._write_out_repetitions()
        usable = _usable(self._nodes)
        for name, offset in self._defined.items():
            if self._rules[name] not in usable:
                self._fail(f"the rule {name!r:.60} recurses for ever before any text", offset)

        letters = {ord(letter) for node in self._nodes for letter in node.letters}
        cuts = {0}.union(letters, (each + 1 for each in letters), *self._classes)
        tokens = {each: 0 for node in self._nodes for each in node.others if type(each) is Tokens}
        return Grammar(self._source, self._rules["root"], list(tokens), sorted(cuts))

    # --- Rules

    def _definition(self) -> None:
        start = self._offset
        name = self._match(_NAME) or self._expected("a rule's name")
        self._skip_space(lines=False)
        if not self._take("::="):
            self._expected('"::="')
        self._skip_space(lines=True)
        rule, self._defined[name] = self._rules[name], start
        rule.letters, rule.others, rule.is_end = {}, {}, False  # the last definition counts

        sequence: list[Symbol] = []
        n_last = None  # how many of those symbols a repetition would apply to
        around: list[tuple[Node, list[Symbol], int]] = []  # what each open group interrupted
        while True:
            check_cancelled()
            self._skip_space(lines=bool(around))
            start = self._offset
            if self._take("|"):
                self._add(rule, sequence)
                sequence, n_last = [], None
                self._skip_space(lines=True)
            elif self._take("("):
                if len(around) == MAX_DEPTH:
                    self._fail(f"groups are nested over the limit of {MAX_DEPTH} deep")
                around.append((rule, sequence, start))
                rule, sequence, n_last = self._node(), [], None
            elif around and self._take(")"):
                group = self._add(rule, sequence)
                (rule, sequence, _), n_last = around.pop(), 1
                sequence.append(group)
            elif counts := self._counts(lines=bool(around)):
                if n_last is None:
                    self._fail("there is nothing before this to repeat", start)
                last = len(sequence) - n_last
                sequence[last:] = self._repeated(sequence[last:], least=counts[0], most=counts[1])
                n_last = len(sequence) - last
            elif (symbols := self._symbols()) is not None:
                sequence += symbols
                n_last = len(symbols)
            else:
                break

        if self._peek() == ":":
            self._fail('a rule starts within another. Does that end in "|" or "::=", or lack ")"?')
        if self._peek() not in ("", "\r", "\n"):
            self._expected("a symbol")
        if around:
            self._fail('this "(" is never closed', around[-1][2])
        self._add(rule, sequence)

    def _add(self, rule: Node, sequence: list[Symbol]) -> Node:
        """Add an alternative. Those that begin alike share nodes, so a long list stays quick."""
        self._count_symbols(len(sequence))
        node = rule
        for symbol in sequence:
            known = node.letters.get(symbol) if isinstance(symbol, str) else node.others.get(symbol)
            node = known or _link(node, symbol, self._node())
        node.is_end = True
        return rule

    def _repeated(self, symbols: list[Symbol], least: int, most: int | None) -> list[Symbol]:
        """What is repeated is not copied, so the counts of nested repetitions do not multiply."""
        if not symbols or most == 0:
            return []
        symbol = symbols[0] if len(symbols) == 1 else self._add(self._node(), symbols)
        if (symbol, least, most) not in self._repetitions:
            self._count_symbols(least + 1 if most is None else most)
            self._repetitions[symbol, least, most] = self._node()
        return [self._repetitions[symbol, least, most]]

    def _write_out_repetitions(self) -> None:
        """This comes last, so that a grammar that is too large is refused before the work."""
        for (symbol, least, most), node in self._repetitions.items():
            for count in range(least if most is None else most):
                node.is_end = count >= least
                node = _link(node, symbol, self._node())
            node.is_end = True
            if most is None:
                _link(node, symbol, node)

    def _node(self) -> Node:
        check_cancelled()
        self._nodes.append(Node())
        return self._nodes[-1]

    def _count_symbols(self, n_more: int) -> None:
        self._n_symbols += n_more
        if self._n_symbols > MAX_SYMBOLS:
            self._fail(f"it is over the limit of {MAX_SYMBOLS} symbols, counting each repetition")

    # --- The parts of a rule. Each gives None if something else comes next.

    def _counts(self, lines: bool) -> tuple[int, int | None] | None:
        """The least and the most times of a repetition."""
        if counts := _REPETITIONS.get(self._peek()):
            self._offset += 1
            return counts
        if not self._take("{"):
            return None
        self._skip_space(lines)
        least = self._number()
        most: int | None = least
        self._skip_space(lines)
        if self._take(","):
            self._skip_space(lines)
            most = self._number() if self._peek().isdigit() else None
            self._skip_space(lines)
        if not self._take("}"):
            self._expected('"}"')
        if most is not None and most < least:
            self._fail(f"the counts of {{{least},{most}}} are the wrong way round")
        return least, most

    def _symbols(self) -> list[Symbol] | None:
        start = self._offset
        if self._take('"'):
            letters: list[Symbol] = []
            while not self._take('"'):
                code = self._character(start)
                if code >= _N_CODE_POINTS or any(code in each for each in _NEVER_WRITTEN):
                    self._fail(f"U+{code:04X} cannot be generated")
                letters.append(chr(code))
            return letters
        if self._take("["):
            return [self._class(start)]
        if self._take("."):
            return [self._all_but([])]
        if self._peek() in ("<", "!"):
            return [self._tokens()]
        if name := self._match(_NAME):
            self._used.setdefault(name, start)
            return [self._rules[name]]
        return None

    def _class(self, start: int) -> Characters:
        is_negated, runs = self._take("^"), []
        while not self._take("]"):
            first = last = self._character(start)
            if not self._source.startswith("-]", self._offset) and self._take("-"):
                last = self._character(start)
            runs.append(range(first, last + 1))
        characters = self._all_but(runs if is_negated else outside(runs, _N_CODE_POINTS))
        if not runs or not characters.bounds:
            text = self._source[start : self._offset]
            self._fail(f"{text:.60} has no character that can be generated", start)
        return characters

    def _all_but(self, runs: list[range]) -> Characters:
        bounds = bounds_of(outside(runs + _NEVER_WRITTEN, _N_CODE_POINTS))
        return self._classes.setdefault(bounds, Characters(bounds))

    def _character(self, opening: int) -> int:
        """opening: where the string or the class began."""
        check_cancelled()
        if not (character := self._peek()):
            self._fail(f"this {self._source[opening]} is never closed", opening)
        self._offset += 1
        if character != "\\":
            return ord(character)
        if escape := self._match(_HEX):
            return int(escape[1:], 16)
        if not (character := _ESCAPES.get(self._peek(), "")):
            self._expected(r'one of t r n \ " [ ] - xXX uXXXX UXXXXXXXX after a backslash')
        self._offset += 1
        return ord(character)

    def _tokens(self) -> Tokens:
        is_negated, start = self._take("!"), self._offset
        ids: list[range] | None = None
        if self._take("<["):
            ids = []
            while not ids or self._take(","):
                first = self._number()
                last = self._number() if self._take("-") else first
                if last < first:
                    self._fail(f"the ids of {first}-{last} are the wrong way round")
                ids.append(range(first, last + 1))
            if not self._take("]>"):
                self._expected('"]>"')
        elif not self._take("<"):
            self._expected('a token after "!"')
        elif (end := self._source.find(">", start)) < 0:
            self._fail("this < is never closed")
        else:
            self._offset = end + 1
        return Tokens(self._source[start : self._offset], ids, is_negated, start)

    # --- The source

    def _peek(self) -> str:
        return self._source[self._offset : self._offset + 1]

    def _take(self, text: str) -> bool:
        is_next = self._source.startswith(text, self._offset)
        self._offset += len(text) * is_next
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._source, self._offset)
        self._offset = found.end() if found else self._offset
        return found[0] if found else ""

    def _skip_space(self, lines: bool) -> None:
        self._match(_SPACE_OR_LINES if lines else _SPACE)

    def _number(self) -> int:
        digits = self._match(_COUNT) or self._expected("a number")
        if len(digits) > 18:
            self._fail("this number is too large")
        return int(digits)

    def _expected(self, what: str) -> NoReturn:
        rest = self._source[self._offset : self._offset + 20]
        self._fail(f"expected {what}, but found {repr(rest) if rest else 'the end'}")

    def _fail(self, cause: str, offset: int | None = None) -> NoReturn:
        line = line_of(self._source, self._offset if offset is None else offset)
        raise ValueError(f"line {line}: {cause}")


def _link(node: Node, symbol: Symbol, after: Node) -> Node:
    if isinstance(symbol, str):
        node.letters[symbol] = after
    else:
        node.others[symbol] = after
    return after


def _usable(nodes: list[Node]) -> set[Node]:
    """Those from which the rule can end or some text can come, unlike in `a ::= a "x"`."""
    ends = {node for node in nodes if node.is_end}
    reads = {
        node for node in nodes if node.letters or any(type(s) is not Node for s in node.others)
    }
    calls = [(node, s, to) for node in nodes for s, to in node.others.items() if type(s) is Node]
    affected = defaultdict(list)
    for node, rule, after in calls:
        for each in rule, after:
            affected[each].append((node, rule, after))
    while calls:
        check_cancelled()
        node, rule, after = calls.pop()
        can_end = rule in ends and after in ends
        can_read = rule in reads or (rule in ends and after in reads)
        for known, is_so in (ends, can_end), (reads, can_read):
            if is_so and node not in known:
                known.add(node)
                calls += affected[node]
    return ends | reads
