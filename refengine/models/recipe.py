"""How an architecture describes its tiny model, which has seeded weights and needs no download.

A stored scenario holds the hash of its tiny model. So once a recipe is released, its `metadata`,
`tensors` and `scaled_by_head` never change, and neither do the pieces below.

Keys lack their "<architecture>." prefix. Keep windows and top-k small and make RoPE's bases all
differ, or a scenario could not see a mistake in them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Metadata = Mapping[str, Any]

# What a feature's golden does. One that ends in "-shifted" then shifts, and decodes again.
FeatureScript = Literal[
    "prompt",  # 20 tokens and then one more, which reads the cache
    "prompt-shifted",
    "all-logits",  # 6 tokens, with the logits of each
    "all-logits-shifted",
    "far",  # 12 tokens from position 3000, where RoPE's scaling shows
    "far-shifted",
    "crowded",  # two sequences share 100 cells, and two others then ask for 180
    "long",  # 400 tokens in uneven pieces, past three multiples of 128
    "long-copied",  # those of a copy, a loaded state and a checkpoint, with others in between
]


@dataclass(frozen=True)
class Feature:
    """Something that only some files of an architecture have. It gets a golden of its own."""

    about: str  # a sentence
    metadata: Metadata = field(default_factory=dict)  # on top of the recipe's
    tensors: tuple[str, ...] = ()  # endings of the names of further optional tensors
    script: FeatureScript = "prompt-shifted"
    start: int | None = None  # the prompt's first position, if not the recipe's
    context: Mapping[str, Any] = field(default_factory=dict)  # options, as in a scenario


@dataclass(frozen=True)
class Recipe:
    metadata: Metadata
    # Endings of the names of optional tensors that upstream needs, or that real files have.
    tensors: tuple[str, ...] = ()
    # Endings of the names of norms whose weights are divided by the root of the head size.
    scaled_by_head: tuple[str, ...] = ()
    # The position at which scenarios start, if something worth testing happens only later.
    start: int = 0
    # Metadata for scenarios with a cache that is not F32. Heads must be whole blocks, and there
    # must be no choice of experts or cells, because rounding noise could tip it.
    for_a_rounded_cache: Metadata = field(default_factory=dict)
    # Metadata that gives the architecture another kind of memory, by a name for that kind.
    variants: Mapping[str, Metadata] = field(default_factory=dict)
    # Metadata that makes the rows of the experts' and latent attention's matrices whole blocks of
    # 256. Without it there is no golden with these as K-quants.
    for_k_quants: Metadata = field(default_factory=dict)
    # By the name of its golden.
    features: Mapping[str, Feature] = field(default_factory=dict)


COMMON = {
    "vocab_size": 48,
    "context_length": 4096,
    "block_count": 2,
    "embedding_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
TRANSFORMER = COMMON | {
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
}
WIDE_HEADS = {"attention.key_length": 64, "attention.value_length": 64}
SLIDING = {"attention.sliding_window": 16, "rope.freq_base": 50000.0, "rope.freq_base_swa": 700.0}
EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 32}
WIDE_EXPERTS = {"embedding_length": 256, "expert_feed_forward_length": 256}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 1024,
}
HEADS_OF_64 = TRANSFORMER | {  # where upstream takes a head's size from the embedding's
    "embedding_length": 128,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
}
MIXTRAL = {"expert_count": 8, "expert_used_count": 2, "feed_forward_length": 32}
ALL_EXPERTS = {"expert_used_count": 8}
MROPE = {"rope.dimension_sections": [12, 8, 8, 0]}  # some pairs are left to the fourth position
QKV_BIASES = "attn_q.bias", "attn_k.bias", "attn_v.bias"
LONGROPE = Feature(
    "LongRoPE: the size of the context picks one of two sets of frequency factors.",
    {"rope.scaling.original_context_length": 512, "rope.scaling.attn_factor": 1.2},
    tensors=("rope_factors_long.weight", "rope_factors_short.weight"),
    script="far-shifted",
)
