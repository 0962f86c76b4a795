"""Qwen3.5, a hybrid: most layers are Gated DeltaNet, and the few others are gated attention."""

from refengine.kernels.spec.rope import Rope
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..layers.delta_net import DeltaNet, delta_net_memory
from ..ops import Activation, UbatchOps
from ..recipe import TRANSFORMER, WIDE_HEADS, Feature, Recipe
from .llama import Transformer
from .qwen3 import NormedAttention


class GatedAttention(NormedAttention):
    """Q's matrix also gives a gate for each head, which scales what the head has read."""

    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        hp.refuse("keys and values of different lengths", shape.key_dim != shape.value_dim)
        super().__init__(hp, layer, shape)

    def widths(self, n_head: int) -> dict[str, int]:
        return super().widths(2 * n_head)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        both, k, v = (part.as_heads(self.shape.key_dim) for part in self.qkv(ops, x))
        q, gate = ops.copy(both[:, 0::2]), ops.copy(both[:, 1::2])  # [T, H, D] each
        q, k = self.rotate(ops, self.q_norm(ops, q), self.k_norm(ops, k))
        ops.show(self.layer, Qcur=q, Kcur=k, Vcur=v)
        ops.store(self.layer, k, v)
        mixed = self.attend(ops, q, x)  # [T, H, D]
        ops.show(self.layer, kqv_out=mixed)
        ops.mul(mixed, ops.sigmoid(gate))
        return self.output(ops, mixed.reshape(len(x), -1))


class Qwen35(Transformer):
    name = "qwen35"
    rolls_back = True
    ffn_norm_name = "post_attention_norm"
    delta_net = DeltaNet
    attention = GatedAttention

    @staticmethod
    def rope(hp: Hyperparameters) -> Rope:
        return hp.rope(neox=True, sections=hp.sections(), interleaved=True)

    @classmethod
    def memory(cls, hp: Hyperparameters) -> Layout:
        recurrent, rope = delta_net_memory(hp), cls.rope(hp)
        return hp.plain(rope, without=recurrent.layers) | {"recurrent": recurrent}

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        if layer in self.layout["recurrent"].layers:
            return self.delta_net(hp, layer)
        return self.attention(hp, layer, self.shape_of(layer))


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
