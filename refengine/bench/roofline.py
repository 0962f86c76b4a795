"""How fast a workload could go, if the machine did nothing but its arithmetic or its reading."""

import math

from refengine.kernels.fast.limits import Limits
from refengine.models.model import Model
from refengine.options import cache_bytes
from refengine.oracle.formats.scenario import Options

from .workloads import Workload


def best_rate(model: Model, work: Workload, options: Options, limits: Limits) -> float:
    """In the workload's own unit, for a llama model with tied embeddings."""
    types = {"type_k": options.type_k, "type_v": options.type_v}
    per_cell = sum(cache_bytes(model.path, n_ctx=256, **types).values()) / 256
    if not work.per_call:  # a shift reads every key
        return limits.read_bytes / (per_cell / 2)

    file, n_cells = model._file, work.depth + work.n_tokens / 2
    tensors = {name: file.tensor(name, *file.shape(name)) for name in file.tensor_names()}
    if work.per_call == 1:  # a token reads every weight, and the cache
        n_bytes = sum(tensor.data.size for tensor in tensors.values())
        return limits.read_bytes / (n_bytes + n_cells * per_cell)

    seconds = 0.0  # a prompt multiplies: by every weight, and by each key and value before it
    for name, tensor in tensors.items():
        if name.startswith("blk."):
            rate = limits.int8_operations if tensor.format.quantized else limits.float_operations
            seconds += 2 * math.prod(file.shape(name)) / rate
        if name.endswith("attn_q.weight"):
            seconds += 4 * len(tensor.data) * n_cells / limits.float_operations
    return 1 / seconds
