"""Finding and reading golden files, and recording them from upstream."""

from collections.abc import Iterable
from pathlib import Path

from refengine import golden
from refengine.errors import Error, InvalidArgument
from refengine.oracle.engines import upstream
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import compute, play
from refengine.oracle.engines.process import ProcessEngine

from . import documents, protocol
from .kernel_cases import KernelCases
from .scenario import Answer, Scenario

BUILT_IN = Path(golden.__file__).parent

FORMATS: dict[str, type[Scenario | KernelCases]] = {
    "refengine-scenario": Scenario,
    "refengine-kernels": KernelCases,
}


def find(paths: Iterable[Path]) -> list[Path]:
    """The files named, and the JSON files under the folders named."""
    files = []
    for path in paths:
        found = sorted(path.rglob("*.json")) if path.is_dir() else [path]
        found = [file for file in found if file == path or not file.name.endswith(".schema.json")]
        if not found:
            raise InvalidArgument(f"{path}: there are no .json files in this folder")
        files += found
    return files


def load(path: Path) -> Scenario | KernelCases:
    data = documents.read_json(path)
    name = data.get("format") if isinstance(data, dict) else None
    if not isinstance(name, str) or name not in FORMATS:
        raise InvalidArgument(f'{path}: its "format" must be {" or ".join(map(repr, FORMATS))}')
    return documents.parse(data, FORMATS[name], path)


def name_of(path: Path) -> Path:
    """Its folder's name and its own."""
    return Path(path.absolute().parent.name, path.name.removesuffix(".json"))


def load_scenario(name: str) -> Scenario:
    """From a path, or the name of a built-in golden."""
    built_in = [path for path in find([BUILT_IN]) if str(name_of(path)) == name]
    path = built_in[0] if built_in and not Path(name).exists() else Path(name)
    if not isinstance(document := load(path), Scenario):
        raise InvalidArgument(f"{path}: these are kernel cases, and a scenario is needed")
    return document


def pinned_engine(timeout: float = 60, n_threads: int = 1) -> ProcessEngine:
    command = upstream.pinned_build().command()
    return ProcessEngine(command, timeout, n_threads, upstream.plain_environment())


def record(path: Path, pinned: ProcessEngine) -> None:
    """Fill in, or replace, a file's answers."""
    document = load(path)
    try:
        fill(document, pinned)
    except Error as error:
        raise type(error)(f"{path}: {error}") from None
    documents.save(document, path)


def fill(document: Scenario | KernelCases, pinned: ProcessEngine) -> None:
    # Ours goes first. Its refusal of a mistake says more than upstream's abort would.
    if isinstance(document, Scenario):
        model, sha256 = document.model.load()
        document.model = document.model.model_copy(update={"sha256": sha256})
        list(play(document, OurEngine(quirks=document.quirks), model))
        for step, (_, reply) in zip(document.steps, play(document, pinned, model), strict=True):
            step.expect = _stored(reply)
    else:
        for case in document.cases:
            compute(case, OurEngine("spec"))
            case.expect = protocol.to_base64(compute(case, pinned))
    document.recorded = documents.Provenance(
        library=f"{upstream.PACKAGE} {upstream.VERSION}",
        commit=upstream.COMMIT,
        cpu=pinned.capabilities().about["cpu"],
        options="1 thread, LLAMA_KV_ROWS_DISABLE=1",
    )


def _stored(reply: protocol.Reply) -> Answer:
    answer = Answer(**reply.model_dump(include=set(Answer.model_fields), exclude_none=True))
    if answer.logits:  # nine digits read back as the same float32
        answer.logits = [[float(f"{value:.9g}") for value in row] for row in answer.logits]
    return answer
