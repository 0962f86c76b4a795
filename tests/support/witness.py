"""Comparing our logits with upstream's on model files that we did not write.

Our tiny models are made by our own reading of an architecture, so they share its mistakes.
Upstream's test suite writes small models of its own. `make witness` builds those and runs this:

    python tests/support/witness.py FILE...

Each file is run as written, and again with new weights. As written, the logits barely depend on
earlier tokens, so a fault in the memory would not show.
"""

import math
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from refengine.errors import Error, ModelError
from refengine.models.architectures import architectures
from refengine.models.model import Model
from refengine.oracle.compare.verdicts import nmse
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import play
from refengine.oracle.engines.upstream import pinned_engine
from refengine.oracle.formats.protocol import Engine
from refengine.oracle.formats.scenario import Scenario
from refengine.oracle.tiny.seeded import seeded_floats
from refengine.system.files import atomic_write
from refengine.weights.gguf_file import GgufFile

BOUND = 1e-5


def _decode(*runs: tuple[int, int]) -> dict[str, object]:
    return {"op": "decode", "batch": [{"seq": s, "count": n, "logits": "all"} for s, n in runs]}


# A prompt in three parts, longer than the windows of these models, beside another sequence.
_SCENARIO = Scenario.of(
    context={"n_ctx": 512, "n_seq_max": 2},
    steps=[_decode((0, 30), (1, 7)), _decode((1, 3), (0, 14)), _decode((0, 1))],
)


class Verdict(NamedTuple):
    name: str
    refusal: str = ""
    as_written: float = 0.0  # the NMSE of the worst token's logits
    reseeded: float = 0.0

    @property
    def is_wrong(self) -> bool:
        return not (self.as_written <= BOUND and self.reseeded <= BOUND)

    def __str__(self) -> str:
        if self.refusal:
            return f"refused: {self.refusal}"
        errors = f"NMSE {self.as_written:.0e} as written, {self.reseeded:.0e} reseeded"
        return f"{'WRONG' if self.is_wrong else 'agrees'}: {errors}"


def judge(path: Path, upstream: Engine) -> Verdict:
    file = GgufFile(path)
    if file.metadata.get("general.architecture") not in architectures():
        return Verdict(path.stem, "the architecture is not implemented")
    try:
        as_written = distance(Model(file), upstream)
    except ModelError as error:
        return Verdict(path.stem, error.reason)
    with tempfile.TemporaryDirectory() as folder:
        reseed(path, copy := Path(folder) / path.name)
        return Verdict(path.stem, "", as_written, distance(Model(GgufFile(copy)), upstream))


def distance(model: Model, upstream: Engine) -> float:
    ours, theirs = (
        [row for _, reply in play(_SCENARIO, engine, model) for row in reply.logits or ()]
        for engine in (OurEngine(), upstream)
    )
    errors = [nmse(np.array(a), np.array(b)) for a, b in zip(ours, theirs, strict=True)]
    return float(np.max(errors))  # NaN if any is


def reseed(source: Path, target: Path) -> None:
    """Copy a model, with matrices that keep a vector's length and with norms and scales near 1."""
    shutil.copy(source, target)
    file, data = GgufFile(source), np.memmap(target, np.uint8)
    for name in file.tensor_names():
        shape = file.shape(name)
        if file.type_of(name) != "f32" or re.search(r"ssm_a$|rope_|bias$|exp_probs_b", name):
            continue  # upstream has chosen these with care, or they are fine as they are
        values = seeded_floats(name, math.prod(shape))
        if len(shape) < 2 or "norm" in name:
            values /= 4
            values += 1
        else:
            values *= np.float32(math.sqrt(3 / shape[-1]))
        start = file.offset_of(name)
        data[start : start + values.nbytes] = values.view(np.uint8)
    data.flush()


def table(verdicts: Iterable[Verdict]) -> str:
    """In Markdown. Files with the same verdict share a row."""
    names = defaultdict(list)
    for verdict in verdicts:
        agrees = not (verdict.refusal or verdict.is_wrong)
        names["agrees" if agrees else str(verdict)].append(verdict.name)
    rows = [f"| {why} | {len(its)} | {', '.join(its)} |\n" for why, its in sorted(names.items())]
    return "| Verdict | Files | Which |\n|---|---|---|\n" + "".join(rows)


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--page", type=click.Path(exists=True, path_type=Path), help="Update its table.")
def main(files: tuple[Path, ...], page: Path | None) -> None:
    """Compare our logits with upstream's on FILES. Exit with 1 if any are wrong."""
    verdicts = []
    for path in files:
        try:
            with pinned_engine() as upstream:
                verdicts.append(judge(path, upstream))
        except Error as error:
            raise click.UsageError(f"{path}: {error}") from None
        click.echo(f"{path.stem}: {verdicts[-1]}")
    if page:
        old = r"\| Verdict \| Files \| Which \|\n(\|.*\n)*"
        text = re.sub(old, lambda _: table(verdicts), page.read_text("utf-8"))
        with atomic_write(page) as partial:
            partial.write_text(text, "utf-8")
    raise SystemExit(any(verdict.is_wrong for verdict in verdicts))


if __name__ == "__main__":
    main()
