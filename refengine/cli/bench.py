"""`refengine bench`"""

import json
from contextlib import nullcontext
from dataclasses import asdict

import click
from llvmlite.binding import get_host_cpu_name

from refengine.kernels.api import default_threads
from refengine.kernels.target import LOWERING
from refengine.models.model import Model

from . import options
from .terminal import progress, report, say, show

_TOKENS = click.IntRange(0, 2**17)


@click.command()
@options.model
@options.quantize
@click.option("-p", "--n-prompt", type=_TOKENS, default=512, help="Tokens in the prompt test.")
@click.option("-n", "--n-gen", type=_TOKENS, default=64, help="Tokens in the generation test.")
@click.option("-r", "--repetitions", type=click.IntRange(1), default=7, help="Rounds to time.")
@options.engine
@options.as_json
def bench(
    model: str | None,
    model_option: str | None,
    quantize: str | None,
    n_prompt: int,
    n_gen: int,
    repetitions: int,
    threads: int | None,
    ubatch_size: int,
    cache_type_k: str,
    cache_type_v: str,
    as_json: bool,
) -> None:
    """Time a prompt and generation, taking turns with upstream if it is installed."""
    from refengine.bench import contest, workloads  # not needed, so not imported, to run a model
    from refengine.oracle.scenario import Options
    from refengine.oracle.upstream import Upstream, why_unavailable

    work = [w for w in (workloads.prompt(n_prompt), workloads.generation(n_gen)) if w.n_tokens]
    if not work or not 0 <= ubatch_size < 2**31:
        raise click.UsageError("-p or -n must be above 0, and -ub no less than 0")
    loaded, threads = (
        Model.load(options.one_model(model, model_option), quantize),
        threads or default_threads(),
    )
    settings = Options(
        n_ctx=max(n_prompt, n_gen),
        n_ubatch=ubatch_size,
        type_k=cache_type_k,
        type_v=cache_type_v,
        flash_attn=True,
    )
    if missing := why_unavailable():
        say(f"skipping the comparison: {missing}")
    with (
        nullcontext() if missing else Upstream() as upstream,
        progress(total=len(work) * (repetitions + 1), unit="round") as bar,
    ):
        rows = list(
            contest.contest(loaded, work, settings, threads, repetitions, upstream, bar.update)
        )

    setup = {"model": loaded.path.name, "cpu": get_host_cpu_name(), "simd": LOWERING}
    setup |= {"threads": threads, "rounds": repetitions}
    if as_json:
        show(json.dumps(setup | {"results": [asdict(row) for row in rows]}, indent=2) + "\n")
        return
    report(", ".join(f"{key} {value}" for key, value in setup.items()))
    report(f"{'tokens/s':<10}{'refengine':>10}{'upstream':>10}  ratio (lowest to highest)")
    for row in rows:
        theirs = f"{'skipped':>10}"
        if row.ratio_range:
            low, high = row.ratio_range
            theirs = f"{row.upstream:>10.1f}  {row.ratio:.2f}x ({low:.2f} to {high:.2f})"
        report(f"{row.workload:<10}{row.ours:>10.1f}{theirs}")
