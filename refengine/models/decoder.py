"""What every architecture has: embed the tokens, run the blocks, project to the vocabulary."""

from collections.abc import Callable
from typing import ClassVar

from refengine.errors import ModelError
from refengine.memory.attention.layer_shape import LayerShape
from refengine.memory.batch import MAX_POS
from refengine.memory.protocol import Layout

from .hyperparameters import Hyperparameters
from .layers.basic import Embedding, Linear, Norm, RmsNorm
from .ops import Activation, Ops, UbatchOps
from .recipe import Recipe

# These are [T, E] -> [T, E]. A mixer, such as attention, lets tokens see each other, so it needs
# the memory. So does a whole layer.
Mixer = Callable[[UbatchOps, Activation], Activation]
Layer = Mixer
PerToken = Callable[[Ops, Activation], Activation]


class Block:
    """Mix the tokens, then work on each alone. Both results are added to x, the residual stream.

    ffn_norm_name: some files call the second norm "post_attention_norm".
    residual_scale: multiplies both results.
    """

    def __init__(
        self,
        hp: Hyperparameters,
        layer: int,
        norm: type[Norm],
        mixer: Mixer,
        feed_forward: PerToken | None,
        ffn_norm_name: str = "ffn_norm",
        residual_scale: float = 1.0,
    ) -> None:
        self.layer, self.mixer, self.feed_forward = layer, mixer, feed_forward
        self.residual_scale, self.is_last = residual_scale, layer == hp.n_layer - 1
        self.attn_norm = norm(hp, f"blk.{layer}.attn_norm", hp.n_embd)
        if feed_forward:
            self.ffn_norm = norm(hp, f"blk.{layer}.{ffn_norm_name}", hp.n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        normed = self.attn_norm(ops, x)
        ops.show("attn_norm", self.layer, normed)
        self._add(ops, x, self.mixer(ops, normed))
        if self.is_last:
            x = ops.only_outputs(x)
        if self.feed_forward:
            ops.show("ffn_inp", self.layer, x)
            self._add(ops, x, self.feed_forward(ops, self.ffn_norm(ops, x)))
        return x

    def _add(self, ops: Ops, x: Activation, result: Activation) -> None:
        if self.residual_scale != 1:
            ops.mul(result, self.residual_scale)
        ops.add(x, result)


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
    """An architecture that we can run. It gives `name`, `tiny`, `memory` and `block`."""

    tiny: ClassVar[Recipe]
    norm: ClassVar[type[Norm]] = RmsNorm
    output_norm_name: ClassVar[str] = "output_norm"
    # The types that upstream's graph rounds to, whatever the types of the weights and the cache.
    rounds_to: ClassVar[tuple[str, ...]] = ()
    # Whether converting to GGUF reorders each head of Q and K, to make RoPE's pairs neighbours.
    permuted_heads: ClassVar[bool] = False
    n_positions = MAX_POS + 1  # fewer, if it has an embedding for each

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        """Usually a `Block`."""
        raise NotImplementedError

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        hp.refuse("attention that is not causal", not hp.get("attention.causal", bool, True))
        rotated = any(key.startswith("prism.hadamard.") for key in hp.file.metadata)
        hp.refuse("weights folded with a Hadamard transform (prism.hadamard)", rotated)
        self.layout = self.memory(hp)
        self.embedding = Embedding(hp.file, "token_embd", n_vocab, hp.n_embd)
        self.blocks = [self.block(hp, layer) for layer in hp.layers]
        self.output_norm = self.norm(hp, self.output_norm_name, hp.n_embd)
        output = "output" if "output.weight" in hp.file else "token_embd"  # small models reuse it
        self.output = Linear(hp.file, output, hp.n_embd, n_vocab)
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

    def embed(self, ops: UbatchOps) -> Activation:
        return self.embedding(ops, ops.token_ids)

    def forward(self, ops: UbatchOps) -> Activation:
        x = self.embed(ops)  # [T, E]
        for layer, block in enumerate(self.blocks):
            x = block(ops, x)
            ops.show("l_out", layer, x)
        return x

    def logits(self, ops: Ops, x: Activation) -> Activation:
        """For those tokens of `forward`'s result whose logits are wanted."""
        return self.output(ops, self.output_norm(ops, x))  # [T, E] -> [T, n_vocab]
