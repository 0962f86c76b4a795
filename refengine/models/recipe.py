"""How an architecture describes its tiny model, which has seeded weights and needs no download.

A stored scenario holds the hash of its tiny model. So once a recipe is released, its `metadata`,
`tensors` and `scaled_by_head` never change, and neither do the pieces below.

Keys lack their "<architecture>." prefix. Keep windows and top-k small and make RoPE's bases all
differ, or a scenario could not see a mistake in them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Metadata = Mapping[str, Any]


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
