"""`refengine check` and `refengine record`"""

import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import click

from . import options
from .terminal import progress, report, show

_PATHS = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("paths", nargs=-1, type=_PATHS)
@click.option("-k", "keyword", default="", help="Only goldens whose name contains this.")
@click.option("--upstream", "use_upstream", is_flag=True, help="Check upstream itself, not us.")
@click.option("-v", "--verbose", is_flag=True, help="List what passed too.")
@options.kernels
@options.as_json
def check(
    paths: tuple[Path, ...],
    keyword: str,
    use_upstream: bool,
    verbose: bool,
    kernels: str,
    as_json: bool,
) -> int:
    """Check the engine against answers recorded from upstream.

    PATHS are golden files, or folders of them. Without any, the built-in goldens are used.
    """
    from refengine.oracle import goldens  # not needed, so not imported, to run a model
    from refengine.oracle.upstream import Upstream

    results = []
    with ExitStack() as cleanup:
        engine: goldens.OurEngine | goldens.UpstreamEngine = goldens.OurEngine(kernels)
        if use_upstream:
            engine = goldens.UpstreamEngine(cleanup.enter_context(Upstream()))
        for path in progress(goldens.find(paths or [goldens.BUILT_IN]), unit="file"):
            for result in goldens.check(path, engine, keyword):
                results.append(result)
                if not as_json and (verbose or result.status != "passed"):
                    report(f"{result.status} {result.name}: {result.detail}".removesuffix(": "))

    tally = Counter(result.status for result in results)
    counts = {status: tally[status] for status in ("passed", "failed", "skipped")}
    if as_json:
        show(json.dumps(counts | {"results": [asdict(r) for r in results]}, indent=2) + "\n")
    else:
        report(", ".join(f"{n} {status}" for status, n in counts.items()))
    if not counts["passed"] and not counts["failed"]:
        raise click.UsageError("nothing was checked: no golden with recorded answers was selected")
    return 1 if counts["failed"] else 0


@click.command()
@click.argument("paths", nargs=-1, required=True, type=_PATHS)
def record(paths: tuple[Path, ...]) -> None:
    """Ask upstream, and write its answers into golden files. It needs the `upstream` extra."""
    from refengine.oracle import goldens
    from refengine.oracle.upstream import Upstream

    with Upstream() as upstream:
        for path in progress(goldens.find(paths), unit="file"):
            goldens.record(path, goldens.UpstreamEngine(upstream))
            report(f"recorded {path}")
