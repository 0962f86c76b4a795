"""The prompts that `check --url -m MODEL` sends, in the ways that a server's clients do.

A prompt that does not continue its sequence is written as a removal of the whole sequence and a
new decode. So our engine computes it afresh, while the server decides what it can reuse.
"""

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

Encode = Callable[[str], list[int]]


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


def _prompts(client: _Client, encode: Encode) -> None:
    for text in _STORY + _ENDINGS[0], *_OTHERS:
        client.send_ends(encode(text))


def _steps(client: _Client, encode: Encode) -> None:
    for length in range(2, min(len(prompt := encode(_OTHERS[0])), 26)):
        client.send(prompt[:length])


def _long_prompt(client: _Client, encode: Encode, length: int = 240) -> None:
    """In parts, so that no request takes long."""
    prompt = encode(_LOG)[:length]
    for end in range(120, len(prompt) + 120, 120):
        client.send_ends(prompt[:end], n=6)


def _longer_prompt(client: _Client, encode: Encode) -> None:
    _long_prompt(client, encode, length=720)


def _changed_ending(client: _Client, encode: Encode) -> None:
    for ending in *_ENDINGS, _ENDINGS[0]:
        client.send_ends(encode(_STORY + ending))
    for _ in range(2):  # a beginning of what it has, and then the same again
        client.send(encode(_STORY + _ENDINGS[0])[:-8])


def _changed_beginning(client: _Client, encode: Encode) -> None:
    for who in "Anna", "The cook", "Nobody", "Anna":
        client.send_ends(encode(f"{who} told us this. {_STORY}It was told by"), n=4)


def _neighbours(client: _Client, encode: Encode) -> None:
    prompts = [encode(text) for text in (_STORY + _ENDINGS[0], _STORY + _ENDINGS[1], _OTHERS[1])]
    client.send_ends(*prompts)
    client.send_ends(*prompts[1:], prompts[0])


def _saved_slot(client: _Client, encode: Encode) -> None:
    prompt = encode(_STORY + _ENDINGS[0])
    client.send(saved := prompt[:-10])
    client.steps.append(Save(op="save", seq=0))
    client.send_ends(encode(_OTHERS[2]))
    client.steps.append(Load(op="load", seq=0))
    client.held[0] = saved
    client.send_ends(prompt, n=10)


_SCRIPTS: dict[str, Callable[[_Client, Encode], None]] = {
    "prompts": _prompts,
    "steps": _steps,
    "long-prompt": _long_prompt,
    "longer-prompt": _longer_prompt,
    "changed-ending": _changed_ending,
    "changed-beginning": _changed_beginning,
    "neighbours": _neighbours,
    "saved-slot": _saved_slot,
}


def scenarios_for(model: Model) -> Iterator[tuple[str, Scenario]]:
    def encode(text: str) -> list[int]:
        try:
            return model.tokenizer.encode(text)
        except Error:  # any ids will do, if texts that begin alike still do
            return [byte % model.n_vocab for byte in text.encode()]

    file = TinyModel(architecture=model.architecture, file=str(model.path.resolve()))
    for name, script in _SCRIPTS.items():
        script(client := _Client(), encode)
        n_seq = len(client.held)
        context = Options(n_ctx=768 * n_seq, n_seq_max=n_seq, type_k="f16", type_v="f16")
        yield name, Scenario.of(model=file, context=context, steps=client.steps)
