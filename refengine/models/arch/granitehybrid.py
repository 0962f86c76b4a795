"""Granite 4: most layers are Mamba-2, and the few others are attention, often without RoPE."""

from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer
from ..recipe import MIXTRAL, TRANSFORMER, WIDE_HEADS, Feature, Recipe
from .granite import TINY_SCALES, Granite, granite_rope
from .mamba2 import TINY_MAMBA2, GroupedScan, mamba2_states


class GraniteHybrid(Granite):
    name = "granitehybrid"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        recurrent, rope = hp.without_keys(), granite_rope(hp)
        return hp.plain(rope, without=recurrent) | {"recurrent": mamba2_states(hp, recurrent)}

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        if layer in self.layout["recurrent"].layers:
            return GroupedScan(hp, layer)
        return super().mixer(hp, layer)


GraniteHybrid.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | TINY_MAMBA2 | TINY_SCALES | {"attention.head_count_kv": [0, 2]},
    features={
        "as-released": Feature(
            "No RoPE, and experts beside a shared one.",
            MIXTRAL | {"rope.scaling.finetuned": False, "expert_shared_feed_forward_length": 64},
        )
    },
)
