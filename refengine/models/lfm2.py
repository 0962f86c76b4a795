"""LFM2, a hybrid: most layers are short convolutions, and the few others are attention."""

from refengine.kernels.jit import Floats
from refengine.kernels.spec.kernel_set import Kernels
from refengine.memory.layout import Layout, RecurrentShape, interleaved

from .attention import NormedAttention
from .decoder import Block, Decoder, Mixer
from .hyperparameters import Hyperparameters
from .layers import FeedForward, Linear, Linears
from .mamba import read_taps
from .step import Step


class ShortConvolution:
    def __init__(self, hp: Hyperparameters, layer: int) -> None:
        self.layer, name, n_embd = layer, f"blk.{layer}.shortconv", hp.n_embd
        self.input = Linears(hp.file, n_embd, {f"{name}.in_proj": (n_embd, n_embd, n_embd)})
        self.taps = read_taps(hp, f"{name}.conv", n_embd, hp.count("shortconv.l_cache"))
        self.output = Linear(hp.file, f"{name}.out_proj", n_embd, n_embd)

    def __call__(self, ops: Kernels, x: Floats, step: Step) -> Floats:
        gate_before, gate_after, x = self.input(ops, x)  # [T, E] each
        ops.mul(x, gate_before)
        y = step.convolve(self.layer, x, self.taps)
        ops.mul(y, gate_after)
        return self.output(ops, y)


class Lfm2(Decoder):
    output_norm_name = "token_embd_norm"  # despite the name

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        convolving = [
            i for i in hp.layers if not hp.of_layer("attention.head_count_kv", i, least=0)
        ]
        rope = hp.rope(neox=True)
        layers = {i: hp.heads(i, rope) for i in hp.layers if i not in convolving}
        recent = hp.count("shortconv.l_cache") - 1, hp.n_embd
        # With a window every attention layer slides. The base leaf is then cells with no tensors.
        attention = interleaved(layers, sliding=layers, window=hp.window())
        return attention | {"recurrent": RecurrentShape(convolving, hp.n_layer, recent)}

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        mixer: Mixer
        if layer in self.layout["recurrent"].layers:
            mixer = ShortConvolution(hp, layer)
        else:
            mixer = NormedAttention(hp, layer, self.shape_of(layer))
        return Block(hp, layer, mixer, FeedForward(hp, layer))
