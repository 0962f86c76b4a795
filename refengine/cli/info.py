"""`refengine info`"""

import json
import math
from collections import Counter
from typing import Any

import click

from refengine.errors import ModelError
from refengine.memory.layout import Layout, RecurrentShape, Settings
from refengine.models.architectures import read_layout
from refengine.models.model import Model
from refengine.options import checked_settings
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hub import find_gguf

from . import options
from .terminal import report, show

_KINDS = {
    "base": "attention",
    "swa": "sliding window",
    "mla": "latent attention (MLA)",
    "indexer": "indexer (DSA)",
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
    """Describe a model, and give the exact size of its cache for these options."""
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
    settings = checked_settings(max(n_ctx_train, 1), **sizes)

    layout, problem = {}, None
    try:  # what we cannot run can still be described
        layout = read_layout(file)
        Model(file)
    except ModelError as error:
        problem = str(error).removeprefix(f"{file.path}: ")
    facts: dict[str, Any] = {
        "name": name,
        "architecture": architecture,
        "parameters": sum(math.prod(file.shape(name)) for name in file.tensor_names()),
        "tensor_types": dict(Counter(map(file.type_of, file.tensor_names())).most_common()),
        "n_ctx_train": n_ctx_train,
        "chat_template": "tokenizer.chat_template" in file.metadata,
        "cannot_run": problem,
        "memory": (leaves := _leaves(layout, settings)),
        "cache_bytes": sum(leaf["bytes"] for leaf in leaves.values()) if leaves else None,
    }
    if as_json:
        show(json.dumps(facts, indent=2) + "\n")
        return

    lines = {
        "model": f"{name}: {architecture}, {facts['parameters']:,} parameters",
        "tensors": ", ".join(f"{n} {type}" for type, n in facts["tensor_types"].items()),
        "trained on": f"{n_ctx_train:,} tokens of context",
        "chat template": "yes" if facts["chat_template"] else "no",
        "cannot run": problem,
    }
    for name, leaf in leaves.items():
        window = f" of {leaf['window']}" * bool(leaf["window"])
        sizes_of = f"{leaf['layers']} layers, {leaf['cells']:,} cells, {leaf['bytes']:,} bytes"
        lines[f"{name} cache"] = f"{leaf['kind']}{window}: {sizes_of}"
    if total := facts["cache_bytes"]:
        lines["all caches"] = f"{total:,} bytes ({total / 2**20:,.1f} MiB)"
    for label, line in lines.items():
        if line:
            report(f"{label:<17}{line}")


def _leaves(layout: Layout, settings: Settings) -> dict[str, dict[str, Any]]:
    leaves = {}
    for name, shape in layout.items():
        cells, window = settings.n_seq_max, 0
        if not isinstance(shape, RecurrentShape):
            cells, window = settings.n_streams * shape.n_cells(settings), shape.window.size
        leaves[name] = {"kind": _KINDS[name], "layers": len(shape.layers), "window": window}
        leaves[name] |= {"cells": cells, "bytes": shape.n_bytes(settings)}
    return leaves
