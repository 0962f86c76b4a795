"""DeepSeek V3.2: V3 with an indexer in each layer, which picks the cells that attention reads."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.latent import Indexer, LatentAttention, indexer_shape, latent_shape
from ..recipe import Feature, Recipe
from .deepseek2 import LATENT_MATRICES, ONE_WIDE_LAYER, TINY_LATENT, V3_YARN, feed_forward, yarn


class Deepseek32(Decoder):
    name = "deepseek32"
    without_lora = (*LATENT_MATRICES, "indexer.attn_k", "indexer.proj", "output")

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope, _ = yarn(hp, removes_own_gain=True)
        return {
            "mla": AttentionShape(dict.fromkeys(hp.layers, latent_shape(hp, rope))),
            "indexer": AttentionShape(dict.fromkeys(hp.layers, indexer_shape(hp, rope))),
        }

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        rope, sharpness = yarn(hp, removes_own_gain=True)
        indexer = Indexer(hp, layer, indexer_shape(hp, rope))
        attention = LatentAttention(hp, layer, self.shape_of(layer), sharpness, indexer)
        return Block(hp, layer, self.norm, attention, feed_forward(hp, layer))


TINY_SPARSE = TINY_LATENT | {
    "attention.indexer.head_count": 32,  # with few heads, many scores tie at zero
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 8,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 2.5,
}
NO_CHOICES = {"leading_dense_block_count": 2, "attention.indexer.top_k": 2048}
Deepseek32.tiny = Recipe(
    TINY_SPARSE | {"expert_group_count": 4, "expert_group_used_count": 2},
    tensors=("exp_probs_b.bias",),
    for_a_rounded_cache=NO_CHOICES,
    for_k_quants=ONE_WIDE_LAYER,
    features={"yarn": Feature("YaRN in both attention and the indexer.", V3_YARN, script="prompt")},
)
