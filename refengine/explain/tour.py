"""Running steps on the engine, and keeping a frame of each."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter

from refengine.context import Context
from refengine.drawing.cell_map import Spell, cell_map, change
from refengine.drawing.panels import Frame, Matrix, Panel, Story, Table
from refengine.memory.batch import Token
from refengine.memory.protocol import StreamView
from refengine.models.model import Model
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.formats.protocol import BatchToken, DecodeTokens, Open, Reply
from refengine.oracle.formats.scenario import Call, Options, numbers, ranges
from refengine.oracle.tiny.model import TinyModel

_MASK_ROWS, _MASK_COLUMNS, _RANGES_ROWS = 24, 40, 4


class Tour:
    def __init__(self, model: Model, options: Options, spell: Spell, fold_above: int = 48) -> None:
        self.model, self.spell, self.fold_above = model, spell, fold_above
        self.engine = OurEngine()
        self.engine.ask(Open(model=str(model.path), context=options))
        self.frames: list[Frame] = []
        self._views = self.ctx._composite.views()

    @property
    def ctx(self) -> Context:
        return self.engine.ctx

    def decode(self, runs: dict[int, list[int]], caption: str) -> Reply:
        """Continue each of these sequences with its tokens."""
        tokens = [
            BatchToken(id=id, pos=pos, seqs=[seq], logits=True)
            for seq, ids in runs.items()
            for pos, id in enumerate(ids, self.ctx.memory.seq_pos_max(seq) + 1)
        ]
        for token in tokens[:-1]:
            token.logits = False
        return self._ask(DecodeTokens(tokens=tokens), caption)

    def call(self, op: str, caption: str, **arguments: Any) -> Reply:
        return self._ask(TypeAdapter(Call).validate_python({"op": op, **arguments}), caption)

    def show(self, *panels: Panel) -> None:
        """Add to the latest frame."""
        self.frames[-1].panels += panels

    def _ask(self, request: Any, caption: str) -> Reply:
        self.record(request, reply := self.engine.ask(request), caption)
        return reply

    def record(self, request: Any, reply: Reply, caption: str = "") -> None:
        """Make the frame of a step that the engine has just taken."""
        before, self._views = self._views, self.ctx._composite.views()
        frame = Frame(self._title(request), caption)
        if self.engine.refusal:
            frame.facts.append(f"Refused: {self.engine.refusal}.")
        elif isinstance(reply.returns, bool):
            frame.facts.append(f"It returns {reply.returns}.")
        changes = [fact for pair in zip(before, self._views, strict=True) for fact in _facts(*pair)]
        frame.facts += changes or ["No cell changed."]

        pairs = [(a, b) for a, b in zip(before, self._views, strict=True) if a.cells or b.cells]
        for old, new in pairs or [(before[0], self._views[0])]:
            frame.panels.append(cell_map(new, self.spell, self.fold_above, old))
        for name, masks in (reply.masks or {}).items():
            frame.panels.append(self._mask(name, masks))
        self.frames.append(frame)

    def _title(self, request: Any) -> str:
        if not isinstance(request, DecodeTokens):
            given = request.model_dump(exclude={"op", "expect"}, exclude_none=True).items()
            shown = (f"{k}={v!r}" for k, v in given if k not in ("partial", "cut") or v)
            return f"{request.op}({', '.join(shown)})"
        runs = defaultdict(list)
        for token in request.tokens:
            runs[",".join(map(str, token.seqs))].append(token)
        parts = (
            f"seq {seqs} at {ranges([token.pos for token in tokens])}"
            for seqs, tokens in runs.items()
        )
        return f"decode({'; '.join(parts)})"

    def _mask(self, name: str, masks: list[str]) -> Panel:
        """What the decode's last tokens were allowed to see in one sub-cache."""
        views = list(self.ctx._composite.caches[name].views(name))
        tokens, size = self.engine.tokens_in_order(), views[0].size
        used = [stream * size + i for stream, view in enumerate(views) for i in view.cells]
        is_wide = len(used) > _MASK_COLUMNS
        n = _RANGES_ROWS if is_wide else _MASK_ROWS
        title = f"{name}: the attention mask, by cell"
        title += f" (the last {n} tokens)" * (len(tokens) > n)
        title += f", counting {size} to a stream" * (len(views) > 1)

        labels = [self._label(token) for token in tokens[-n:]]
        seen = read = [set(numbers(mask)) for mask in masks[-n:]]
        if name == "mla" and self.engine.selected:
            read = [set(cells.tolist()) for cells in self.engine.selected[-n:]]
        if is_wide:
            lists = [ranges(sorted(cells)) for cells in read]
            return Table(title, ("token", "reads cells"), list(zip(labels, lists, strict=True)))

        columns = sorted(set(used).union(*seen))
        marks = [
            "".join("#" if c in does else "o" if c in may else "." for c in columns)
            for may, does in zip(seen, read, strict=True)
        ]
        legend = {"#": "read", "o": "not picked by the indexer", ".": "masked"}
        legend = {mark: meaning for mark, meaning in legend.items() if mark in "".join(marks)}
        return Matrix(title, list(map(str, columns)), list(zip(labels, marks, strict=True)), legend)

    def _label(self, token: Token) -> str:
        whose = f", seq {token.seqs[0]}" * (self.ctx.n_seq_max > 1)
        return f"{self.spell(token.id)[:24]} (pos {token.pos}{whose})"


_CHANGES = {
    "new": "filled",
    "freed": "freed",
    "replaced": "overwritten",
    "shifted": "given other positions; the keys wait for the next decode",
    "shared": "joined by a sequence",
    "left": "left by a sequence, and still in use",
    "rotated": "keys rotated to match the positions",
}


def _facts(before: StreamView, now: StreamView) -> Iterator[str]:
    by_change = defaultdict(list)
    for index in sorted(before.cells.keys() | now.cells.keys()):
        by_change[change(before.cells.get(index), now.cells.get(index))].append(index)
    for word, meaning in _CHANGES.items():
        if cells := by_change[word]:
            yield f"{now.name}, cell{'s' * (len(cells) > 1)} {ranges(cells)}: {meaning}."


class TinyTour(Tour):
    """On seeded weights, whose tokens mean nothing. Each new word names the next token id."""

    def __init__(self, architecture: str, metadata: Any = None, **options: Any) -> None:
        self.words: list[str] = []
        model, _ = TinyModel(architecture=architecture, metadata=metadata or {}).load()
        super().__init__(model, Options(**options), self.words.__getitem__)

    def ids(self, text: str) -> list[int]:
        self.words += [word for word in dict.fromkeys(text.split()) if word not in self.words]
        return [self.words.index(word) for word in text.split()]

    def say(self, text: str, caption: str, seq: int = 0) -> None:
        self.decode({seq: self.ids(text)}, caption)

    def story(self, title: str, about: str) -> Story:
        origin = f"This is a real run of a tiny {self.model.architecture} model with seeded weights"
        return Story(title, f"{about} {origin}; the words are names for its tokens.", self.frames)
