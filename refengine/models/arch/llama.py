"""Llama 1 to 3, Mixtral, SmolLM, TinyLlama and their relatives: the plainest transformer.

From the top, this file follows T tokens from their ids to their logits. Every other decoder
derives from these classes, and overrides what it does in another way.

Shapes in comments: E embedding width, F feed-forward width, H query heads, K heads of keys and
values, D head size. `ops.add` and `ops.rope` change their first argument in place. `ops.show`
computes nothing: it offers values to `refengine diff`.
"""

from typing import ClassVar

from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from ..layers.basic import Embedding, Gate, Layer, Linear, Linears, Norm, RmsNorm, joined_or_apart
from ..layers.experts import Experts
from ..ops import PLAIN_SCORES, Activation, Ops, Scores, UbatchOps
from ..recipe import MIXTRAL, TRANSFORMER, WIDE_HEADS, YARN, Feature, Recipe


class Transformer(Decoder):
    norm: ClassVar[type[Norm]] = RmsNorm
    ffn_norm_name = "ffn_norm"
    output_norm_name = "output_norm"

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        super().__init__(hp, n_vocab)
        self.embedding = Embedding(hp.file, "token_embd", n_vocab, hp.n_embd)
        self.blocks = [self.block(hp, layer) for layer in hp.layers]
        self.output_norm = self.norm(hp, self.output_norm_name, hp.n_embd)
        output = "output" if "output.weight" in hp.file else "token_embd"  # small models reuse it
        self.output = Linear(hp.file, output, hp.n_embd, n_vocab)

    def embed(self, ops: UbatchOps) -> Activation:
        return self.embedding(ops, ops.token_ids)  # [T] -> [T, E]

    def forward(self, ops: UbatchOps) -> Activation:
        x = self.embed(ops)  # [T, E]: the residual stream
        for layer, block in enumerate(self.blocks):
            x = block(ops, x)
            ops.show(layer, l_out=x)
        return x

    def logits(self, ops: Ops, x: Activation) -> Activation:
        return self.output(ops, self.output_norm(ops, x))  # [T, E] -> [T, n_vocab]

    # --- What a layer is made of

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        return Block(self, hp, layer)

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        return Attention(hp, layer, self.shape_of(layer))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        return FeedForward(hp, layer)


