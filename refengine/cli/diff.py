"""`refengine diff`"""

import json
import math
from dataclasses import asdict
from typing import Any

import click

from . import options
from .terminal import report, show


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
    from refengine.oracle.search.diff import first_divergence

    target = options.other_engine(target_options)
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
