"""`refengine info`"""

import json
import math
from collections import Counter
from contextlib import suppress
from typing import Any

import click

from refengine.errors import ModelError
from refengine.memory.protocol import Layout
from refengine.memory.settings import Settings
from refengine.models.architectures import is_encoder, read_layout
from refengine.models.obstacles import obstacle_to_text, obstacles
from refengine.options import Params
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hub import find_gguf

from . import options
from .terminal import report, show

_KINDS = {
    "base": "attention",
    "swa": "sliding window",
    "mla": "latent attention (MLA)",
    "indexer": "indexer (DSA)",
    "compressed": "compressed blocks beside a window",
    "recurrent": "recurrent state",
}


@click.command()
@options.model
@options.quantize
@click.option("-c", "--ctx-size", default=4096, help="Cells in the cache; 0 for the model's.")
@click.option("-np", "--parallel", default=1, help="Sequences.")
@click.option("-kvu", "--kv-unified", is_flag=True, help="Sequences share one stream of cells.")
@options.swa_full
@options.engine
@options.as_json
def info(parallel: int, kv_unified: bool, as_json: bool, **flags: Any) -> None:
    """Describe a model, say whether it runs, and give its cache's size for these options."""
    source = options.one_model(flags["model"], flags["model_option"])
    file = GgufFile(find_gguf(source, flags["quantize"]))
    file.join_shards()
    with file.blamed():
        architecture = file.get("general.architecture", str)
        n_ctx_train = file.get(f"{architecture}.context_length", int, 0)
        name = file.get("general.name", str, "") or file.path.stem
    sizes = options.context_options(flags)
    sizes.update(n_seq_max=parallel, kv_unified=kv_unified)
    del sizes["n_threads"]

    layout, problems = {}, obstacles(file)
    with suppress(ModelError), file.blamed():  # what we cannot run can still be described
        layout = read_layout(file)
    settings = Params(**sizes).checked(max(n_ctx_train, 1), layout)
    facts: dict[str, Any] = {
        "name": name,
        "architecture": architecture,
        "parameters": sum(math.prod(file.shape(name)) for name in file.tensor_names()),
        "tensor_types": dict(Counter(map(file.type_of, file.tensor_names())).most_common()),
        "n_ctx_train": n_ctx_train,
        "chat_template": "tokenizer.chat_template" in file.metadata,
        "is_encoder": is_encoder(architecture),
        "cannot_run": problems[0] if problems else None,
        "obstacles": problems,
        "cannot_read_text": (no_text := obstacle_to_text(file)),
        "memory": (caches := _caches(layout, settings)),
        "cache_bytes": sum(cache["bytes"] for cache in caches.values()) if caches else None,
    }
    if as_json:
        show(json.dumps(facts, indent=2) + "\n")
        return

    lines = {
        "model": f"{name}: {architecture}, {facts['parameters']:,} parameters",
        "tensors": ", ".join(f"{n} {type}" for type, n in facts["tensor_types"].items()),
        "trained on": f"{n_ctx_train:,} tokens of context",
        "chat template": "yes" if facts["chat_template"] else "no",
        "can run": "no" if problems else "on token ids only" if no_text else "yes",
        "no text": no_text,
        "encoder": "it has no cache, and gives embeddings, not text" * facts["is_encoder"],
    }
    for name, cache in caches.items():
        window = f" of {cache['window']}" * bool(cache["window"])
        sizes_of = f"{cache['layers']} layers, {cache['cells']:,} cells, {cache['bytes']:,} bytes"
        lines[f"{name} cache"] = f"{cache['kind']}{window}: {sizes_of}"
    if total := facts["cache_bytes"]:
        lines["all caches"] = f"{total:,} bytes ({total / 2**20:,.1f} MiB)"
    for label, line in lines.items():
        if line:
            report(f"{label:<17}{line}")
    for problem in problems:
        report(f"{'cannot run':<17}{problem}")


def _caches(layout: Layout, settings: Settings) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "kind": _KINDS[name],
            "layers": len(shape.layers),
            "window": shape.window.size,
            "cells": shape.n_cells(settings),
            "bytes": shape.n_bytes(settings),
        }
        for name, shape in layout.items()
    }
