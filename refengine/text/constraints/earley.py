"""Following a text through a grammar, one character at a time, by Earley's algorithm.

There is no lexer: every way to read the text so far stays open. Equal states are one object, and
steps are remembered. So a loop such as the inside of a string comes back to the same state, and
what was worked out for that state serves again.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from refengine.errors import InvalidArgument
from refengine.system.cancellation import check_cancelled

from .gbnf import Characters, Node, Tokens, is_in

MAX_STEPS = 3_000_000  # for one token. Each follows one edge of a rule, or returns from one.

_END = Node(is_end=True)


@dataclass(eq=False, slots=True, repr=False)
class Callers:
    """Where to go on when a rule ends. It stands for every stack of rules that led to this one."""

    items: Collection["Item"]


Item = tuple[Node, Callers]


@dataclass(frozen=True, eq=False, slots=True)
class State:
    items: frozenset[Item]  # those that can read a character or a token
    is_whole: bool

    def token_edges(self) -> Iterable[tuple[Tokens, Item]]:
        for node, callers in self.items:
            for symbol, after in node.others.items():
                if type(symbol) is Tokens:
                    yield symbol, (after, callers)


class Recognizer:
    """A state of None means that the text does not fit."""

    def __init__(self, root: Node) -> None:
        self._top = Callers(())
        self._steps_left = MAX_STEPS
        self.forget()
        self.start = self.state_of([(root, self._top)])

    def forget(self) -> None:
        """Free what is remembered. States that are still held stay right."""
        self._after: dict[tuple[State, str], State | None] = {}
        self._awaiting: dict[tuple[State, range], list[Item]] = {}
        self._by_first_items: dict[frozenset[Item], State] = {}
        self._states: dict[tuple[frozenset[Item], bool], State] = {}
        self._callers: dict[frozenset[tuple[Node, Callers | None]], Callers] = {}
        self.n_steps = 0  # since then, which bounds how much is remembered

    def begin_token(self) -> None:
        self._steps_left = MAX_STEPS

    def spend(self, n_steps: int) -> None:
        self.n_steps += n_steps
        self._steps_left -= n_steps
        if self._steps_left < 0:
            raise InvalidArgument(
                f"grammar: it is too ambiguous: one token takes over the limit of {MAX_STEPS} steps"
            )

    def after(self, state: State, letter: str) -> State | None:
        if (state, letter) not in self._after:
            code, items, n_steps = ord(letter), [], 0
            for node, callers in state.items:
                n_steps += 1 + len(node.others)
                if after := node.letters.get(letter):
                    items.append((after, callers))
                for symbol, after in node.others.items():
                    if type(symbol) is Characters and is_in(code, symbol.bounds):
                        items.append((after, callers))
            self.spend(n_steps)
            self._after[state, letter] = self.state_of(items) if items else None
        return self._after[state, letter]

    def state_of(self, items: Iterable[Item]) -> State:
        """The state that has these items, and all that follow from them without any text."""
        first = frozenset(items)
        if first not in self._by_first_items:
            reading, called, is_whole = self._closure(first)
            same = self._shared(called)
            key = frozenset((node, same.get(each, each)) for node, each in reading), is_whole
            self._by_first_items[first] = self._states.setdefault(key, State(key[0], is_whole))
        return self._by_first_items[first]

    def _closure(self, first: frozenset[Item]) -> tuple[set[Item], list[Callers], bool]:
        """The items that can read, the callers of each rule that starts here, and if root ends."""
        todo, seen, reading = list(first), set(), set()
        called: dict[Node, tuple[Callers, list[Item]]] = {}
        ended: set[Callers] = set()
        while todo:
            if (item := todo.pop()) in seen:
                continue
            check_cancelled()
            seen.add(item)
            (node, callers), n_before = item, len(todo)
            if node.is_end and callers not in ended:
                ended.add(callers)
                todo += callers.items
            if node.letters:
                reading.add(item)
            for symbol, after in node.others.items():
                if type(symbol) is not Node:
                    reading.add(item)
                elif not after.letters and not after.others:
                    # A tail call. With no return to remember, right recursion is a loop.
                    todo.append((symbol, callers))
                elif symbol in called:
                    called[symbol][1].append((after, callers))
                    if called[symbol][0] in ended:  # it was empty, and has returned already
                        todo.append((after, callers))
                else:
                    items = [(after, callers)]
                    called[symbol] = Callers(items), items
                    todo.append((symbol, called[symbol][0]))
            self.spend(1 + len(node.others) + len(todo) - n_before)
        return reading, [each for each, _ in called.values()], self._top in ended

    def _shared(self, new: list[Callers]) -> dict[Callers, Callers]:
        """For each, an equal one from earlier in the text, or else itself."""
        same: dict[Callers, Callers] = {}
        unvisited, todo = set(new), [(each, False) for each in new]
        while todo:  # depth first, since one can be compared only after those that it names
            callers, is_ready = todo.pop()
            if is_ready:
                callers.items = [(node, same.get(each, each)) for node, each in callers.items]
                key = frozenset((n, None if each is callers else each) for n, each in callers.items)
                same[callers] = self._callers.setdefault(key, callers)
            elif callers in unvisited:
                unvisited.remove(callers)
                todo.append((callers, True))
                todo += [(each, False) for _, each in callers.items if each in unvisited]
        return same

    def items_of(self, state: State) -> list[Item]:
        """Those from which `state_of` gives the state again."""
        return [*state.items, *[(_END, self._top)] * state.is_whole]

    def awaiting(self, state: State, codes: range) -> list[Item]:
        """The state's items, cut down to the edges that can read one of these characters."""
        if (state, codes) not in self._awaiting:
            items = []
            for node, callers in state.items:
                self.spend(1 + len(node.others) + len(node.letters) // 8)
                part = Node({c: after for c, after in node.letters.items() if ord(c) in codes})
                for symbol, after in node.others.items():
                    if type(symbol) is Characters and _meets(symbol, codes):
                        part.others[symbol] = after
                if part.letters or part.others:
                    items.append((part, callers))
            self._awaiting[state, codes] = items
        return self._awaiting[state, codes]


def _meets(characters: Characters, codes: range) -> bool:
    bounds = characters.bounds
    index = bisect_right(bounds, codes.start)
    return index % 2 == 1 or (index < len(bounds) and bounds[index] < codes.stop)
