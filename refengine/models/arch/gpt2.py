"""GPT-2: LayerNorm, biases, and a learned embedding of each position in place of RoPE."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import Embedding, LayerNorm, UngatedFeedForward
from ..ops import Activation, Ops, UbatchOps
from ..recipe import HEADS_OF_64, Recipe


class Gpt2(Decoder):
    name = "gpt2"
    without_lora = ("position_embd",)
    norm = LayerNorm
    rounds_to = ("f16",)  # upstream looks GELU up in a table of float16 values

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return {"base": AttentionShape({layer: hp.heads(layer, rope=None) for layer in hp.layers})}

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        super().__init__(hp, n_vocab)
        self.n_positions = hp.count("context_length")
        self.positions = Embedding(hp.file, "position_embd", self.n_positions, hp.n_embd)

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = Attention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, UngatedFeedForward(hp, layer, Ops.gelu))

    def embed(self, ops: UbatchOps) -> Activation:
        x = self.embedding(ops, ops.token_ids)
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
