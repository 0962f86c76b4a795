"""DeepSeek V2 and V3, and the models built like them: latent attention and many small experts."""

import math
from dataclasses import replace

from refengine.kernels.spec.doubles import log
from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Gate, Layer, Linear, Linears, RmsNorm, SideBySide
from ..layers.experts import SIGMOID, SOFTMAX, Experts, gating
from ..layers.latent import LatentAttention, Query, latent_shape
from ..ops import Activation, Ops, Scores, Temperature
from ..recipe import EXPERTS, TRANSFORMER, WIDE_EXPERTS, YARN, Feature, Recipe
from .llama import Attention, FeedForward, Transformer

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


def with_shared(
    experts: Layer, hp: Hyperparameters, layer: int, n_ff: int, activation: Gate = Ops.swiglu
) -> Layer:
    """A shared expert of width n_ff, if that is not 0, sees every token."""
    if n_ff <= 0:
        return experts
    return SideBySide(experts, FeedForward(hp, layer, n_ff, "_shexp", activation))


def dense_then_experts(
    hp: Hyperparameters, layer: int, usual_gating: int = 0, activation: Gate = Ops.swiglu
) -> Layer:
    if layer < hp.get("leading_dense_block_count", int, 0):
        return FeedForward(hp, layer, activation=activation)
    experts = Experts(hp, layer, activation=activation, **gating(hp, usual_gating))
    n_ff = hp.get("expert_shared_count", int) * experts.n_ff
    return with_shared(experts, hp, layer, n_ff, activation)


class ExpandedAttention(Attention):
    """For older files, with attn_kv_b in one piece. As upstream does with them, it expands the
    latent into every head's key and value, and keeps those in an ordinary cache.
    """

    def __init__(
        self, hp: Hyperparameters, layer: int, shape: LayerShape, sharpness: float
    ) -> None:
        assert shape.rope
        file, name, rank = hp.file, f"blk.{layer}.attn", hp.count("attention.kv_lora_rank")
        self.layer, self.shape = layer, shape
        self.scores = Scores(sharpness / math.sqrt(shape.key_dim))
        n_head, self.n_plain = shape.n_head_kv, shape.rope.offset
        self.q = Query(hp, layer, n_head * shape.key_dim)
        self.kv = Linears(file, hp.n_embd, {f"{name}_kv_a_mqa": (rank, shape.rope.n_rot)})
        self.kv_norm = RmsNorm(hp, f"{name}_kv_a_norm", rank)
        self.expand = Linear(file, f"{name}_kv_b", rank, n_head * (self.n_plain + shape.value_dim))
        self.output = Linear(file, f"{name}_output", n_head * shape.value_dim, hp.n_embd)

    def project(self, ops: Ops, x: Activation) -> tuple[Activation, Activation, Activation]:
        heads = len(x), self.shape.n_head_kv
        latent, k_rope = self.kv(ops, x)  # [T, L] and [T, R]
        kv = self.expand(ops, self.kv_norm(ops, latent)).reshape(*heads, -1)  # [T, H, N + D]
        shared = k_rope[:, None].broadcast_to(*heads, k_rope.shape[1])
        k, v = ops.concatenate(kv[..., : self.n_plain], shared), ops.copy(kv[..., self.n_plain :])
        return self.q(ops, x)[0].reshape(*heads, -1), k, v


def expanded_shape(hp: Hyperparameters, layer: int, rope: Rope) -> LayerShape:
    n_plain = hp.head_dim("key") - rope.n_rot
    shape = hp.heads(layer, replace(rope, offset=n_plain))
    hp.refuse("an unsplit attn_kv_b and grouped heads", shape.n_head_kv != hp.n_head(layer))
    return shape


class Deepseek2(Transformer):
    name = "deepseek2"
    without_lora = (*LATENT_MATRICES, "attn_q", "attn_kv_b", "output")

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        if not hp.get("attention.key_length_mla", int, 0):  # an older file
            layers = {layer: expanded_shape(hp, layer, yarn(hp)[0]) for layer in hp.layers}
            return {"base": AttentionShape(layers)}
        return {"mla": AttentionShape(dict.fromkeys(hp.layers, latent_shape(hp, yarn(hp)[0])))}

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        shape, (_, sharpness) = self.shape_of(layer), yarn(hp)
        rate = hp.get("attention.temperature_scale", float, 0.0)  # Mistral Large 3 has one
        if "mla" not in self.layout:
            hp.refuse("an unsplit attn_kv_b and a temperature", rate)
            return ExpandedAttention(hp, layer, shape, sharpness)
        temperature = Temperature(hp.count("attention.temperature_length"), rate) if rate else None
        return LatentAttention(hp, layer, shape, sharpness, temperature=temperature)

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        # Early files do not name the gating. All use a softmax but GLM 4.7 Flash, of these sizes.
        is_glm = hp.n_layer in (47, 48) and hp.get("vocab_size", int, 0) == 154880
        return dense_then_experts(hp, layer, SIGMOID if is_glm else SOFTMAX)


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
