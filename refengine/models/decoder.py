"""What every architecture has: embed the tokens, run the blocks, project to the vocabulary."""

from collections.abc import Callable

from refengine.kernels.jit import Floats
from refengine.kernels.spec.kernel_set import Kernels
from refengine.memory.layout import AttentionShape, LayerShape, Layout

from .hyperparameters import Hyperparameters
from .layers import Embedding, Linear, RmsNorm
from .step import Step

Mixer = Callable[[Kernels, Floats, Step], Floats]  # lets tokens see each other: [T, E] -> [T, E]
PerToken = Callable[[Kernels, Floats], Floats]


class Block:
    """Mix the tokens, then work on each alone. Both results are added to the running x."""

    def __init__(
        self, hp: Hyperparameters, layer: int, mixer: Mixer, feed_forward: PerToken | None
    ) -> None:
        self.layer, self.mixer, self.feed_forward = layer, mixer, feed_forward
        self.attn_norm = RmsNorm(hp, f"blk.{layer}.attn_norm", hp.n_embd)
        if feed_forward:
            self.ffn_norm = RmsNorm(hp, f"blk.{layer}.ffn_norm", hp.n_embd)

    def __call__(self, ops: Kernels, x: Floats, step: Step) -> Floats:
        normed = self.attn_norm(ops, x)
        step.show("attn_norm", self.layer, normed)
        ops.add(x, self.mixer(ops, normed, step))
        if self.feed_forward:
            step.show("ffn_inp", self.layer, x)
            ops.add(x, self.feed_forward(ops, self.ffn_norm(ops, x)))
        return x


class Decoder:
    """An architecture says what memory it needs, and what its blocks are."""

    output_norm_name = "output_norm"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        """From the metadata alone."""
        raise NotImplementedError

    def block(self, hp: Hyperparameters, layer: int) -> Mixer:
        raise NotImplementedError

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        hp.refuse("attention that is not causal", not hp.get("attention.causal", bool, True))
        self.layout = self.memory(hp)
        self.embedding = Embedding(hp.file, "token_embd", n_vocab, hp.n_embd)
        self.blocks = [self.block(hp, layer) for layer in hp.layers]
        self.output_norm = RmsNorm(hp, self.output_norm_name, hp.n_embd)
        output = "output" if "output.weight" in hp.file else "token_embd"  # small models reuse it
        self.output = Linear(hp.file, output, hp.n_embd, n_vocab)
        for layer in range(hp.n_layer, hp.n_blocks):
            hp.file.ignore(f"blk.{layer}.")

    def shape_of(self, layer: int) -> LayerShape:
        """Of the rows that a layer's attention reads."""
        for leaf in self.layout.values():
            if isinstance(leaf, AttentionShape) and leaf.reuse.get(layer, layer) in leaf.layers:
                return leaf.layers[leaf.reuse.get(layer, layer)]
        raise KeyError(layer)

    def embed(self, ops: Kernels, step: Step) -> Floats:
        return self.embedding(ops, step.ids)

    def forward(self, ops: Kernels, step: Step) -> Floats:
        x = self.embed(ops, step)  # [T, E]
        for layer, block in enumerate(self.blocks):
            x = block(ops, x, step)
            step.show("l_out", layer, x)
        return x

    def logits(self, ops: Kernels, x: Floats) -> Floats:
        return self.output(ops, self.output_norm(ops, x))  # [T, E] -> [T, n_vocab]
