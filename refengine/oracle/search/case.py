"""What a search tries: a context's options and a list of calls."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from refengine.oracle import documents
from refengine.oracle.formats.scenario import Decode, Options, Run, Scenario, Step
from refengine.oracle.tiny.model import TinyModel


@dataclass(frozen=True)
class Case:
    options: Options
    calls: tuple[Step, ...]  # each run lists its tokens, so they stay when other calls go
    model: TinyModel = field(default_factory=TinyModel)  # an audit has its file instead

    @classmethod
    def of(cls, scenario: Scenario, n_vocab: int) -> "Case":
        calls: list[Step] = []
        for index, step in enumerate(scenario.steps):
            if isinstance(step, Decode):
                runs = [
                    Run(seq=run.seq, tokens=ids, pos=run.pos, logits=run.logits)
                    for i, run in enumerate(step.batch)
                    if (ids := run.ids(index, i, n_vocab))
                ]
                step = Decode(op="decode", batch=runs)
            calls.append(step.model_copy(update={"expect": None}))
        return cls(scenario.context, tuple(calls), scenario.model)

    def scenario(self, about: str = "") -> Scenario:
        """With every default spelt out. It needs a step, even if the engine aborts on opening."""
        steps = [call.model_dump(exclude={"expect"}) for call in self.calls]
        steps = steps or [{"op": "can_shift"}]
        return Scenario.of(
            about=about, model=self.model, context=self.options.model_dump(), steps=steps
        )

    def save(self, folder: Path, name: str, about: str) -> Path:
        path = folder / f"{name}-{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}.json"
        folder.mkdir(parents=True, exist_ok=True)
        documents.save(self.scenario(about), path)
        return path


def sequences_of(call: Step) -> set[int]:
    """Those that it names."""
    if isinstance(call, Decode):
        return {seq for run in call.batch for seq in run.seqs}
    named = (getattr(call, name, None) for name in ("seq", "seq_src", "seq_dst"))
    return {seq for seq in named if seq is not None and seq >= 0}
