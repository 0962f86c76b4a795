"""Finding golden files, checking an engine against them, and recording them from upstream."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from refengine import golden
from refengine.context import Context
from refengine.errors import Error, InvalidArgument
from refengine.kernels.api import kernel_set
from refengine.models.model import Model

from . import documents, ours
from .kernel_cases import KernelCases, encode
from .scenario import Answer, Scenario
from .upstream.child import Upstream
from .verdicts import kernel_difference, scenario_difference

BUILT_IN = Path(golden.__file__).parent

_FORMATS: dict[str, type[Scenario | KernelCases]] = {
    "refengine-scenario": Scenario,
    "refengine-kernels": KernelCases,
}


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


def find(paths: Iterable[Path]) -> list[Path]:
    """The files named, and the JSON files under the folders named."""
    files = []
    for path in paths:
        found = sorted(path.rglob("*.json")) if path.is_dir() else [path]
        if not found:
            raise InvalidArgument(f"{path}: there are no .json files in this folder")
        files += found
    return files


def load(path: Path) -> Scenario | KernelCases:
    data = documents.read_json(path)
    name = data.get("format") if isinstance(data, dict) else None
    if not isinstance(name, str) or name not in _FORMATS:
        raise InvalidArgument(f'{path}: its "format" must be {" or ".join(map(repr, _FORMATS))}')
    return documents.parse(data, _FORMATS[name], path)


class OurEngine:
    def __init__(self, kernels: str = "fast") -> None:
        self.kernels = kernels

    def play(self, scenario: Scenario, model: Path) -> Iterable[Answer]:
        return ours.play(scenario, model, self.kernels)

    def compute(self, document: KernelCases) -> Iterable[np.ndarray]:
        ops = kernel_set(self.kernels)
        return (ours.compute(case, ops) for case in document.cases)


class UpstreamEngine:
    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.provenance: documents.Provenance | None = None  # of the latest answers

    def play(self, scenario: Scenario, model: Path) -> Iterable[Answer]:
        # Our own refusal of bad options says more than upstream's abort would.
        options = scenario.context.model_dump()
        Context(Model.load(model), **options, quirks=scenario.quirks, kernels="spec")
        function = "refengine.oracle.upstream.scenarios:play"
        answers, self.provenance = self.upstream.call(function, scenario, model)
        return list(answers)

    def compute(self, document: KernelCases) -> Iterable[np.ndarray]:
        list(OurEngine("spec").compute(document))  # for its checks: ggml would read out of bounds
        function = "refengine.oracle.upstream.kernels:compute_all"
        results, self.provenance = self.upstream.call(function, document)
        return list(results)


def check(path: Path, engine: OurEngine | UpstreamEngine, keyword: str = "") -> Iterator[Result]:
    """One result for a scenario or for each kernel case, if its name contains `keyword`."""
    document, name = load(path), f"{path.parent.name}/{path.stem}".lstrip("/")
    if isinstance(document, Scenario):
        if keyword in name:
            yield check_scenario(name, document, engine)
        return
    document.cases = [case for case in document.cases if keyword in f"{name}/{case.name}"]
    if not document.cases:
        return
    with _blamed(path):
        for case, result in zip(document.cases, engine.compute(document), strict=True):
            if case.expect is None:
                yield Result(f"{name}/{case.name}", "skipped", "it has no recorded answer")
            else:
                yield _verdict(f"{name}/{case.name}", kernel_difference(case, result))


def check_scenario(name: str, scenario: Scenario, engine: OurEngine | UpstreamEngine) -> Result:
    if not any(
        step.expect and step.expect.model_dump(exclude_none=True) for step in scenario.steps
    ):
        return Result(name, "skipped", "it has no recorded answers")
    with _blamed(name), _tiny_model(scenario) as model:
        return _verdict(name, scenario_difference(scenario, engine.play(scenario, model)))


def _verdict(name: str, difference: str | None) -> Result:
    return Result(name, "failed", difference) if difference else Result(name, "passed")


def record(path: Path, engine: UpstreamEngine) -> None:
    """Fill in, or replace, a file's answers."""
    document = load(path)
    with _blamed(path):
        fill(document, engine)
    documents.save(document, path)


def fill(document: Scenario | KernelCases, engine: UpstreamEngine) -> None:
    if isinstance(document, Scenario):
        with _tiny_model(document) as model:
            for step, answer in zip(document.steps, engine.play(document, model), strict=True):
                step.expect = answer
    else:
        for case, result in zip(document.cases, engine.compute(document), strict=True):
            case.expect = encode(result)
    document.recorded = engine.provenance


@contextmanager
def _tiny_model(scenario: Scenario) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tiny.gguf"
        scenario.model = scenario.model.model_copy(update={"sha256": scenario.model.write(path)})
        yield path


@contextmanager
def _blamed(source: Path | str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{source}: {error}") from None
