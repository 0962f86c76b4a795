"""Seeded LoRA adapters, laid out as llama.cpp's converter lays them out."""

import math
from functools import partial

import numpy as np

from refengine.kernels.formats import FORMATS
from refengine.oracle.tiny.seeded import seeded_floats, stored
from refengine.weights.gguf_writer import PlannedTensor, write_gguf


def matrices(model):
    """The names of its weights that have more than one dimension."""
    names = model.file.tensor_names()
    return [name for name in names if name.endswith(".weight") and model.file.shape(name)[1:]]


def factors(model, names, rank=4, seed=0):
    """A and B for each of these weights, by their names in an adapter."""
    found = {}
    for name in names:
        *n_experts, n_out, n_in = model.file.shape(name)
        a, b = (*n_experts, rank, n_in), (*n_experts, n_out, rank)
        if name.endswith("token_embd.weight"):
            a, b = (n_out, rank), (n_in, rank)
        for key, shape in (f"{name}.lora_a", a), (f"{name}.lora_b", b):
            found[key] = seeded_floats(f"{seed} {key}", *shape) / np.float32(math.sqrt(shape[-1]))
    return found


def write_tensors(path, metadata, tensors, type="f32"):
    planned = []
    for name, values in tensors.items():
        data = stored(np.ascontiguousarray(values, np.float32), FORMATS[type]).data
        planned.append(PlannedTensor(name, values.shape, FORMATS[type], partial(np.asarray, data)))
    write_gguf(path, metadata, planned)
    return path


def write_adapter(path, model, tensors, type="f32", metadata=None):
    usual = {"general.architecture": model.architecture, "general.type": "adapter"}
    usual |= {"adapter.type": "lora", "adapter.lora.alpha": 6.0}
    return write_tensors(path, usual | (metadata or {}), tensors, type)
