"""`refengine record`

The oracle is imported inside the command, so that running a model does not wait for it.
"""

from pathlib import Path

import click

from .terminal import progress, report, say


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--arch",
    "architectures",
    multiple=True,
    metavar="NAME",
    help="Record every golden of one architecture. It can be repeated.",
)
@click.option("--missing", is_flag=True, help="With --arch: only those that do not exist yet.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="With --arch: write the folders here.  [default: among the built-in goldens]",
)
def record(
    paths: tuple[Path, ...], architectures: tuple[str, ...], missing: bool, out: Path | None
) -> int:
    """Ask upstream, and write its answers into golden files. It needs the `upstream` extra.

    PATHS are golden files that hold their questions, or folders of them. With --arch the questions
    are generated, and the exit code is 1 if our engine disagrees with upstream on any.
    """
    from refengine.oracle.engines.upstream import pinned_engine
    from refengine.oracle.formats import goldens
    from refengine.oracle.formats.scenario import Scenario
    from refengine.oracle.matrix import recorder
    from refengine.oracle.matrix.choices import with_clear_choices
    from refengine.oracle.matrix.table import goldens_of

    if bool(paths) == bool(architectures):
        raise click.UsageError("give either the PATHS of golden files or --arch NAME")
    if paths and (missing or out):
        raise click.UsageError("--missing and --out go with --arch; PATHS are recorded in place")
    files: dict[Path, Scenario | None] = dict.fromkeys(goldens.find(paths))
    for architecture in architectures:
        for name, scenario in goldens_of(architecture).items():
            path = (out or goldens.BUILT_IN) / f"{name}.json"
            if not (missing and path.exists()):
                files[path] = scenario
    if not files:
        say("nothing was recorded: no golden is missing")
        return 0

    n_disagreeing = 0
    with pinned_engine() as pinned:
        for path, questions in progress(files.items(), unit="file"):
            path.parent.mkdir(parents=True, exist_ok=True)
            if questions and questions.logits_only:
                questions = with_clear_choices(questions)
            recorder.record(path, pinned, questions)
            report(f"recorded {path}")
            for result in (found := recorder.disagreements(path)):
                report(f"  our engine disagrees with upstream on {result.name}: {result.detail}")
            n_disagreeing += bool(found)
    if n_disagreeing:
        say(
            f"our engine disagrees with upstream on {n_disagreeing} of {len(files)} files, which "
            "hold upstream's answers; `refengine diff FILE --upstream` shows where they part"
        )
    # Writing down a disagreement is often the very purpose of recording a file of one's own.
    return int(bool(n_disagreeing and architectures))
