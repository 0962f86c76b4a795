"""The goldens with nothing left to derive, for a runner that does not use refengine at all."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .compare.baseline import Baseline
from .compare.checking import Check
from .engines.play import with_inputs
from .formats import documents, goldens, protocol
from .formats.kernel_cases import KernelCases
from .formats.scenario import Answer, Decode, Scenario

SCHEMAS: dict[str, type[BaseModel]] = {
    "scenario": Scenario,
    "kernels": KernelCases,
    "request": protocol.Request,
    "capabilities": protocol.Capabilities,
    "reply": protocol.Reply,
    "baseline": Baseline,
}


def export(checks: Iterable[Check], folder: Path) -> int:
    """Return the number of golden files."""
    by_file: dict[Path, list[Check]] = {}
    for check in checks:
        by_file.setdefault(check.path, []).append(check)
    (folder / "models").mkdir(parents=True, exist_ok=True)
    for path, its_checks in by_file.items():
        target = folder / f"{goldens.name_of(path)}.json"
        target.parent.mkdir(exist_ok=True)
        document = goldens.load(path)
        if isinstance(document, Scenario):
            _spell_out(document, folder)
        else:
            chosen = [check.golden for check in its_checks]
            document.cases = [with_inputs(case) for case in document.cases if case in chosen]
        documents.save(_with_defaults(document), target)
    write_schemas(folder)
    return len(by_file)


def write_schemas(folder: Path) -> None:
    for name, shape in SCHEMAS.items():
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        text = json.dumps(schema | shape.model_json_schema(), indent=1)
        documents.write(text, folder / f"{name}.schema.json")


def _spell_out(scenario: Scenario, folder: Path) -> None:
    model, sha256 = scenario.model.load()
    file = f"models/{model.architecture}-{sha256[:16]}.gguf"
    scenario.model.write(folder / file)
    spelt = {"file": file, "metadata": scenario.model.all_metadata()}
    scenario.model = scenario.model.model_copy(update=spelt)
    for index, step in enumerate(scenario.steps):
        for i, run in enumerate(step.batch if isinstance(step, Decode) else ()):
            run.tokens, run.count = run.ids(index, i, model.n_vocab), None


def _with_defaults(value: Any) -> Any:
    """A copy in which every field counts as given. An answer keeps only what is to be checked."""
    if isinstance(value, list):
        return list(map(_with_defaults, value))
    if not isinstance(value, BaseModel) or isinstance(value, Answer):
        return value
    return value.model_copy(update={name: _with_defaults(field) for name, field in value})
