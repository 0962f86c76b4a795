"""Qwen3.5, a hybrid: most layers are Gated DeltaNet, and the few others are gated attention."""

import math

from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder, Layer, Mixer, PerToken
from ..hyperparameters import Hyperparameters
from ..layers.basic import FeedForward, Linear, Linears, RmsNorm
from ..layers.delta_net import DeltaNet, delta_net_memory, joined_or_apart
from ..ops import Activation, Selection, UbatchOps
from ..recipe import TRANSFORMER, WIDE_HEADS, Feature, Recipe


class GatedAttention:
    """Q's matrix also gives a gate for each head, which scales what the head has read."""

    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        hp.refuse("keys and values of different lengths", shape.key_dim != shape.value_dim)
        self.layer, self.shape, name, dim = layer, shape, f"blk.{layer}.attn", shape.key_dim
        width, kv_width = hp.n_head(layer) * dim, shape.n_head_kv * dim
        sizes = {f"{name}_q": 2 * width, f"{name}_k": kv_width, f"{name}_v": kv_width}
        self.qkv = Linears(hp.file, hp.n_embd, dict(joined_or_apart(hp, f"{name}_qkv", sizes)))
        self.q_norm, self.k_norm = (RmsNorm(hp, f"{name}_{part}_norm", dim) for part in "qk")
        self.output = Linear(hp.file, f"{name}_output", width, hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        dim = self.shape.key_dim
        both, k, v = (part.reshape(len(x), -1, dim) for part in self.qkv(ops, x))
        q, gate = ops.copy(both[:, 0::2]), ops.copy(both[:, 1::2])  # [T, H, D] each
        q, k = self.q_norm(ops, q), self.k_norm(ops, k)
        if self.shape.rope:
            ops.rope(q, self.shape.rope)
            ops.rope(k, self.shape.rope)
        for name, part in ("Qcur", q), ("Kcur", k), ("Vcur", v):
            ops.show(name, self.layer, part)
        ops.store(self.layer, k, v)
        mixed = ops.attend(self.layer, q, 1 / math.sqrt(dim), self.select(ops, x))  # [T, H, D]
        ops.show("kqv_out", self.layer, mixed)
        ops.mul(mixed, ops.sigmoid(gate))
        return self.output(ops, mixed.reshape(len(x), -1))

    def select(self, ops: UbatchOps, x: Activation) -> Selection | None:
        """The cells to read, if not all that a token sees."""
        return None


class Qwen35(Decoder):
    name = "qwen35"
    rolls_back = True
    delta_net = DeltaNet

    @staticmethod
    def rope(hp: Hyperparameters) -> Rope:
        return hp.rope(neox=True, sections=hp.sections(), interleaved=True)

    @classmethod
    def memory(cls, hp: Hyperparameters) -> Layout:
        recurrent, rope = delta_net_memory(hp), cls.rope(hp)
        layers = {i: hp.heads(i, rope) for i in hp.layers if i not in recurrent.layers}
        return {"base": AttentionShape(layers), "recurrent": recurrent}

    def feed_forward(self, hp: Hyperparameters, layer: int) -> PerToken:
        return FeedForward(hp, layer)

    def mixer(self, hp: Hyperparameters, layer: int) -> Mixer:
        if layer in self.layout["recurrent"].layers:
            return self.delta_net(hp, layer)
        return GatedAttention(hp, layer, self.shape_of(layer))

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        parts = self.mixer(hp, layer), self.feed_forward(hp, layer)
        return Block(hp, layer, self.norm, *parts, ffn_norm_name="post_attention_norm")


TINY_HYBRID = {
    **TRANSFORMER,
    **WIDE_HEADS,
    "block_count": 3,
    "full_attention_interval": 2,
    "rope.dimension_count": 16,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 128,
}
SECTIONS = {"rope.dimension_sections": [3, 3, 2, 0]}
JOINED = "attn_qkv_gate.weight", "ssm_beta_alpha.weight"
Qwen35.tiny = Recipe(
    TINY_HYBRID | SECTIONS,
    features={
        "joined-projections": Feature(
            "DeltaNet's four input matrices as two tensors, and an output matrix.",
            tensors=(*JOINED, "output.weight"),
            script="prompt",
        ),
        "listed-layers": Feature(
            "A flag for each layer, and a last block that predicts a further token.",
            {
                "block_count": 4,
                "nextn_predict_layers": 1,
                "attention.recurrent_layers": [False, True, True, False],
            },
            script="prompt",
        ),
    },
)
