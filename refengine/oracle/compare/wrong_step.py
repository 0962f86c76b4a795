"""The step at which a scenario failed, and what can be asked about it."""

import re
from functools import cached_property
from typing import Any

from refengine.kernels.formats import format_named
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout
from refengine.oracle.formats.scenario import Scenario

from .results import Result, step_of
from .symptoms import size_of, symptom_of, values_of, without_place


class WrongStep:
    def __init__(self, result: Result, scenario: Scenario) -> None:
        self.model, self.options = scenario.model, scenario.context
        self.symptom, self.said = symptom_of(result), without_place(result.detail)
        self.size, self.values = size_of(result), values_of(result)
        index = step_of(result.detail)
        self.before: list[Any] = list(scenario.steps[: max(index, 0)])
        self.step: Any = scenario.steps[index] if 0 <= index < len(scenario.steps) else None
        self.op: str = self.step.op if self.step else "open"

    # --- The model and the context

    def is_of(self, *architectures: str) -> bool:
        return self.model.architecture in architectures

    def key(self, name: str) -> Any:
        return self.model.all_metadata().get(name, 0)

    @cached_property
    def layout(self) -> Layout:
        return self.model.layout()

    @property
    def rows(self) -> list[LayerShape]:
        return [row for shape in self.layout.values() for row in shape.readers.values()]

    @property
    def has_quantized_keys(self) -> bool:
        return format_named(self.options.type_k).quantized

    @property
    def is_one_stream(self) -> bool:
        return self.options.kv_unified or self.options.n_seq_max == 1

    # --- The call

    @property
    def is_first_decode(self) -> bool:
        return self.op == "decode" and all(step.op != "decode" for step in self.before)

    @property
    def shifts(self) -> bool:
        """Whether it is the decode that rotates the keys for a `seq_add`."""
        ops = [step.op for step in reversed(self.before)] + ["decode"]
        return self.op == "decode" and "seq_add" in ops[: ops.index("decode")]

    def pos_max_before(self, seq: int) -> int:
        answer = self.before[-1].expect if self.before else None
        positions = (answer and answer.pos_max) or []
        return int(positions[seq]) if 0 <= seq < len(positions) else -1

    @property
    def names_no_sequence(self) -> bool:
        return any(seq >= self.options.n_seq_max for run in self.step.batch for seq in run.seqs)

    @property
    def leaves_a_gap(self) -> bool:
        return any(jump > 0 for jump, _ in self._jumps())

    @property
    def goes_back_within_batch(self) -> bool:
        return any(jump < 0 and not is_first for jump, is_first in self._jumps())

    def _jumps(self) -> list[tuple[int, bool]]:
        """How far each run is from continuing its sequence, and whether it is that one's first."""
        jumps, following = [], dict[int, int]()
        for run in self.step.batch:
            seq = run.seqs[0]
            expected = following.get(seq, self.pos_max_before(seq) + 1)
            start = expected if run.pos is None else run.pos
            jumps.append((start - expected, seq not in following))
            following[seq] = start + (run.count or len(run.tokens or ()))
        return jumps

    # --- What came back

    @property
    def plain_logits(self) -> bool:
        """Whether logits are wrong although nothing has been done to the cache but decoding."""
        calls = {step.op for step in self.before} - {"decode", "can_shift"}
        return self.symptom == "logits" and not calls

    @property
    def pos_max(self) -> tuple[int, int, int] | None:
        """If a last position is wrong: the sequence, what it has and what was expected."""
        found = re.match(r"sequence (\d+) has pos_max (-?\d+), expected (-?\d+)", self.said)
        return (int(found[1]), int(found[2]), int(found[3])) if found else None

    def crashed(self, *words: str) -> bool:
        return self.symptom == "crash" and all(each in self.said for each in words)

    def refused(self, words: str) -> bool:
        return self.op == "open" and self.symptom == "error" and words in self.said
