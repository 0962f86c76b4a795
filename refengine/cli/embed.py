"""`refengine embed`"""

import json
from typing import Any

import click
import numpy as np

from refengine.embedder import Embedder, normalized
from refengine.errors import ModelError
from refengine.kernels.jit import Floats
from refengine.models.model import Model
from refengine.models.pooling import POOLING_TYPES

from . import options
from .terminal import progress, show


@click.command()
@options.model
@options.quantize
@options.adapters
@options.prompt
@click.option("--prompt-name", help="Which of the model's own prompts goes before each input.")
@click.option("--pooling", type=click.Choice(POOLING_TYPES), help="[default: the model's]")
@click.option(
    "--embd-normalize",
    type=click.IntRange(-1, 2**31 - 1),
    help="-1 for none, 0 for the range of int16, or the p of a p-norm.  [default: the model's]",
)
@click.option("--embd-separator", default="\n", help="Between inputs.", show_default="newline")
@click.option(
    "--cls-separator", default="\t", help="Between a query and its document.", show_default="tab"
)
@click.option(
    "--embd-output-format",
    type=click.Choice(["array", "json", "json+", "raw"]),
    help="json is OpenAI's shape, json+ adds cosine similarities, and raw is only the numbers.",
)
@click.option("-c", "--ctx-size", default=0, help="Most tokens in one input; 0 for the model's.")
@click.option("-t", "--threads", type=options.THREADS, help="-1 for every core.")
@options.kernels
@options.as_json
def embed(
    embd_normalize: int | None, embd_output_format: str | None, as_json: bool, **flags: Any
) -> None:
    """Print the embedding of each line of a text, or a reranker's score for it."""
    text = options.one_prompt(flags["prompt"], flags["file"])
    if not flags["embd_separator"] or not flags["cls_separator"]:
        raise click.UsageError("a separator cannot be empty")
    if as_json and embd_output_format in ("array", "raw"):
        raise click.UsageError(f"--json does not go with --embd-output-format {embd_output_format}")
    source = options.one_model(flags["model"], flags["model_option"])
    embedder = Embedder(
        Model.load(source, flags["quantize"], **options.load_options(flags)),
        pooling=flags["pooling"],
        n_ctx=flags["ctx_size"],
        n_threads=flags["threads"],
        kernels=flags["kernels"],
    )

    ranks, inputs = embedder.pooling == "rank", []
    for line in text.split(flags["embd_separator"]):
        query, separator, document = line.partition(flags["cls_separator"])
        if ranks and separator:
            inputs.append(embedder.tokenize(query, document, flags["prompt_name"]))
        else:
            inputs.append(embedder.tokenize(line, prompt_name=flags["prompt_name"]))
    norm = None if ranks else embd_normalize  # None leaves it to the model
    with progress(total=sum(len(embedder.cut(ids)) for ids in inputs), unit="token") as bar:
        results = embedder.embed(
            inputs,
            normalize=None if norm is None else False,
            on_progress=lambda done, _: bar.update(done - bar.n),
        )
    rows = np.vstack(results)  # a token's, with "none"
    rows = rows if norm is None else normalized(rows, norm)
    if not np.isfinite(rows).all():
        raise ModelError("the embeddings are not finite: the model's weights may be damaged")

    format = embd_output_format or ("json" if as_json else None)
    if format in (None, "raw"):
        for i, row in enumerate(rows):
            label = "" if format else f"{'rerank score' if ranks else 'embedding'} {i}: "
            show(label + " ".join(map(str, row)) + "\n")
    else:
        show(json.dumps(_numbers(rows) if format == "array" else _document(rows, format)) + "\n")


def _numbers(rows: Floats) -> list[list[float]]:
    """With the fewest digits that give each float32 back."""
    return [[float(str(value)) for value in row] for row in rows]


def _document(rows: Floats, format: str) -> dict[str, Any]:
    data = [
        {"object": "embedding", "index": i, "embedding": row}
        for i, row in enumerate(_numbers(rows))
    ]
    document: dict[str, Any] = {"object": "list", "data": data}
    if format == "json+" and len(rows) > 1:
        units = normalized(rows, 2).astype(np.float64)
        document["cosineSimilarity"] = (units @ units.T).round(6).tolist()
    return document
