"""The goldens with nothing left to derive, for a runner that does not use refengine at all."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from refengine.oracle import documents
from refengine.system.files import atomic_write

from .compare.baseline import Baseline
from .compare.suite import Check
from .engines.play import with_inputs
from .formats import goldens, protocol
from .formats.kernel_cases import KernelCases
from .formats.scenario import Answer, Decode, Scenario
from .formats.text_cases import TextCases

SCHEMAS: dict[str, type[BaseModel]] = {
    "scenario": Scenario,
    "kernels": KernelCases,
    "text": TextCases,
    "request": protocol.Request,
    "capabilities": protocol.Capabilities,
    "reply": protocol.Reply,
    "baseline": Baseline,
}


def export(checks: Sequence[Check], folder: Path) -> int:
    """Return the number of golden files."""
    chosen, paths = {check.name for check in checks}, dict.fromkeys(check.path for check in checks)
    (folder / "models").mkdir(parents=True, exist_ok=True)
    for path in paths:
        name, document = goldens.name_of(path), goldens.load(path)
        if isinstance(document, Scenario):
            _spell_out(document, folder)
        elif isinstance(document, TextCases):
            document.cases = [case for case in document.cases if f"{name}/{case.name}" in chosen]
            if vocabulary := document.vocabulary:
                vocabulary.file = f"models/{vocabulary.file_name()}"
                vocabulary.write(folder / vocabulary.file)
        else:
            cases = [case for case in document.cases if f"{name}/{case.name}" in chosen]
            document.cases = list(map(with_inputs, cases))
        (folder / name).parent.mkdir(exist_ok=True)
        documents.write(documents.laid_out(_with_defaults(document)), folder / f"{name}.json")
    write_schemas(folder)
    return len(paths)


def write_schemas(folder: Path) -> None:
    for name, shape in SCHEMAS.items():
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        text = json.dumps(schema | shape.model_json_schema(), indent=1)
        documents.write(text, folder / f"{name}.schema.json")


def _spell_out(scenario: Scenario, folder: Path) -> None:
    model, sha256 = scenario.model.load()
    spelt: dict[str, Any] = {"file": f"models/{model.architecture}-{sha256[:16]}.gguf"}
    with atomic_write(folder / spelt["file"]) as partial:
        shutil.copyfile(model.path, partial)
    if not scenario.model.own_file():
        spelt["metadata"] = scenario.model.all_metadata()
    scenario.model = scenario.model.model_copy(update=spelt)

    # Where each sequence continues, as far as that is known. With a defect, it depends on whether
    # the engine has mended it.
    following = {} if scenario.quirks else dict.fromkeys(range(scenario.context.n_seq_max), 0)
    for index, step in enumerate(scenario.steps):
        for i, run in enumerate(step.batch if isinstance(step, Decode) else ()):
            run.tokens, run.count = run.ids(index, i, model.n_vocab), None
            run.pos = following.get(run.seqs[0]) if run.pos is None else run.pos
            if following and run.pos is not None and run.tokens:
                following |= dict.fromkeys(run.seqs, run.pos + len(run.tokens))
        answer = step.expect or Answer()
        if answer.pos_max and not scenario.quirks:
            following = {seq: pos + 1 for seq, pos in enumerate(answer.pos_max)}
        elif not isinstance(step, Decode) or answer.returns != 0:
            following = {}


def _with_defaults(value: Any) -> Any:
    """As JSON with every field. An answer keeps only what is to be checked."""
    if isinstance(value, Answer):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        return {name: _with_defaults(field) for name, field in value.items()}
    return list(map(_with_defaults, value)) if isinstance(value, list | tuple) else value