class Block:
    """The mixer lets the tokens see each other. The feed-forward network works on each alone."""

    def __init__(self, model: Transformer, hp: Hyperparameters, layer: int) -> None:
        self.layer, self.is_last = layer, layer == hp.n_layer - 1
        self.mixer, self.feed_forward = model.mixer(hp, layer), model.feed_forward(hp, layer)
        self.attn_norm = model.norm(hp, f"blk.{layer}.attn_norm", hp.n_embd)
        self.ffn_norm = model.norm(hp, f"blk.{layer}.{model.ffn_norm_name}", hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:  # [T, E] -> [T, E]
        normed = self.attn_norm(ops, x)
        ops.show(self.layer, attn_norm=normed)
        ops.add(x, self.mixer(ops, normed))
        if self.is_last:
            x = ops.only_outputs(x)  # the other tokens have filled the cache, and give no logits
        ops.show(self.layer, ffn_inp=x)
        ops.add(x, self.feed_forward(ops, self.ffn_norm(ops, x)))
        return x


class Attention:
    """With grouped queries: H / K query heads share each head of keys and values."""

    def __init__(
        self, hp: Hyperparameters, layer: int, shape: LayerShape, scores: Scores = PLAIN_SCORES
    ) -> None:
        self.layer, self.shape, self.scores = layer, shape, scores
        name, n_head = f"blk.{layer}.attn", hp.n_head(layer)
        widths = {f"{name}_{part}": n for part, n in self.widths(n_head).items()}
        self.qkv = Linears(hp.file, hp.n_embd, joined_or_apart(hp, f"{name}_qkv", widths))
        self.output = Linear(hp.file, f"{name}_output", n_head * shape.value_dim, hp.n_embd)

    def widths(self, n_head: int) -> dict[str, int]:
        shape = self.shape
        return {
            "q": n_head * shape.key_dim,
            "k": shape.n_head_kv * shape.key_dim,
            "v": shape.n_head_kv * shape.value_dim,
        }

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:  # [T, E] -> [T, E]
        q, k, v = self.project(ops, x)  # [T, H, D], [T, K, D] and [T, K, D]
        q, k = self.rotate(ops, q, k)
        ops.show(self.layer, Qcur=q, Kcur=k, Vcur=v)
        ops.store(self.layer, k, v)  # in the KV cache, beside those of earlier tokens
        mixed = self.attend(ops, q, x)  # [T, H, D]
        ops.show(self.layer, kqv_out=mixed)
        return self.output(ops, mixed.reshape(len(x), -1))  # [T, H * D] -> [T, E]

    def project(self, ops: Ops, x: Activation) -> tuple[Activation, Activation, Activation]:
        q, k, v = self.qkv(ops, x)  # [T, H * D], [T, K * D] and [T, K * D]
        key_dim, value_dim = self.shape.key_dim, self.shape.value_dim
        return q.as_heads(key_dim), k.as_heads(key_dim), v.as_heads(value_dim)

    def rotate(self, ops: UbatchOps, q: Activation, k: Activation) -> tuple[Activation, Activation]:
        """RoPE turns each pair of values by an angle that grows with the token's position."""
        if self.shape.rope:
            ops.rope(q, self.shape.rope)
            ops.rope(k, self.shape.rope)
        return q, k

    def attend(self, ops: UbatchOps, q: Activation, x: Activation) -> Activation:
        """softmax(q . keys / sqrt(D)) . values, over the cached tokens up to each query's own.

        Only an architecture that picks which of them to read needs x.
        """
        return ops.attend(self.layer, q, self.scores)


class FeedForward:
    """fused: whether ffn_up holds the gate's matrix too, before its own."""

    def __init__(
        self,
        hp: Hyperparameters,
        layer: int,
        n_ff: int = 0,
        suffix: str = "",
        activation: Gate = Ops.swiglu,
        fused: bool = False,
    ) -> None:
        n_ff, self.activation = n_ff or hp.of_layer("feed_forward_length", layer), activation
        gate, up, down = (f"blk.{layer}.ffn_{part}{suffix}" for part in ("gate", "up", "down"))
        self.gate_up = Linears(
            hp.file, hp.n_embd, {up: (n_ff, n_ff)} if fused else {gate: n_ff, up: n_ff}
        )
        self.down = Linear(hp.file, down, n_ff, hp.n_embd)

    def __call__(self, ops: Ops, x: Activation) -> Activation:  # [T, E] -> [T, E]
        gate, up = self.gate_up(ops, x)  # [T, F] each
        hidden = self.activation(ops, gate, up)  # [T, F]: SiLU(gate) * up
        return self.down(ops, hidden)


class Llama(Transformer):
    name = "llama"
    permuted_heads = True

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.alike(hp.rope(neox=False, factors=True))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        if not hp.get("expert_count", int, 0):
            return FeedForward(hp, layer)
        n_ff = hp.of_layer("feed_forward_length", layer)  # Mixtral's experts are each this wide
        return Experts(hp, layer, n_ff, softmax=True, normalize=True)


# --- That was the model. What follows is the recipe of a tiny one, for tests and goldens.

Llama.tiny = Recipe(
    TRANSFORMER,
    for_a_rounded_cache=WIDE_HEADS,
    features={
        "biases-and-own-output": Feature(
            "Every optional tensor, and no grouping of queries.",
            {"attention.head_count_kv": 4},
            tensors=(
                *(f"attn_{part}.bias" for part in ("q", "k", "v", "output")),
                *(f"ffn_{part}.bias" for part in ("gate", "up", "down")),
                "output.weight",
            ),
            script="all-logits",
        ),
        "fused-qkv": Feature("Q, K and V in one tensor.", tensors=("attn_qkv.weight",)),
        "odd-sizes": Feature(
            "Sizes that fill no vector register.",
            {"vocab_size": 37, "embedding_length": 30, "feed_forward_length": 45}
            | {"attention.head_count": 5, "attention.head_count_kv": 1},
            script="all-logits-shifted",
        ),
        "rope-factors": Feature(
            "Llama 3's frequency factors.", tensors=("rope_freqs.weight",), script="far-shifted"
        ),
        "rope-linear": Feature(
            "Linear scaling and another base.",
            {"rope.freq_base": 5e5, "rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
            script="far-shifted",
        ),
        "experts": Feature("Mixtral's experts.", MIXTRAL),
        "scales": Feature(
            "The scales of a file made for FP8: of the matrices, and of the cache.",
            tensors=(
                *(f"attn_{part}.scale" for part in ("q", "k", "v", "output")),
                *(f"ffn_{part}.scale" for part in ("gate", "up", "down")),
                "attn_k.k_scale",
                "attn_v.v_scale",
            ),
        ),
        "rope-yarn": Feature("YaRN, without a shift.", YARN, script="far"),
    },
)
