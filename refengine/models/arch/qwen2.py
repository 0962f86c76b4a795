"""Qwen2 and Qwen2.5: llama with biases on Q, K and V, and RoPE's other pairing."""

from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..recipe import QKV_BIASES, TRANSFORMER, Recipe
from .llama import Transformer


class Qwen2(Transformer):
    name = "qwen2"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.plain(hp.rope(neox=True))


Qwen2.tiny = Recipe(TRANSFORMER | {"embedding_length": 256}, tensors=QKV_BIASES)  # heads of 64
