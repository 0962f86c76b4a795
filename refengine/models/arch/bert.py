"""BERT: an encoder, as in MiniLM, E5 and BGE.

It differs from GPT-2 in two ways. A token attends to its whole text, and not only to the tokens
before it. And each norm comes after a result is added to x, as in the original Transformer.
"""

import math
from collections.abc import Iterator

from refengine.errors import ModelError

from ..encoder import Encoder
from ..hyperparameters import Hyperparameters
from ..layers.basic import (
    Embedding,
    LayerNorm,
    Linear,
    Linears,
    UngatedFeedForward,
    joined_or_apart,
)
from ..ops import Activation, EncoderOps, Ops


class SelfAttention:
    def __init__(self, hp: Hyperparameters, layer: int) -> None:
        name, width = f"blk.{layer}.attn", hp.n_embd
        shape = hp.heads(layer, rope=None)
        self.n_head, self.head_dim = hp.n_head(layer), shape.key_dim
        hp.refuse("shared heads of K and V", shape.n_head_kv != self.n_head)
        if {self.n_head * shape.key_dim, self.n_head * shape.value_dim} != {width}:
            raise ModelError(
                f"{self.n_head} heads of {self.head_dim} do not make up {width} values"
            )
        widths = {f"{name}_{part}": width for part in "qkv"}
        self.qkv = Linears(hp.file, width, joined_or_apart(hp, f"{name}_qkv", widths))
        self.output = Linear(hp.file, f"{name}_output", width, width)

    def __call__(self, ops: EncoderOps, x: Activation) -> Activation:
        q, k, v = (part.as_heads(self.head_dim) for part in self.qkv(ops, x))  # [T, H, D]
        mixed = ops.attend(q, k, v, 1 / math.sqrt(self.head_dim))  # [T, H, D]
        return self.output(ops, mixed.reshape(len(x), -1))  # [T, E]


class Block:
    def __init__(self, hp: Hyperparameters, layer: int) -> None:
        self.attention = SelfAttention(hp, layer)
        self.attention_norm = LayerNorm(hp, f"blk.{layer}.attn_output_norm", hp.n_embd)
        self.feed_forward = UngatedFeedForward(hp, layer, Ops.gelu)
        self.output_norm = LayerNorm(hp, f"blk.{layer}.layer_output_norm", hp.n_embd)

    def __call__(self, ops: EncoderOps, x: Activation) -> Activation:  # [T, E] -> [T, E]
        ops.add(x, self.attention(ops, x))
        x = self.attention_norm(ops, x)
        ops.add(x, self.feed_forward(ops, x))
        return self.output_norm(ops, x)


class Bert(Encoder):
    name = "bert"

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        hp.refuse("causal attention", hp.get("attention.causal", bool, True))
        self.n_positions = hp.count("context_length")
        self.embedding = Embedding(hp.file, "token_embd", n_vocab, hp.n_embd)
        self.positions = Embedding(hp.file, "position_embd", self.n_positions, hp.n_embd)
        self.types = None  # a token's type tells which text of a pair it is in
        if "token_types.weight" in hp.file:
            n_types = hp.file.count("tokenizer.ggml.token_type_count")
            table = hp.file.floats("token_types.weight", n_types, hp.n_embd)
            self.types = table[[0, min(1, n_types - 1)]]  # with one type, both texts have it
        self.embedding_norm = LayerNorm(hp, "token_embd_norm", hp.n_embd)
        self.blocks = [Block(hp, layer) for layer in hp.layers]
        hp.file.ignore("cls.")  # a classifier's head, which pooling.py loads

    def forward(self, ops: EncoderOps) -> Iterator[Activation]:
        x = self.embedding(ops, ops.token_ids)  # [T, E]
        if self.types is not None:
            ops.add_rows(x, self.types, ops.token_types)
        ops.add(x, self.positions(ops, ops.positions))
        x = self.embedding_norm(ops, x)
        for block in self.blocks:
            x = block(ops, x)
            yield x
