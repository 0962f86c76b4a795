"""`refengine perplexity`"""

import json
import math
from typing import Any

import click
import numpy as np

from refengine.context import Context
from refengine.errors import ModelError
from refengine.models.model import Model
from refengine.text.perplexity import chunks_of, surprises

from . import options
from .terminal import progress, report, show


@click.command()
@options.model
@options.quantize
@options.prompt
@click.option("-c", "--ctx-size", default=512, help="Tokens in a chunk.")
@click.option("--chunks", type=click.IntRange(1), help="Score only this many.")
@options.engine
@options.kernels
@options.as_json
def perplexity(chunks: int | None, as_json: bool, **flags: Any) -> None:
    """Score the second half of each chunk of a text, as llama-perplexity does. Lower is better."""
    text = options.one_prompt(flags["prompt"], flags["file"])
    model = Model.load(options.one_model(flags["model"], flags["model_option"]), flags["quantize"])
    size, tokenizer = flags["ctx_size"] or model.n_ctx_train, model.tokenizer
    parts = chunks_of(tokenizer.encode(text), size, tokenizer._opening())[:chunks]
    ctx = Context(model, **options.context_options(flags), kernels=flags["kernels"])

    values = np.array([x for part in progress(parts, unit="chunk") for x in surprises(ctx, part)])
    if not values.mean() < 700:
        raise ModelError("the perplexity is not finite: the model's weights may be damaged")
    result = math.exp(values.mean())
    error = result * float(values.std()) / math.sqrt(max(len(values) - 1, 1))
    if as_json:
        facts = {"perplexity": result, "error": error, "tokens": len(values), "chunks": len(parts)}
        show(json.dumps(facts, indent=2) + "\n")
    else:
        scope = f"{len(values)} tokens in {len(parts)} chunks of {size}"
        report(f"perplexity {result:.4f} +/- {error:.4f}, over {scope}")
