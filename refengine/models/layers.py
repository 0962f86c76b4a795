"""The pieces that architectures are made of. Each loads its tensors and knows how to apply them.

Shapes in comments: T tokens, E embedding width, F feed-forward width, H heads, D head size.
"""

from refengine.errors import ModelError
from refengine.kernels.formats import Tensor
from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.kernel_set import Kernels
from refengine.kernels.spec.rope import Rope
from refengine.weights.gguf_file import GgufFile


def read_floats(file: GgufFile, name: str, *shape: int) -> Floats:
    tensor = file.tensor(name, *shape)
    return Kernels().dequantize(Tensor(tensor.format, tensor.data.copy()))


class Embedding:
    def __init__(self, file: GgufFile, name: str, n_vocab: int, n_embd: int) -> None:
        self.table = file.tensor(f"{name}.weight", n_vocab, n_embd)

    def __call__(self, ops: Kernels, ids: Ints) -> Floats:  # [T] -> [T, E]
        return ops.get_rows(self.table, ids)


class RmsNorm:
    def __init__(self, file: GgufFile, name: str, width: int, eps: float) -> None:
        self.weight, self.eps = read_floats(file, f"{name}.weight", width), eps

    def __call__(self, ops: Kernels, x: Floats) -> Floats:
        return ops.rms_norm(x, self.weight, self.eps)


class Linears:
    """Several matrices applied to one input, each with its bias if the file has one."""

    def __init__(self, file: GgufFile, n_in: int, n_outs: dict[str, int]) -> None:
        self.weights = tuple(file.tensor(f"{name}.weight", n, n_in) for name, n in n_outs.items())
        self.biases = [
            (i, read_floats(file, f"{name}.bias", n))
            for i, (name, n) in enumerate(n_outs.items())
            if f"{name}.bias" in file
        ]

    def __call__(self, ops: Kernels, x: Floats) -> list[Floats]:  # [T, n_in] -> each [T, n_out]
        results = ops.matmul(x, self.weights)
        for i, bias in self.biases:
            ops.add(results[i], bias)
        return results


class Linear:
    def __init__(self, file: GgufFile, name: str, n_in: int, n_out: int) -> None:
        self.only = Linears(file, n_in, {name: n_out})

    def __call__(self, ops: Kernels, x: Floats) -> Floats:
        return self.only(ops, x)[0]


class FeedForward:
    def __init__(self, file: GgufFile, block: str, n_embd: int, n_ff: int) -> None:
        self.gate_up = Linears(file, n_embd, {f"{block}.ffn_gate": n_ff, f"{block}.ffn_up": n_ff})
        self.down = Linear(file, f"{block}.ffn_down", n_ff, n_embd)

    def __call__(self, ops: Kernels, x: Floats) -> Floats:
        gate, up = self.gate_up(ops, x)  # [T, F] each
        return self.down(ops, ops.swiglu(gate, up))  # [T, E]


def read_rope(file: GgufFile, arch: str, head_dim: int, neox: bool) -> Rope:
    n_rot = file.count(f"{arch}.rope.dimension_count", head_dim)
    if n_rot > head_dim:
        raise ModelError(f"RoPE cannot turn {n_rot} values of a head of {head_dim}")
    scaling = file.get(f"{arch}.rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise ModelError(f"the RoPE scaling {scaling!r} is not implemented")

    older_key = file.get(f"{arch}.rope.scale_linear", float, 1.0)
    stretch = file.get(f"{arch}.rope.scaling.factor", float, older_key) or 1.0
    yarn_context = 0
    if scaling == "yarn":
        trained = file.count(f"{arch}.context_length")
        yarn_context = file.count(f"{arch}.rope.scaling.original_context_length", trained)
        if stretch < 1:
            raise ModelError(f"YaRN stretches a context, so its factor cannot be {stretch}")
    factors = (
        read_floats(file, "rope_freqs.weight", n_rot // 2) if "rope_freqs.weight" in file else ()
    )
    return Rope(
        n_rot,
        freq_base=file.get(f"{arch}.rope.freq_base", float, 10000.0),
        neox=neox,
        freq_scale=1.0 if scaling == "none" else 1 / stretch,
        freq_factors=tuple(map(float, factors)),
        yarn_context=yarn_context,
        attn_factor=file.get(f"{arch}.rope.scaling.attn_factor", float, 1.0),
    )
