"""What the engine asks of an architecture. `Transformer`, in arch/llama.py, has the answers."""

from typing import ClassVar

from refengine.errors import ModelError
from refengine.memory.batch import MAX_POS
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from .hyperparameters import Hyperparameters
from .layers.basic import Embedding, Norm
from .ops import Activation, Ops, UbatchOps
from .recipe import Recipe


class Architecture:
    """This much is enough to size a model's memory and to read its saved state."""

    name: ClassVar[str]  # general.architecture in GGUF
    rolls_back: ClassVar[bool] = False  # whether upstream honours n_rs_seq for it
    # Weights to which upstream's graph applies no LoRA. We refuse an adapter that has one of them.
    without_lora: ClassVar[tuple[str, ...]] = ()
    # Matrices whose bias upstream loads and never adds. `Model.load` refuses one that is not zero.
    without_bias: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        """The sub-caches that it needs, from the metadata alone."""
        raise NotImplementedError


class Decoder(Architecture):
    """An architecture that predicts the next token."""

    tiny: ClassVar[Recipe]
    # The types that upstream's graph rounds to, whatever the types of the weights and the cache.
    rounds_to: ClassVar[tuple[str, ...]] = ()
    # Whether converting to GGUF reorders each head of Q and K, to make RoPE's pairs neighbours.
    permuted_heads: ClassVar[bool] = False
    n_positions = MAX_POS + 1  # fewer, if it has an embedding for each
    embedding: Embedding
    output_norm: Norm

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        hp.refuse("attention that is not causal", not hp.get("attention.causal", bool, True))
        rotated = any(key.startswith("prism.hadamard.") for key in hp.file.metadata)
        hp.refuse("weights folded with a Hadamard transform (prism.hadamard)", rotated)
        self.layout = self.memory(hp)
        for layer in range(hp.n_layer, hp.n_blocks):
            hp.file.ignore(f"blk.{layer}.")
        hp.file.ignore("cls.")  # a classifier's head, which has no part in the logits
        for layer in hp.layers:  # a layer with no keys may still have scales for them
            hp.cache_scales(layer)

    @property
    def long_above(self) -> int | None:
        """With LongRoPE, the most tokens of a text that gets the short factors."""
        ropes = [row.rope for shape in self.layout.values() for row in shape.readers.values()]
        return next((rope.long_above for rope in ropes if rope and rope.long_factors), None)

    def shape_of(self, layer: int) -> LayerShape:
        """Of the rows that a layer's attention reads."""
        for shape in self.layout.values():
            if layer in shape.readers:
                return shape.readers[layer]
        raise ModelError(f"the memory of {self.name} has no attention cache for layer {layer}")

    def forward(self, ops: UbatchOps) -> Activation:  # [T, E]
        raise NotImplementedError

    def logits(self, ops: Ops, x: Activation) -> Activation:
        """For those tokens of `forward`'s result whose logits are wanted."""
        raise NotImplementedError
