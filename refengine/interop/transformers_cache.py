"""A sequence's keys and values, as Hugging Face's transformers holds them."""

import numpy as np

from refengine.errors import InvalidArgument
from refengine.kernels.jit import Floats
from refengine.memory.memory import Memory
from refengine.models.decoder import Decoder


def past_key_values(memory: Memory, network: Decoder, seq: int) -> list[tuple[Floats, Floats]]:
    shapes = network.layout.values()
    rows = [row for shape in shapes for row in shape.readers.values()]
    if any(shape.recurrent for shape in shapes) or any(row.kind != "heads" for row in rows):
        raise InvalidArgument(
            f"{network.name} does not keep a key and a value for each head in every layer: "
            "see memory.keys and memory.recurrent_state"
        )
    layers = []
    for layer in sorted(layer for shape in shapes for layer in shape.layers):
        keys, values = memory.keys(layer, seq), memory.values(layer, seq)  # [T, K, D]
        if network.permuted_heads:  # transformers has each pair's first value, then each's second
            keys = np.concatenate([keys[..., 0::2], keys[..., 1::2]], axis=-1)
        layers.append((keys.swapaxes(0, 1)[None].copy(), values.swapaxes(0, 1)[None].copy()))
    return layers
