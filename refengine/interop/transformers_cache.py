"""A sequence's keys and values, as Hugging Face's transformers holds them."""

import numpy as np

from refengine.errors import InvalidArgument
from refengine.kernels.jit import Floats
from refengine.memory.memory import Memory


def past_key_values(memory: Memory, architecture: str, seq: int) -> list[tuple[Floats, Floats]]:
    shapes = {i: shape for leaf in memory._attention for i, shape in leaf.shape.layers.items()}
    if memory._recurrent or any(shape.kind != "heads" for shape in shapes.values()):
        raise InvalidArgument(
            f"{architecture} does not keep a key and a value for each head in every layer: "
            "see memory.keys and memory.recurrent_state"
        )
    layers = []
    for layer in sorted(shapes):
        keys, values = memory.keys(layer, seq), memory.values(layer, seq)  # [T, K, D]
        # Converting a llama reorders its Q and K so that RoPE's pairs are neighbours. transformers
        # has all the pairs' first values, then their second. Other weights are not reordered.
        if architecture == "llama":
            keys = np.concatenate([keys[..., 0::2], keys[..., 1::2]], axis=-1)
        layers.append((keys.swapaxes(0, 1)[None].copy(), values.swapaxes(0, 1)[None].copy()))
    return layers
