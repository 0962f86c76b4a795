"""Falcon-H1: every layer has attention and Mamba-2 side by side, and adds their results."""

from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.protocol import Layout

from ..decoder import Block, Decoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.basic import FeedForward, RmsNorm
from ..ops import Activation, UbatchOps
from ..recipe import TRANSFORMER, WIDE_HEADS, Feature, Recipe
from .mamba2 import TINY_MAMBA2, GroupedScan, mamba2_states


class FalconNorm(RmsNorm):
    """In these files the tensor of the second norm lacks the usual ".weight"."""

    def __init__(self, hp: Hyperparameters, name: str | None, width: int) -> None:
        bare_name = name if name and name.endswith("ffn_norm") else None
        super().__init__(hp, None if bare_name else name, width)
        if bare_name:
            self.weight = hp.file.floats(bare_name, width)


class SideBySide:
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        has_norm = f"blk.{layer}.ssm_norm.weight" in hp.file
        self.attention, self.scan = Attention(hp, layer, shape), GroupedScan(hp, layer, has_norm)
        self.attention.output.only.biases.clear()  # upstream loads such a bias, and never adds it

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        total = self.attention(ops, x)
        ops.add(total, self.scan(ops, x))
        return total


class FalconH1(Decoder):
    name = "falcon-h1"
    without_bias = ("attn_output",)
    norm = FalconNorm

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        hp.file.ignore("rope_freqs.")  # upstream loads these factors, and never uses them
        rope = hp.rope(neox=True)
        layers = {layer: hp.heads(layer, rope) for layer in hp.layers}
        return {"base": AttentionShape(layers), "recurrent": mamba2_states(hp, hp.layers)}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        mixer = SideBySide(hp, layer, self.shape_of(layer))
        return Block(hp, layer, self.norm, mixer, FeedForward(hp, layer))


FalconH1.tiny = Recipe(
    TRANSFORMER | WIDE_HEADS | TINY_MAMBA2,
    features={
        "normed-scan": Feature(
            "The larger models norm the scan's result.",
            tensors=("ssm_norm.weight",),
        )
    },
)
