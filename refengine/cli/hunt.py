"""`refengine diff` and `refengine fuzz`"""

import json
import math
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from refengine.quirks import QUIRKS

from . import options
from .terminal import progress, report, say, show


def _other_engine(target_options: dict[str, Any]) -> Any:
    from refengine.oracle.targets import Target

    if (target := Target(**target_options)).is_ours:
        raise click.UsageError("name the engine to compare: --lib, --engine or --upstream")
    return target


@click.command()
@click.argument("subject", metavar="SCENARIO|MODEL", required=False)
@click.option("-m", "--model", help="MODEL, given as an option.")
@options.quantize
@options.prompt
@options.target
@click.option("--quirk", "quirks", multiple=True, metavar="NAME", help="Reproduce this defect.")
@click.option("-v", "--verbose", is_flag=True, help="Show every tensor's error in the last decode.")
@options.as_json
def diff(
    subject: str | None,
    model: str | None,
    quantize: str | None,
    prompt: str | None,
    file: Any,
    quirks: tuple[str, ...],
    verbose: bool,
    as_json: bool,
    **target_options: Any,
) -> int:
    """Name the first step, layer and tensor at which an engine and ours diverge.

    SCENARIO is a file or a built-in golden's name. With -p or -f, give a MODEL instead.
    """
    from refengine.oracle.diff import first_divergence

    target = _other_engine(target_options)
    scenario, loaded = options.scenario_or_prompt(
        options.one_model(subject, model), quantize, prompt, file
    )
    with target.running() as engine:
        found = first_divergence(scenario, engine, loaded, quirks)

    if as_json:
        errors = [(*place, e if math.isfinite(e) else None) for *place, e in found.errors]
        show(json.dumps(asdict(found) | {"errors": errors}, indent=2) + "\n")
        return int(found.step is not None)
    for layer, name, error in found.errors if verbose else ():
        report(f"layer {layer:<3} {name:<10} NMSE {error:.1e}")
    if found.layout:
        report(f"layout: {found.layout}")
    if found.tensor:
        report(f"first divergence: step {found.step} (decode): {found.tensor}")
    if found.symptom:
        report(f"{'symptom' if found.tensor else 'first divergence'}: {found.symptom}")
    if found.step is None:
        report(f"no divergence in {len(scenario.steps)} steps and {found.n_tensors} tensors")
    return int(found.step is not None)


@click.command()
@options.target
@click.option("-s", "--seed", default=0, help="The same seed tries the same scenarios.")
@click.option("--time", "seconds", type=click.IntRange(1), default=60, help="Seconds to search.")
@click.option("--operations", type=click.IntRange(1), help="Stop after this many steps.")
@click.option("--arch", "kinds", multiple=True, help="Only this architecture; can be repeated.")
@click.option("--known/--no-known", default=True, help="Recognise upstream's known defects.")
@options.exact_layout
@click.option(
    "-o",
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="findings",
    help="Where to save scenarios.",
)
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
    from refengine.oracle import documents
    from refengine.oracle.fuzz import Fuzzer, defects_of
    from refengine.oracle.tiny_recipes import VARIANTS

    target, findings = _other_engine(target_options), []
    for kind in set(kinds) - VARIANTS.keys():
        raise click.UsageError(f"--arch {kind}: there are {', '.join(VARIANTS)}")
    with target.running() as engine, progress(total=operations, unit="step") as bar:
        defects = sorted(defects_of(engine)) if known else []
        if defects:
            say(f"setting aside its known defects: {', '.join(defects)}")
        fuzzer = Fuzzer(engine, defects, kinds, exact_layout)
        limits = seconds, operations or math.inf
        for found in fuzzer.search(seed, *limits, lambda: bar.update(fuzzer.n_operations - bar.n)):
            needed = [word for name in fuzzer.needed_by(found) for word in ("--quirk", name)]
            found.scenario.about = f"Found by fuzzing with seed {seed}: {found.detail}"
            out.mkdir(parents=True, exist_ok=True)
            documents.save(found.scenario, path := out / f"{found.name}.json")
            rerun = shlex.join(["refengine", "diff", str(path), *target.flags(), *needed])
            n_steps = len(found.scenario.steps)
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

    totals = {"operations": fuzzer.n_operations, "scenarios": fuzzer.n_scenarios}
    totals["put down to noise"] = fuzzer.n_noisy
    if as_json:
        show(json.dumps(totals | {"known": defects, "findings": findings}, indent=2) + "\n")
    else:
        report(", ".join(f"{n} {what}" for what, n in (totals | {"found": len(findings)}).items()))
    if not fuzzer.n_operations and not findings:
        raise click.UsageError("nothing was checked: the engine supported no scenario")
    return int(bool(findings))
