"""DeepSeek V4: attention over a window and compressed blocks, hyper-connections, hash routing."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.spec.hash_routing import route_by_hash
from refengine.kernels.spec.rope import Rope
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.compressed.shape import CompressedShape
from refengine.memory.compressed.storage import CompressorShape
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout
from refengine.memory.window import Window

from ..hyperparameters import Hyperparameters
from ..layers.basic import Gate, Layer
from ..layers.compressed import CompressedAttention
from ..layers.experts import SQRT_SOFTPLUS, Experts, gating
from ..layers.hyper_connections import HyperConnected, StreamReader
from ..layers.latent import indexer_shape
from ..ops import Activation, Ops, UbatchOps
from ..recipe import COMMON, EXPERTS, YARN, Feature, Recipe
from .deepseek2 import with_shared
from .llama import Transformer

CSA_RATIO, HCA_RATIO = 4, 128


def count_layers(hp: Hyperparameters) -> None:
    """Some files announce a block for multi-token prediction, but neither hold nor count it."""
    if hp.n_layer < hp.n_blocks:
        hp.file.join_shards()  # that block would be in the last
    if f"blk.{hp.n_layer}.nextn.eh_proj.weight" not in hp.file:
        hp.n_layer, hp.layers = hp.n_blocks, range(hp.n_blocks)


def ropes(hp: Hyperparameters) -> tuple[Rope, Rope]:
    """For the layers with a window alone, and for those with blocks. Both rotate a head's end.

    Only the second kind sees far, so only it is stretched, and without YaRN's gain.
    """
    rope = hp.rope(neox=False)
    near = Rope(rope.n_rot, rope.freq_base, offset=hp.head_dim() - rope.n_rot)
    base = hp.get("attention.compress_rope_freq_base", float)
    far = replace(rope, freq_base=base, offset=near.offset, attn_factor=1.0)
    return near, replace(far, attn_factor=1 / far.gain)


def swiglu(hp: Hyperparameters, layer: int, key: str) -> Gate:
    """Clamped to the limit in `key`, which is one number or a list. A limit of 0 is none."""
    listed = hp.file.metadata.get(f"{hp.architecture}.{key}")
    if isinstance(listed, np.ndarray) and len(listed) < hp.n_layer:
        raise ModelError(f"{hp.architecture}.{key} must list {hp.n_layer} numbers")
    limit = float(listed[layer]) if isinstance(listed, np.ndarray) else hp.get(key, float)
    return partial(Ops.clamped_swiglu, limit=limit) if limit > 1e-6 else Ops.swiglu


class HashExperts(Experts):
    """In the first layers a token's id decides its experts. The later ones route as usual."""

    def __init__(self, hp: Hyperparameters, layer: int, n_vocab: int) -> None:
        function = hp.get("expert_gating_func", int)
        hp.refuse(f"the expert gating function {function}", function != SQRT_SOFTPLUS)
        super().__init__(hp, layer, activation=swiglu(hp, layer, "swiglu_clamp_exp"), **gating(hp))
        hp.file.ignore(f"blk.{layer}.exp_probs_b_vl.")  # it routes the tokens of an image
        self.table, n_experts = None, hp.count("expert_count")
        if layer < hp.get("hash_layer_count", int):
            name = f"blk.{layer}.ffn_gate_tid2eid.weight"
            self.table = hp.file.indices(name, n_experts, n_vocab, self.routing.n_used)
        else:  # this bias is not optional
            self.bias = hp.file.floats(f"blk.{layer}.exp_probs_b.bias", n_experts)

    def route(self, ops: UbatchOps, logits: Activation) -> tuple[Activation, Activation]:
        if self.table is None:
            return super().route(ops, logits)
        return ops.call(route_by_hash, logits, ops.token_ids, self.table, self.routing)


