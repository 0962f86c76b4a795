"""`refengine diff`"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from refengine.errors import ModelError
from refengine.quirks.names import QUIRKS

from . import options
from .terminal import report, say, show

_N_SEEDED = 32  # tokens, for a model with no prompt


@click.command()
@click.argument("subject", metavar="GOLDEN|MODEL", required=False)
@click.option("-m", "--model", help="MODEL, given as an option.")
@options.quantize
@options.prompt
@options.target
@click.option("--against", metavar="BUILD", help="Compare with this build, or upstream, not ours.")
@click.option("--quirk", "quirks", multiple=True, metavar="NAME", help="Reproduce this defect.")
@click.option("-v", "--verbose", is_flag=True, help="Show every tensor's error in the last decode.")
@options.as_json
def diff(
    subject: str | None,
    model: str | None,
    quantize: str | None,
    prompt: str | None,
    file: Any,
    against: str | None,
    quirks: tuple[str, ...],
    verbose: bool,
    as_json: bool,
    **target_options: Any,
) -> int:
    """Name the first step, layer and tensor at which an engine and ours diverge.

    GOLDEN is a file or a built-in golden's name. With -p or -f, give a MODEL instead. With
    --against, two builds are compared, and MODEL may be of any architecture that they run.
    """
    from refengine.oracle.search.diff import first_divergence
    from refengine.oracle.search.kernel_diff import kernel_cases_named, kernel_diff

    target, subject = options.other_engine(target_options), options.one_model(subject, model)
    if against is not None and quirks:
        raise click.UsageError("--quirk is for our engine, which --against replaces")
    is_model = prompt is not None or file is not None or subject.lower().endswith(".gguf")
    if not is_model and (checks := kernel_cases_named(subject)):
        with target.running() as engine, _reference(target, against) as reference:
            return _tell_kernels([kernel_diff(c, engine, reference) for c in checks], as_json)

    if is_model and against is not None:
        scenario, loaded = _on_any_model(subject, quantize, prompt, file)
    else:
        scenario, loaded = options.scenario_or_prompt(subject, quantize, prompt, file)
    with target.running() as engine, _reference(target, against) as reference:
        if target.url:
            from refengine.oracle.server_checks import fitted

            scenario = fitted(scenario, loaded, engine)
        found = first_divergence(scenario, engine, loaded, quirks, reference)
        declared = engine.capabilities().arithmetic
    if as_json:
        errors = [(*place, _finite(error)) for *place, error in found.errors]
        fields = vars(found) | {"errors": errors, "worst": _finite(found.worst)}
        show(json.dumps(fields, indent=2, default=str) + "\n")  # mismatches go in words
    else:
        _tell(found, len(scenario.steps), verbose)
        if found.step is None and found.worst and not declared.sums:
            say(
                f"The largest NMSE was {found.worst:.0e}. The bounds allowed for any arithmetic: "
                "--sums and --activations tighten them."
            )
    return int(found.step is not None)


@contextmanager
def _reference(target: Any, against: str | None) -> Iterator[Any]:
    """The other build, which gets the same flags. None stands for our engine."""
    if against is None:
        yield None
        return
    is_build = bool(against) and Path(against).exists()
    if not is_build and against != "upstream":
        raise click.UsageError(f"--against: {against!r} does not exist, and is not 'upstream'")
    lib = Path(against) if is_build else None
    with replace(
        target, lib=lib, upstream=not is_build, engine=None, url=None, include=()
    ).running() as other:
        yield other


def _on_any_model(
    subject: str, quantize: str | None, prompt: str | None, file: Any
) -> tuple[Any, Any]:
    from refengine.oracle.formats.scenario import Run, decoding
    from refengine.oracle.search.any_model import AnyModel
    from refengine.weights.hub import find_gguf

    model = AnyModel(find_gguf(subject, quantize))
    if prompt is not None or file is not None:
        text = options.one_prompt(prompt, file)
        try:
            return decoding(model.tokenizer.encode(text, parse_special=True)), model
        except ModelError as error:
            say(f"using {_N_SEEDED} seeded tokens in place of the prompt: {error}")
    return decoding(Run(count=_N_SEEDED).ids(0, 0, model.n_vocab)), model


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _tell(found: Any, n_steps: int, verbose: bool) -> None:
    for (layer, name, error), bound in zip(found.errors, found.bounds, strict=True):
        if verbose:
            report(f"layer {layer:<3} {name:<10} NMSE {error:.1e}  bound {bound:.0e}")
    for defect in found.defects:
        report(f"known defect {defect}: {QUIRKS[defect]}")
    if found.layout:
        report(f"layout: {found.layout}")
    if found.tensor:
        report(f"first divergence: step {found.step} (decode): {found.tensor}")
    if found.symptom:
        report(f"{'symptom' if found.tensor else 'first divergence'}: {found.symptom}")
    if found.step is None:
        beyond = "" if found.noise is None else ", beyond the noise measured in this run"
        report(f"no divergence in {n_steps} steps and {found.n_tensors} tensors{beyond}")


def _tell_kernels(diffs: list[Any], as_json: bool) -> int:
    if as_json:
        show(json.dumps({"cases": list(map(asdict, diffs))}, indent=2) + "\n")
    for each in () if as_json else diffs:
        report(f"{each.status} {each.name}" + (f": {each.detail}" if each.detail else ""))
        for line in each.values:
            report(f"  {line}")
    if all(each.status == "unsupported" for each in diffs):
        raise click.UsageError("nothing was compared: the engine does not offer this kernel")
    return int(any(each.status == "failed" for each in diffs))
