"""RWKV 6 and 7. We cannot run them, but can size their memory and read their saved state."""

from refengine.memory.protocol import Layout
from refengine.memory.recurrent.shape import RecurrentShape

from ..decoder import Architecture
from ..hyperparameters import Hyperparameters


class Rwkv6(Architecture):
    name = "rwkv6"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        last_tokens = hp.count("token_shift_count", 2), hp.n_embd
        wkv_state = hp.count("wkv.head_size"), hp.n_embd
        return {"recurrent": RecurrentShape(hp.layers, hp.n_layer, last_tokens, wkv_state)}


class Rwkv6Qwen2(Rwkv6):
    name = "rwkv6qwen2"


class Rwkv7(Rwkv6):
    name = "rwkv7"


class Arwkv7(Rwkv6):
    name = "arwkv7"
