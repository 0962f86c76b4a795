"""GPT-2: LayerNorm, biases, and a learned embedding of each position in place of RoPE."""

from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Embedding, Layer, LayerNorm, UngatedFeedForward
from ..ops import Activation, Ops, UbatchOps
from ..recipe import HEADS_OF_64, Recipe
from .llama import Transformer


class Gpt2(Transformer):
    name = "gpt2"
    without_lora = ("position_embd",)
    norm = LayerNorm
    rounds_to = ("f16",)  # upstream looks GELU up in a table of float16 values

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.plain(rope=None)

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        super().__init__(hp, n_vocab)
        self.n_positions = hp.count("context_length")
        self.positions = Embedding(hp.file, "position_embd", self.n_positions, hp.n_embd)

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        return UngatedFeedForward(hp, layer, Ops.gelu)

    def embed(self, ops: UbatchOps) -> Activation:
        x = super().embed(ops)
        ops.add(x, self.positions(ops, ops.positions))
        return x


Gpt2.tiny = Recipe(
    HEADS_OF_64
    | {
        "attention.head_count_kv": 2,
        "attention.layer_norm_epsilon": 1e-5,
        "context_length": 1024,
    },
    tensors=(
        "attn_qkv.weight",
        "attn_qkv.bias",
        "attn_output.bias",
        "ffn_up.bias",
        "ffn_down.bias",
    ),
)
