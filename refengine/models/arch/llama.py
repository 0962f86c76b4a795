"""Llama 1 to 3, Mixtral, SmolLM, TinyLlama and their relatives: the plainest transformer."""

from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.experts import dense_or_experts
from ..recipe import MIXTRAL, TRANSFORMER, WIDE_HEADS, YARN, Feature, Recipe


class Llama(Decoder):
    name = "llama"
    permuted_heads = True

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.alike(hp.rope(neox=False, factors=True))

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        attention = Attention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, attention, dense_or_experts(hp, layer))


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
