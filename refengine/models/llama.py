"""The llama architecture: Llama 1 to 3, SmolLM, TinyLlama and their relatives.

Shapes in comments: T tokens, E embedding width, H query heads, K key/value heads, D head size.
"""

import math

from refengine.errors import ModelError
from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.kernel_set import Kernels
from refengine.memory.memory import Step
from refengine.memory.storage import LayerShape
from refengine.weights.gguf_file import GgufFile

from .layers import Embedding, FeedForward, Linear, Linears, RmsNorm, read_rope


class Hyperparameters:
    def __init__(self, file: GgufFile) -> None:
        if file.get("llama.expert_count", int, 0):
            raise ModelError("llama with a mixture of experts is not implemented")
        if not file.get("llama.attention.causal", bool, True):
            raise ModelError("llama without causal attention is not implemented")
        self.n_layer = file.count("llama.block_count")
        self.n_embd = file.count("llama.embedding_length")
        self.n_ff = file.count("llama.feed_forward_length")
        self.n_head = file.count("llama.attention.head_count")
        self.n_head_kv = file.count("llama.attention.head_count_kv", self.n_head)
        self.head_dim = file.count("llama.attention.key_length", self.n_embd // self.n_head)
        self.eps = file.get("llama.attention.layer_norm_rms_epsilon", float)
        self.rope = read_rope(file, "llama", self.head_dim, neox=False)
        if self.n_head % self.n_head_kv:
            raise ModelError(f"{self.n_head} query heads cannot share {self.n_head_kv} key heads")


class Attention:
    def __init__(self, file: GgufFile, hp: Hyperparameters, layer: int) -> None:
        self.hp, self.layer = hp, layer
        name, n_q, n_kv = f"blk.{layer}.attn", hp.n_head * hp.head_dim, hp.n_head_kv * hp.head_dim
        self.qkv = Linears(
            file, hp.n_embd, {f"{name}_q": n_q, f"{name}_k": n_kv, f"{name}_v": n_kv}
        )
        self.output = Linear(file, f"{name}_output", n_q, hp.n_embd)

    def __call__(self, ops: Kernels, x: Floats, turns: Floats, cache: Step) -> Floats:
        n_tokens, head_dim, neox = len(x), self.hp.head_dim, self.hp.rope.neox
        # q is [T, H, D]; k and v are [T, K, D]
        q, k, v = [part.reshape(n_tokens, -1, head_dim) for part in self.qkv(ops, x)]
        ops.rope(q, turns, neox)
        ops.rope(k, turns, neox)
        mixed = cache.attend(self.layer, q, k, v, scale=1 / math.sqrt(head_dim))  # [T, H, D]
        return self.output(ops, mixed.reshape(n_tokens, -1))  # [T, E]


class Block:
    def __init__(self, file: GgufFile, hp: Hyperparameters, layer: int) -> None:
        self.attn_norm = RmsNorm(file, f"blk.{layer}.attn_norm", hp.n_embd, hp.eps)
        self.attention = Attention(file, hp, layer)
        self.ffn_norm = RmsNorm(file, f"blk.{layer}.ffn_norm", hp.n_embd, hp.eps)
        self.feed_forward = FeedForward(file, f"blk.{layer}", hp.n_embd, hp.n_ff)

    def __call__(self, ops: Kernels, x: Floats, turns: Floats, cache: Step) -> Floats:
        ops.add(x, self.attention(ops, self.attn_norm(ops, x), turns, cache))
        ops.add(x, self.feed_forward(ops, self.ffn_norm(ops, x)))
        return x


class Llama:
    def __init__(self, file: GgufFile, n_vocab: int) -> None:
        self.hp = hp = Hyperparameters(file)
        self.embedding = Embedding(file, "token_embd", n_vocab, hp.n_embd)
        self.blocks = [Block(file, hp, layer) for layer in range(hp.n_layer)]
        self.output_norm = RmsNorm(file, "output_norm", hp.n_embd, hp.eps)
        output = "output" if "output.weight" in file else "token_embd"  # small models reuse it
        self.output = Linear(file, output, hp.n_embd, n_vocab)
        self.cache_shapes = [
            LayerShape(hp.n_head_kv, hp.head_dim, hp.head_dim, hp.rope)
        ] * hp.n_layer

    def forward(self, ops: Kernels, ids: Ints, positions: Ints, cache: Step) -> Floats:
        x = self.embedding(ops, ids)  # [T, E]
        turns = ops.turns(self.hp.rope, positions)  # [T, 2, D / 2]
        for block in self.blocks:
            x = block(ops, x, turns, cache)
        return x

    def logits(self, ops: Kernels, x: Floats) -> Floats:
        return self.output(ops, self.output_norm(ops, x))  # [T, E] -> [T, n_vocab]
