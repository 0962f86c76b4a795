"""GLM-4.5 and 4.6: DeepSeek's experts, with ordinary attention."""

from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..layers.experts import SIGMOID
from ..recipe import ALL_EXPERTS, EXPERTS, QKV_BIASES, Feature, Recipe
from .deepseek2 import dense_then_experts
from .glm4 import TINY_GLM, VISION
from .llama import Attention, Transformer
from .qwen3 import NormedAttention


class Glm4Moe(Transformer):
    name = "glm4moe"
    ffn_norm_name = "post_attention_norm"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.plain(hp.rope(neox=True, sections=hp.sections(required=False)))

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        kind = NormedAttention if f"blk.{layer}.attn_q_norm.weight" in hp.file else Attention
        return kind(hp, layer, self.shape_of(layer))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        return dense_then_experts(hp, layer, SIGMOID)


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
