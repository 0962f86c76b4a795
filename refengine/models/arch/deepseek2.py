"""DeepSeek V2 and V3, and the models built like them: latent attention and many small experts."""

from collections.abc import Callable
from dataclasses import replace

from refengine.kernels.spec.doubles import log
from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder, Mixer, PerToken
from ..hyperparameters import Hyperparameters
from ..layers.basic import FeedForward
from ..layers.experts import SIGMOID, SOFTMAX, Experts, gating
from ..layers.latent import ExpandedAttention, LatentAttention, expanded_shape, latent_shape
from ..ops import Activation, UbatchOps
from ..recipe import EXPERTS, TRANSFORMER, WIDE_EXPERTS, YARN, Feature, Recipe

LATENT_MATRICES = "attn_q_a", "attn_q_b", "attn_kv_a_mqa"


def yarn(hp: Hyperparameters, removes_own_gain: bool = False) -> tuple[Rope, float]:
    """RoPE, and what multiplies the scores.

    YaRN's gain on RoPE would reach only the few values that are rotated. These models take it out
    of RoPE and sharpen the whole score instead. The file may give a gain of its own, and upstream
    takes out that one for V3.2, but the usual one for the earlier models.
    """
    rope, rate = hp.rope(neox=False), hp.get("rope.scaling.yarn_log_multiplier", float, 0.0)
    stretch = log(1 / rope.freq_scale)
    usual, own = 1 + 0.1 * stretch, 1 + rate * stretch
    if rate and rope.yarn_context:
        taken_out = own if removes_own_gain else usual
        rope = replace(rope, attn_factor=rope.attn_factor / taken_out)
    gain = rope.attn_factor * usual * own
    return rope, gain * gain


def feed_forward(hp: Hyperparameters, layer: int) -> PerToken:
    if layer < hp.get("leading_dense_block_count", int, 0):
        return FeedForward(hp, layer)
    # Early files do not name the gating. All but GLM 4.7 Flash, told by its sizes, use a softmax.
    is_glm = hp.n_layer in (47, 48) and hp.get("vocab_size", int, 0) == 154880
    routing = gating(hp, default=SIGMOID if is_glm else SOFTMAX)
    return Experts(hp, layer, n_shared=hp.get("expert_shared_count", int), **routing)


class TemperedAttention(LatentAttention):
    """Mistral Large 3 sharpens its queries as the position grows."""

    def __init__(
        self, hp: Hyperparameters, layer: int, shape: LayerShape, sharpness: float
    ) -> None:
        super().__init__(hp, layer, shape, sharpness)
        self.period = hp.count("attention.temperature_length")
        self.rate = hp.get("attention.temperature_scale", float)

    def finish_query(self, ops: UbatchOps, q: Activation) -> Activation:
        ops.mul(q, ops.temperatures(0, self.period, self.rate))
        return q


class Deepseek2(Decoder):
    name = "deepseek2"
    without_lora = (*LATENT_MATRICES, "attn_q", "attn_kv_b", "output")

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        if not hp.get("attention.key_length_mla", int, 0):  # an older file
            layers = {layer: expanded_shape(hp, layer, yarn(hp)[0]) for layer in hp.layers}
            return {"base": AttentionShape(layers)}
        return {"mla": AttentionShape(dict.fromkeys(hp.layers, latent_shape(hp, yarn(hp)[0])))}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        tempered = hp.get("attention.temperature_scale", float, 0.0)
        kind: Callable[..., Mixer] = TemperedAttention if tempered else LatentAttention
        if "mla" not in self.layout:
            hp.refuse("an unsplit attn_kv_b and a temperature", tempered)
            kind = ExpandedAttention
        attention = kind(hp, layer, self.shape_of(layer), yarn(hp)[1])
        return Block(hp, layer, self.norm, attention, feed_forward(hp, layer))


TINY_LATENT = {
    **TRANSFORMER,
    **EXPERTS,
    "attention.head_count_kv": 1,
    "attention.key_length": 128,
    "attention.value_length": 96,
    "attention.key_length_mla": 64,
    "attention.value_length_mla": 32,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 96,
    "rope.dimension_count": 32,
    "leading_dense_block_count": 1,
    "expert_shared_count": 2,
}
WIDE_LATENT = WIDE_EXPERTS | {
    "attention.key_length": 256 + 32,  # RoPE's 32 values meet no matrix of a head
    "attention.value_length": 256,
    "attention.key_length_mla": 256 + 32,
    "attention.value_length_mla": 64,
    "attention.q_lora_rank": 256,
    "attention.kv_lora_rank": 256,
}
# Once a rounding to Q8_K has tipped, every further layer adds to the noise.
ONE_WIDE_LAYER = WIDE_LATENT | {"block_count": 1, "leading_dense_block_count": 0}
V3_YARN = YARN | {"rope.scaling.yarn_log_multiplier": 0.1}
Deepseek2.tiny = Recipe(
    TINY_LATENT | {"expert_weights_scale": 1.0},
    tensors=("output.weight",),
    for_a_rounded_cache={"leading_dense_block_count": 2},
    for_k_quants=ONE_WIDE_LAYER,
    features={
        "unsplit-kv-b": Feature(
            "An older file, whose attn_kv_b is in one piece. It has an ordinary cache.",
            {"attention.key_length_mla": 0, "attention.value_length_mla": 0}
            | {"attention.key_length": 96, "attention.value_length": 64}
            | {"attention.head_count_kv": 4},
        ),
        "lite": Feature(
            "The smallest model, told by its 27 layers, has no low-rank query.",
            {"block_count": 27, "attention.q_lora_rank": 0, "leading_dense_block_count": 26},
        ),
        "temperature": Feature(
            "Queries sharpen with the position.",
            {"attention.temperature_scale": 0.3, "attention.temperature_length": 8},
        ),
        "v3-routing": Feature(
            "Sigmoid gates with a bias, in groups.",
            {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5}
            | {"expert_group_count": 4, "expert_group_used_count": 2},
            tensors=("exp_probs_b.bias",),
        ),
        "yarn": Feature(
            "YaRN as DeepSeek V2 has it.",
            YARN | {"rope.scaling.yarn_log_multiplier": 0.0707},
            script="prompt",
        ),
        "yarn-shifted": Feature(
            "YaRN as DeepSeek V3 has it, shifted. The latent part of a row must not change.",
            V3_YARN,
        ),
    },
)
