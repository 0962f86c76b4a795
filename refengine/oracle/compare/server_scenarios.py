"""The prompts that `check --url -m MODEL` sends, in the ways that a server's clients do.

A prompt that does not continue its sequence is written as a removal of the whole sequence and a
new decode. So our engine computes it afresh, while the server decides what it can reuse.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product

from refengine.errors import Error
from refengine.models.model import Model
from refengine.oracle.formats.scenario import (
    Decode,
    Load,
    Options,
    Run,
    Save,
    Scenario,
    SeqRm,
    Step,
)
from refengine.oracle.tiny.model import TinyModel

_STORY = (
    "The keeper of the lighthouse rose before dawn, trimmed the lamp, and wrote the state of the "
    "sea in a book that nobody read. "
)
_ENDINGS = (
    "One morning a grey ship lay off the rocks with her sails in rags, so he rowed out to her",
    "In winter his sister came by the mail boat, with apples, candles and news of the town",
    "After thirty years the company sent an engineer to replace him with a clock and a motor",
)
_OTHERS = (
    "To make bread, mix flour, water and salt, then leave the dough in a warm place until it has "
    "doubled in size, and bake it in a very hot oven",
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)\n\nprint(mean([1, 2, 3",
    "A triangle has sides of 3, 4 and 5 metres. Its area is half of 3 times 4, which is 6 square "
    "metres, and its perimeter is",
    "Der Zug nach Hamburg hatte zwanzig Minuten Verspätung, und deshalb tranken wir am Bahnhof "
    "noch einen Kaffee",
)
_GOODS = "plums", "timber", "wool", "salt", "lamp oil", "slate", "barley"
_PORTS = "the north pier", "the island", "the old mill", "the market", "the far shore", "the fort"
_LOG = "".join(
    f"On day {day + 1} the ferry took {day * 37 % 89 + 2} loads of {goods} to {port}. "
    for day, (goods, port) in enumerate(product(_GOODS, _PORTS))
)


class _Client:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.held: dict[int, list[int]] = {}

    def send(self, *prompts: list[int]) -> None:
        """At once, the first in sequence 0 and so on."""
        runs = []
        for seq, prompt in enumerate(prompts):
            held = self.held.get(seq, [])
            if len(held) >= len(prompt) or prompt[: len(held)] != held:
                self.steps.append(SeqRm(op="seq_rm", seq=seq))
                held = []
            runs.append(Run(seq=seq, tokens=prompt[len(held) :]))
            self.held[seq] = prompt
        self.steps.append(Decode(op="decode", batch=runs))

    def send_ends(self, *prompts: list[int], n: int = 3) -> None:
        """All but their last tokens, and then those one by one."""
        for missing in reversed(range(n)):
            self.send(*(prompt[: max(1, len(prompt) - missing)] for prompt in prompts))


def _clients(encode: Callable[[str], list[int]]) -> dict[str, _Client]:
    """By the name of each check, a client that has sent its prompts."""
    clients: dict[str, _Client] = defaultdict(_Client)
    stories = [encode(_STORY + ending) for ending in _ENDINGS]
    story, others = stories[0], [encode(text) for text in _OTHERS]

    for prompt in story, *others:
        clients["prompts"].send_ends(prompt)

    for length in range(2, min(len(others[0]), 26)):
        clients["steps"].send(others[0][:length])

    for name, length in ("long-prompt", 240), ("longer-prompt", 720):
        prompt = encode(_LOG)[:length]
        for end in range(120, len(prompt) + 120, 120):  # in parts, so that no request takes long
            clients[name].send_ends(prompt[:end], n=6)

    for prompt in *stories, story:
        clients["changed-ending"].send_ends(prompt)
    for _ in range(2):  # a beginning of what it has, and then the same again
        clients["changed-ending"].send(story[:-8])

    for who in "Anna", "The cook", "Nobody", "Anna":
        prompt = encode(f"{who} told us this. {_STORY}It was told by")
        clients["changed-beginning"].send_ends(prompt, n=4)

    clients["neighbours"].send_ends(story, stories[1], others[1])
    clients["neighbours"].send_ends(stories[1], others[1], story)

    client = clients["saved-slot"]
    client.send(saved := story[:-10])
    client.steps.append(Save(op="save", seq=0))
    client.send_ends(others[2])
    client.steps.append(Load(op="load", seq=0))
    client.held[0] = saved
    client.send_ends(story, n=10)
    return clients


def scenarios_for(model: Model) -> Iterator[tuple[str, Scenario]]:
    def encode(text: str) -> list[int]:
        try:
            return model.tokenizer.encode(text)
        except Error:  # any ids will do, if texts that begin alike still do
            return [byte % model.n_vocab for byte in text.encode()]

    file = TinyModel(architecture=model.architecture, file=str(model.path.resolve()))
    for name, client in _clients(encode).items():
        n_seq = len(client.held)
        context = Options(n_ctx=768 * n_seq, n_seq_max=n_seq, type_k="f16", type_v="f16")
        yield name, Scenario.of(model=file, context=context, steps=client.steps)
