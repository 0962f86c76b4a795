"""Falcon-H1: every layer has attention and Mamba-2 side by side, and adds their results."""

from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, RmsNorm, SideBySide
from ..recipe import TRANSFORMER, WIDE_HEADS, Feature, Recipe
from .llama import Attention, Transformer
from .mamba2 import TINY_MAMBA2, GroupedScan, mamba2_states


class FalconNorm(RmsNorm):
    """In these files the tensor of the second norm lacks the usual ".weight"."""

    def __init__(self, hp: Hyperparameters, name: str | None, width: int) -> None:
        bare_name = name if name and name.endswith("ffn_norm") else None
        super().__init__(hp, None if bare_name else name, width)
        if bare_name:
            self.weight = hp.file.floats(bare_name, width)


class FalconH1(Transformer):
    name = "falcon-h1"
    without_bias = ("attn_output",)
    norm = FalconNorm

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        hp.file.ignore("rope_freqs.")  # upstream loads these factors, and never uses them
        return hp.plain(hp.rope(neox=True)) | {"recurrent": mamba2_states(hp, hp.layers)}

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        attention = Attention(hp, layer, self.shape_of(layer))
        attention.output.only.biases.clear()  # upstream loads such a bias, and never adds it
        has_norm = f"blk.{layer}.ssm_norm.weight" in hp.file
        return SideBySide(attention, GroupedScan(hp, layer, has_norm))


FalconH1.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | TINY_MAMBA2,
    features={
        "normed-scan": Feature(
            "The larger models norm the scan's result.",
            tensors=("ssm_norm.weight",),
        )
    },
)
