"""A finding as text, and as a scenario that can be run again."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from refengine.errors import InvalidArgument
from refengine.oracle.formats.scenario import (
    CanShift,
    Decode,
    Load,
    Options,
    Run,
    Save,
    Scenario,
    Step,
    arguments,
)
from refengine.oracle.tiny.model import TinyModel

from . import known
from .auditor import Finding
from .facts import Facts
from .judge import Case
from .laws import LAWS
from .player import plain_calls


def headline(finding: Finding) -> str:
    if finding.defect:
        return f"known defect {finding.defect}: {known.DEFECTS[finding.defect].meaning}"
    if finding.violation.symptom == "abort" or not finding.law:
        return "the engine aborted"
    return f"broken: {LAWS[finding.law]}"


def lines(finding: Finding, n_vocab: int) -> Iterator[str]:
    found = finding.violation
    yield f"context: {_options(found.case.options)}"
    yield from (f"  {call_text(call, n_vocab)}" for call in found.made)
    yield found.detail
    if plain := finding.plain:
        yield "they should equal those of a new context with one sequence, after"
        yield from (f"  {call_text(call, n_vocab)}" for call in plain_calls(plain, [len(plain)]))


def call_text(call: Step, n_vocab: int) -> str:
    match call:
        case Decode():
            return "decode " + "; ".join(_run(run, n_vocab) for run in call.batch)
        case Save() | Load():
            what = "the whole context" if call.seq is None else f"sequence {call.seq}"
            notes = [f"as {call.name}" if isinstance(call, Save) else f"from {call.name}"]
            notes += ["partial"] * call.partial
            notes += [f"without its last {cut} bytes" for cut in [getattr(call, "cut", 0)] if cut]
            return f"{call.op} {what} {', '.join(notes)}"
    return f"{call.op}({', '.join(str(value).lower() for value in arguments(call))})"


def _run(run: Run, n_vocab: int) -> str:
    n, first = len(run.tokens or ()), run.pos or 0
    where = f"{first}-{first + n - 1}" if n > 1 else str(first)
    note = ", an id out of range" * (max(run.tokens or [0]) >= n_vocab)
    return f"sequence {'+'.join(map(str, run.seqs))} at {where}{note}"


def _options(options: Options) -> str:
    always = {"n_ctx", "n_seq_max", "kv_unified", "type_k", "type_v", "flash_attn"}
    shown = options.model_dump(include=always | options.model_dump(exclude_defaults=True).keys())
    return ", ".join(f"{name} {str(value).lower()}" for name, value in shown.items())


def as_scenario(finding: Finding, facts: Facts) -> Scenario:
    found = finding.violation
    steps = [type(call)(**call.model_dump(exclude={"expect"})) for call in found.made]
    return Scenario(
        format="refengine-scenario",
        version=1,
        about=f"{headline(finding)}. {found.detail}",
        model=TinyModel(architecture=facts.architecture, file=str(facts.path)),
        context=Options(**found.case.options.model_dump()),
        steps=steps or [CanShift(op="can_shift")],  # it aborted on opening
    )


def file_name(finding: Finding, facts: Facts) -> str:
    digest = hashlib.sha256(repr((facts.path, finding.violation.case)).encode()).hexdigest()
    kind = "abort" if finding.violation.symptom == "abort" else finding.law
    return f"{finding.defect or kind}-{digest[:8]}.json"


def model_of(scenario: Scenario) -> Path:
    return scenario.model.own_file() or scenario.model.load()[0].path


def case_of(scenario: Scenario, facts: Facts) -> Case:
    calls: list[Step] = []
    for index, step in enumerate(scenario.steps):
        if isinstance(step, Decode):
            runs = [
                Run(seq=run.seq, tokens=ids, pos=run.pos, logits=_outputs(run))
                for i, run in enumerate(step.batch)
                if (ids := run.ids(index, i, facts.n_vocab))
            ]
            if not runs or any(min([*run.seqs, *(run.tokens or ())]) < 0 for run in runs):
                raise InvalidArgument(f"step {index}: no law says what this decode must do")
            calls.append(Decode(op="decode", batch=runs))
        elif not isinstance(step, CanShift):
            calls.append(step.model_copy(update={"expect": None}))
    return Case(scenario.context, tuple(calls))


def _outputs(run: Run) -> Literal["last", "none"]:
    return "none" if run.logits == "none" else "last"
