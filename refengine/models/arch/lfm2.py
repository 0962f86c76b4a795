"""LFM2, a hybrid: most layers are short convolutions, and the few others are attention."""

from refengine.memory.attention.shape import interleaved
from refengine.memory.protocol import Layout
from refengine.memory.recurrent.shape import RecurrentShape
from refengine.memory.window import Window

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, Linear, Linears, read_taps
from ..ops import Activation, UbatchOps
from ..recipe import TRANSFORMER, Recipe
from .llama import Transformer
from .qwen3 import NormedAttention


class ShortConvolution:
    def __init__(self, hp: Hyperparameters, layer: int) -> None:
        self.layer, name, n_embd = layer, f"blk.{layer}.shortconv", hp.n_embd
        self.input = Linears(hp.file, n_embd, {f"{name}.in_proj": (n_embd, n_embd, n_embd)})
        self.taps = read_taps(hp, f"{name}.conv", n_embd, hp.count("shortconv.l_cache"))
        self.output = Linear(hp.file, f"{name}.out_proj", n_embd, n_embd)

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        gate_before, gate_after, x = self.input(ops, x)  # [T, E] each
        ops.mul(x, gate_before)
        y = ops.convolve(self.layer, x, self.taps)
        ops.mul(y, gate_after)
        return self.output(ops, y)


class Lfm2(Transformer):
    name = "lfm2"
    rolls_back = True
    output_norm_name = "token_embd_norm"  # despite the name
    reads_window = True

    @classmethod
    def memory(cls, hp: Hyperparameters) -> Layout:
        convolving = hp.without_keys()
        rope, window = hp.rope(neox=True), hp.window() if cls.reads_window else Window()
        layers = {i: hp.heads(i, rope) for i in hp.layers if i not in convolving}
        conv = hp.count("shortconv.l_cache") - 1, hp.n_embd
        # With a window all attention layers slide. The base cache then has cells but no tensors.
        attention = interleaved(layers, sliding=layers, window=window)
        return attention | {"recurrent": RecurrentShape(convolving, hp.n_layer, conv)}

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        if layer in self.layout["recurrent"].layers:
            return ShortConvolution(hp, layer)
        return NormedAttention(hp, layer, self.shape_of(layer))


Lfm2.tiny = Recipe(
    {
        **TRANSFORMER,
        "block_count": 3,
        "embedding_length": 128,
        "attention.head_count": 2,
        "attention.head_count_kv": [0, 1, 0],
        "shortconv.l_cache": 3,
    },
    variants={"window": {"attention.sliding_window": 16}},
)
