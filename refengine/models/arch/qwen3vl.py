"""The text of Qwen3-VL: Qwen3 with M-RoPE. We do not take images."""

from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..recipe import ALL_EXPERTS, EXPERTS, MROPE, TRANSFORMER, WIDE_HEADS, Recipe
from .qwen3 import Qwen3
from .qwen3moe import Qwen3Moe


class Qwen3Vl(Qwen3):
    name = "qwen3vl"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        return hp.plain(hp.rope(neox=True, sections=hp.sections(), interleaved=True))


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    name = "qwen3vlmoe"


Qwen3Vl.tiny = Recipe(TRANSFORMER | WIDE_HEADS | MROPE)
Qwen3VlMoe.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | MROPE | EXPERTS, for_a_rounded_cache=ALL_EXPERTS
)
