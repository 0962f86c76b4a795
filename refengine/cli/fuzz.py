"""`refengine fuzz`"""

import json
import math
import shlex
import time
from pathlib import Path
from typing import Any

import click

from refengine.quirks.names import QUIRKS

from . import options
from .terminal import progress, report, say, show


@click.command()
@options.target
@click.option("-s", "--seed", default=0, help="The same seed tries the same scenarios.")
@click.option("--time", "seconds", type=click.IntRange(1), default=60, help="Seconds in all.")
@click.option("--operations", type=click.IntRange(1), help="Stop after this many steps.")
@click.option("--arch", "kinds", multiple=True, help="Only this architecture; can be repeated.")
@click.option("--known/--no-known", default=True, help="Recognise upstream's known defects.")
@options.exact_layout
@options.findings_folder
@options.as_json
def fuzz(
    seed: int,
    seconds: int,
    operations: int | None,
    kinds: tuple[str, ...],
    known: bool,
    exact_layout: bool,
    out: Path,
    as_json: bool,
    **target_options: Any,
) -> int:
    """Compare an engine with ours on random scenarios. Shrink and save any that diverges."""
    from refengine.oracle.engines.process import time_limit
    from refengine.oracle.search.fuzz import Fuzzer, defects_of, warm_up
    from refengine.oracle.tiny.variants import VARIANTS

    target, findings = options.other_engine(target_options), []
    for kind in set(kinds) - VARIANTS.keys():
        raise click.UsageError(f"--arch {kind}: there are {', '.join(VARIANTS)}")
    warm_up()
    fuzzer, end = None, time.monotonic() + seconds
    with (
        target.running() as engine,
        time_limit(engine, seconds),
        progress(total=operations, unit="step") as bar,
    ):
        defects, untried = defects_of(engine, seconds / 2) if known else (set(), set())
        if defects:
            say(f"setting aside its known defects: {', '.join(sorted(defects))}")
        fuzzer = Fuzzer(engine, defects, kinds, exact_layout, untried)
        for found in fuzzer.search(
            seed,
            seconds=end - time.monotonic(),
            most=operations or math.inf,
            on_case=lambda: bar.update(fuzzer.n_spent - bar.n),
        ):
            needed = [word for name in fuzzer.needed_by(found) for word in ("--quirk", name)]
            about = f"Found by fuzzing with seed {seed}: {found.detail}"
            path = found.case.save(out, found.defect or "divergence", about)
            rerun = shlex.join(["refengine", "diff", str(path), *target.flags(), *needed])
            n_steps = len(found.case.calls)
            findings.append(
                {"file": str(path), "steps": n_steps, "detail": found.detail}
                | {"defect": found.defect, "rerun": rerun}
            )
            if not as_json:
                what = (
                    f"{found.defect} ({QUIRKS[found.defect]})" if found.defect else "a divergence"
                )
                report(f"found {what} in {n_steps} steps: {found.detail}")
                report(f"  rerun: {rerun}")

    if (waited := getattr(engine, "longest_cut_short", 0)) > seconds / 4:
        say(
            f"warning: time ran out when the engine had spent {waited:.0f} s on one request; "
            "with a shorter --timeout, that would be reported as a hang"
        )
    too_slow = f"nothing was checked: the engine finished no scenario within {seconds} s"
    if not fuzzer:
        raise click.UsageError(too_slow)
    set_aside = sorted(fuzzer.known - {finding["defect"] for finding in findings})
    totals = {"operations": fuzzer.n_spent, "scenarios": fuzzer.n_scenarios}
    totals["put down to noise"] = fuzzer.n_noisy
    if as_json:
        show(json.dumps(totals | {"known": set_aside, "findings": findings}, indent=2) + "\n")
    else:
        report(", ".join(f"{n} {what}" for what, n in (totals | {"found": len(findings)}).items()))
    if not fuzzer.n_spent and not findings:
        idle = "nothing was checked: the engine supported no scenario"
        raise click.UsageError(idle if fuzzer.n_scenarios else too_slow)
    return int(bool(findings))
