"""`refengine check`

The oracle is imported inside the command, so that running a model does not wait for it.
"""

import re
from pathlib import Path
from typing import Any

import click

from . import options
from .terminal import progress, report, say, show

_PATHS = click.Path(exists=True, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, path_type=Path)


def _shard(_: Any, __: Any, text: str) -> slice:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{text!r} is not I/N with I from 1 to N")
    return slice(int(match[1]) - 1, None, int(match[2]))


@click.command()
@click.argument("paths", nargs=-1, type=_PATHS)
@options.target
@click.option(
    "-fa",
    "--flash-attn",
    type=click.Choice(["on", "off"]),
    help="[default: as each scenario says]",
)
@click.option("-k", "keyword", default="", help="Only goldens whose name contains this.")
@click.option("--shard", default="1/1", metavar="I/N", callback=_shard, help="Only this share.")
@click.option("--strict", is_flag=True, help="Fail on upstream's known defects too.")
@options.exact_layout
@click.option("--baseline", type=_PATHS, help="Accept the failures listed in this file.")
@click.option("--write-baseline", type=_OUTPUT, help="List this run's failures, and accept them.")
@click.option("--junit", type=_OUTPUT, help="Write a JUnit XML report too.")
@click.option(
    "--export",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the goldens, their models and the schemas here, and check nothing.",
)
@click.option("-v", "--verbose", is_flag=True, help="A line for every golden.")
@options.as_json
def check(
    paths: tuple[Path, ...],
    flash_attn: str | None,
    keyword: str,
    shard: slice,
    strict: bool,
    exact_layout: bool,
    baseline: Path | None,
    write_baseline: Path | None,
    junit: Path | None,
    export: Path | None,
    verbose: bool,
    as_json: bool,
    **target_options: Any,
) -> int:
    """Check an engine, by default ours, against answers recorded from upstream.

    PATHS are golden files, or folders of them. Without any, the built-in goldens are used.
    """
    from refengine.oracle.compare import checking, reports
    from refengine.oracle.engines.targets import Target
    from refengine.oracle.export import export as write_export
    from refengine.oracle.formats import documents

    target, checks = Target(**target_options), checking.collect(paths, keyword)[shard]
    if not checks:
        raise click.UsageError("nothing was checked: no golden was selected")
    if export:
        report(f"exported {write_export(checks, export)} golden files to {export}")
        return 0
    for path in filter(None, (junit, write_baseline)):  # now, and not after a long run
        if not path.parent.is_dir():
            raise click.UsageError(f"{path}: there is no such folder")

    policy = reports.Policy(
        strict, exact_layout, reports.Baseline.load(baseline) if baseline else None
    )
    flags = target.flags() + ["--strict"] * strict + ["--exact-layout"] * exact_layout
    flags += ["-fa", flash_attn] if flash_attn else []
    reruns = {each.name: reports.rerun_command(each, bool(paths), flags) for each in checks}
    results = []
    with target.running() as engine:
        setting = None if flash_attn is None else flash_attn == "on"
        for result in checking.run_all(progress(checks, unit="golden"), engine, setting):
            results.append(result := policy.judge(result))
            if not as_json and (verbose or policy.fails(result) or result.status == "skipped"):
                report(reports.describe(result))
                if policy.fails(result) and result.name in reruns:
                    report(f"  rerun: {reruns[result.name]}")

    if as_json:
        show(reports.as_json(results, policy, reruns) + "\n")
    for line in () if as_json else reports.summary(results, policy):
        report(line)
    if junit:
        documents.write(reports.as_junit(results, policy, reruns), junit)
    if not reports.checked_anything(results):
        raise click.UsageError("nothing was checked: every golden was unsupported or skipped")
    if write_baseline and results[0].name != "hello":
        documents.save(accepted := policy.baseline_for(results), write_baseline)
        say(f"{write_baseline} accepts {len(accepted.accepted)} failures")
        return 0
    return int(any(map(policy.fails, results)))
