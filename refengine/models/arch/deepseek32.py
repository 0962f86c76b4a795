"""DeepSeek V3.2: V3 with an indexer in each layer, which picks the cells that attention reads."""

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..layers.latent import Indexer, LatentAttention, indexer_shape, latent_shape
from ..recipe import Feature, Recipe
from .deepseek2 import LATENT_MATRICES, ONE_WIDE_LAYER, TINY_LATENT, V3_YARN, Deepseek2, yarn


class Deepseek32(Deepseek2):
    name = "deepseek32"
    without_lora = (*LATENT_MATRICES, "indexer.attn_k", "indexer.proj", "output")

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope, _ = yarn(hp, removes_own_gain=True)
        return {
            "mla": AttentionShape(dict.fromkeys(hp.layers, latent_shape(hp, rope))),
            "indexer": AttentionShape(dict.fromkeys(hp.layers, indexer_shape(hp, rope))),
        }

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        rope, sharpness = yarn(hp, removes_own_gain=True)
        indexer = Indexer(hp, layer, indexer_shape(hp, rope))
        return LatentAttention(hp, layer, self.shape_of(layer), sharpness, indexer)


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