class Deepseek4(Transformer):
    name = "deepseek4"
    without_lora = "hc_attn_fn", "hc_ffn_fn", "output_hc_fn", "output"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        count_layers(hp)
        ratios = [hp.of_layer("attention.compress_ratios", i, least=0) for i in hp.layers]
        for ratio in set(ratios) - {0, CSA_RATIO, HCA_RATIO}:
            hp.refuse(f"the compression ratio {ratio}")
        heads, (near, far) = hp.heads(0, None), ropes(hp)
        dim, is_one_row = heads.key_dim, heads.n_head_kv == 1 and heads.key_dim == heads.value_dim
        hp.refuse("several key heads, or values that are not the keys", not is_one_row)
        plain, row = (LayerShape(1, dim, dim, rope, "latent") for rope in (near, far))
        key = indexer_shape(hp, far)
        key = replace(key, rope=replace(far, offset=key.key_dim - far.n_rot))

        def compressor(ratio: int, row: LayerShape) -> CompressorShape:
            layers = tuple(i for i in hp.layers if ratios[i] == ratio)
            return CompressorShape(ratio, ratio == CSA_RATIO, row, layers)

        # Upstream gives a window to the blocks for multi-token prediction too, and saves it.
        rows = dict.fromkeys(range(hp.n_blocks), plain) | {i: row for i in hp.layers if ratios[i]}
        compressed = CompressedShape(
            rows,
            Window("standard", hp.count("attention.sliding_window")),
            compressors={
                "csa": compressor(CSA_RATIO, row),
                "hca": compressor(HCA_RATIO, row),
                "lid": compressor(CSA_RATIO, key),
            },
        )
        # No layer sees every token, but a sub-cache without layers still counts them.
        return {"base": AttentionShape({}), "compressed": compressed}

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        self.n_vocab, self.n_streams = n_vocab, hp.count("hyper_connection.count")
        super().__init__(hp, n_vocab)
        self.head = StreamReader(hp, "output_hc", [self.n_streams])

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        shape = cast(CompressedShape, self.layout["compressed"])
        attention = HyperConnected(hp, layer, "attn", CompressedAttention(hp, layer, shape))
        experts = HyperConnected(hp, layer, "ffn", self.feed_forward(hp, layer))
        return lambda ops, streams: experts(ops, attention(ops, streams))

    def feed_forward(self, hp: Hyperparameters, layer: int) -> Layer:
        experts = HashExperts(hp, layer, self.n_vocab)
        has_own_clamp = f"{self.name}.swiglu_clamp_shexp" in hp.file.metadata
        gate = swiglu(hp, layer, "swiglu_clamp_shexp") if has_own_clamp else experts.activation
        return with_shared(experts, hp, layer, hp.count("expert_shared_count") * experts.n_ff, gate)

    def embed(self, ops: UbatchOps) -> Activation:
        return ops.repeat(super().embed(ops), self.n_streams)  # [T, n, E]: all streams start alike

    def forward(self, ops: UbatchOps) -> Activation:
        return self.head(ops, super().forward(ops))[0]  # the streams are read once more


TINY = {
    **COMMON,
    **EXPERTS,
    "block_count": 3,
    "attention.compress_ratios": [0, CSA_RATIO, HCA_RATIO],
    "attention.head_count": 4,
    "attention.head_count_kv": 1,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "attention.q_lora_rank": 32,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 32,
    "attention.sliding_window": 16,
    "attention.indexer.head_count": 32,  # with few heads, many scores tie at zero
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 3,
    "attention.compress_rope_freq_base": 50000.0,
    "rope.freq_base": 700.0,
    "rope.dimension_count": 16,
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 3,
    "hyper_connection.epsilon": 1e-3,
    "hash_layer_count": 1,
    "expert_shared_count": 1,
    "expert_gating_func": SQRT_SOFTPLUS,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
    "swiglu_clamp_exp": 1.0,
}
Deepseek4.tiny = Recipe(
    TINY,
    tensors=("output.weight",),
    for_a_rounded_cache={
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.indexer.top_k": 2048,
        "expert_used_count": 8,
    },
    features={
        "long": Feature(
            "Batches end before, on and after the ends of blocks, in two layers of each kind.",
            {"block_count": 5, "attention.compress_ratios": [0, 4, 128, 4, 128]},
            script="long",
            context={"n_ctx": 1024, "n_ubatch": 100, "swa_full": False},
        ),
        "copied": Feature(
            "Unfinished blocks are finished after a copy, a load, a checkpoint and a removal.",
            script="long-copied",
            context={"n_ctx": 1536, "n_seq_max": 3},
        ),
        "experts": Feature(
            "Two layers route by hash, the weights are not normalized, and the shared expert "
            "has a clamp of its own.",
            {"hash_layer_count": 2, "expert_weights_norm": False, "swiglu_clamp_shexp": 0.5},
            script="all-logits",
        ),
        "heavy-first": Feature(
            "No layer has the window alone.",
            {"attention.compress_ratios": [128, 4, 128]},
            script="prompt",
            start=120,
        ),
        "nextn": Feature(
            "The file announces a block for multi-token prediction, and lacks it.",
            {"nextn_predict_layers": 1, "attention.compress_ratios": [0, 4, 128, 0]},
            script="prompt",
        ),
        "yarn": Feature(
            "YaRN in the compressed layers alone, and with no gain.",
            YARN | {"rope.scaling.attn_factor": 1.5},
            script="far",
            context={"n_ctx": 4096},
        ),
    },
)
