"""`refengine run`"""

import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import TextIO

import click

from refengine.context import Context
from refengine.models.model import Model
from refengine.text.generation import as_text, generate
from refengine.text.sampling import Sampler

from . import options
from .terminal import say, show


@click.command()
@options.model
@options.quantize
@options.prompt
@click.option(
    "-n", "--n-predict", type=click.IntRange(-1, 2**62), default=-1, help="Most tokens to write."
)
@click.option("-c", "--ctx-size", default=4096, help="Cells in the cache; 0 for the model's own.")
@click.option(
    "--keep",
    type=click.IntRange(-1),
    default=0,
    help="Prompt tokens that survive a shift; -1 for all. The first always does.",
)
@click.option("--context-shift/--no-context-shift", default=True, help="When the context fills.")
@click.option("--temp", default=0.8, help="0 always takes the likeliest token.")
@click.option("--top-k", default=40, help="0 turns it off.")
@click.option("--top-p", default=0.95, help="1 turns it off.")
@click.option("--min-p", default=0.05, help="0 turns it off.")
@click.option("-s", "--seed", type=click.IntRange(-1), default=-1, help="-1 picks one at random.")
@click.option("--ignore-eos", is_flag=True, help="Never let the model end the text.")
@click.option(
    "--parse-special/--no-parse-special",
    default=True,
    help="Read <|im_end|> and the like in the prompt as special tokens.",
)
@click.option("--display-prompt/--no-display-prompt", default=True, help="Print the prompt too.")
@options.engine
@options.kernels
def run(
    model: str | None,
    model_option: str | None,
    quantize: str | None,
    prompt: str | None,
    file: TextIO | None,
    n_predict: int,
    ctx_size: int,
    keep: int,
    context_shift: bool,
    temp: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
    ignore_eos: bool,
    parse_special: bool,
    display_prompt: bool,
    threads: int | None,
    ubatch_size: int,
    cache_type_k: str,
    cache_type_v: str,
    kernels: str,
) -> None:
    """Continue a prompt. MODEL is a GGUF file, or a Hugging Face id or folder."""
    source, text = options.one_model(model, model_option), options.one_prompt(prompt, file)
    loaded = Model.load(source, quantize)
    tokenizer, seed = loaded.tokenizer, secrets.randbits(32) if seed < 0 else seed
    endings = tokenizer.end_of_generation
    sampler = Sampler(temp, top_k, top_p, min_p, seed, banned=endings if ignore_eos else ())
    ctx = Context(
        loaded,
        n_ctx=ctx_size,
        n_ubatch=ubatch_size,
        type_k=cache_type_k,
        type_v=cache_type_v,
        n_threads=threads,
        kernels=kernels,
    )
    ids = tokenizer.encode(text, parse_special=parse_special)
    tokens = takewhile(
        lambda id: id not in endings, generate(ctx, ids, sampler, keep, context_shift)
    )

    times = [time.perf_counter()]
    pieces = as_text(tokenizer, _timed(islice(tokens, None if n_predict < 0 else n_predict), times))
    first = next(pieces, "")  # before anything is shown, since this is what can fail or compile
    try:
        show((text if display_prompt else "") + first)
        for piece in pieces:
            show(piece)
    finally:
        show("\n")
    say(_summary(len(ids), times) + (f"; seed {seed}" if temp else ""))


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _summary(n_prompt: int, times: list[float]) -> str:
    """`times` has the start, then the moment of each token."""
    summary = f"{n_prompt} prompt tokens, {len(times) - 1} generated"
    if len(times) > 2:
        rate = (len(times) - 2) / (times[-1] - times[1])
        summary += f": the first after {times[1] - times[0]:.2f} s, then {rate:.0f} a second"
    return summary
