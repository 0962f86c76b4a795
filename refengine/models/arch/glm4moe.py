"""GLM-4.5 and 4.6: DeepSeek's experts, with ordinary attention."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder, PerToken
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention, NormedAttention
from ..layers.basic import FeedForward
from ..layers.experts import SIGMOID, Experts, gating
from ..recipe import ALL_EXPERTS, EXPERTS, QKV_BIASES, Feature, Recipe
from .glm4 import TINY_GLM, VISION


class Glm4Moe(Decoder):
    name = "glm4moe"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope = hp.rope(neox=True, sections=hp.sections(required=False))
        return {"base": AttentionShape({layer: hp.heads(layer, rope) for layer in hp.layers})}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        kind = NormedAttention if f"blk.{layer}.attn_q_norm.weight" in hp.file else Attention
        feed_forward: PerToken
        if layer < hp.get("leading_dense_block_count", int, 0):
            feed_forward = FeedForward(hp, layer)
        else:
            n_shared = hp.get("expert_shared_count", int)
            feed_forward = Experts(hp, layer, n_shared=n_shared, **gating(hp, default=SIGMOID))
        attention = kind(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, feed_forward, "post_attention_norm")


Glm4Moe.tiny = Recipe(
    TINY_GLM
    | EXPERTS
    | {"leading_dense_block_count": 1, "expert_shared_count": 1}
    | {"expert_weights_norm": True, "expert_weights_scale": 2.5},
    tensors=(*QKV_BIASES, "exp_probs_b.bias"),
    for_a_rounded_cache=ALL_EXPERTS,
    features={
        "m-rope": VISION,
        "normed-heads": Feature(
            "The larger models norm Q and K.",
            tensors=("attn_q_norm.weight", "attn_k_norm.weight"),
        ),
    },
)
