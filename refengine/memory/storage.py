"""The keys and values of one layer, held in the cache's own types."""

from refengine.kernels import View, copy
from refengine.kernels.formats import Tensor
from refengine.kernels.jit import Bytes, Floats, Ints
from refengine.kernels.spec.kernel_set import Kernels

from .layout import LayerShape, Settings


class LayerStorage:
    def __init__(
        self,
        shape: LayerShape,
        n_cells: int,
        settings: Settings,
        hadamard_sizes: tuple[int, int],
        kernels: Kernels,
    ) -> None:
        self.shape, self.kernels = shape, kernels
        self.keys = self.values = Tensor.zeros(
            settings.type_k, shape.n_head_kv, n_cells, shape.key_dim
        )
        self.tensors = [self.keys]
        if shape.kind == "heads":
            self.values = Tensor.zeros(settings.type_v, shape.n_head_kv, n_cells, shape.value_dim)
            self.tensors.append(self.values)
        # Rows are Hadamard-rotated before they are stored, in runs of these sizes; 1 is no
        # rotation. A latent row is left alone, or its first part would no longer be the value.
        sizes = (0, 0) if shape.kind == "latent" else hadamard_sizes
        self.hadamard_k, self.hadamard_v = sizes[0] or 1, sizes[1] or 1

    def write(self, slots: Ints, k: Floats, v: Floats | None = None) -> None:
        """k and v are [n_tokens, n_head_kv, head_dim], k after RoPE."""
        self.kernels.set_rows(self.keys, slots, self.kernels.hadamard(k, self.hadamard_k))
        if v is not None:
            self.kernels.set_rows(self.values, slots, self.kernels.hadamard(v, self.hadamard_v))

    def attend(self, q: Floats, visible: Ints, spans: Ints, scale: float) -> Floats:
        """A token reads even its own key back from the cache, so the result is the same whether
        its neighbours came in this batch or an earlier one.
        """
        q, rows = self.kernels.hadamard(q, self.hadamard_k), (self.keys, self.values)
        mixed = self.kernels.attention(q, *rows, visible, spans, scale, self.shape.value_dim)
        return self.kernels.hadamard(mixed, self.hadamard_v)

    def shift(
        self, keys: Tensor, cells: Ints, deltas: Ints, hadamard: int = 0, gain: float = 1.0
    ) -> None:
        """Turn some of `keys`, this layer's or a copy. Without RoPE they have no position."""
        if rope := self.shape.rope:
            size = hadamard or self.hadamard_k
            self.kernels.prepare_shift(keys, cells, deltas, rope, size, gain)()

    def copy_cells(self, source: int, target: int, n: int) -> None:
        for tensor in self.tensors:
            copy(_view(tensor, source, n), _view(tensor, target, n))

    def take(self, cells: Ints) -> list[Tensor]:
        """A copy of these cells' keys and values, each [n_head_kv, len(cells), head_dim]."""
        return [Tensor(tensor.format, tensor.data.take(cells, 1)) for tensor in self.tensors]

    def put(self, cells: Ints, rows: list[Bytes]) -> None:
        for tensor, data in zip(self.tensors, rows, strict=True):
            tensor.data[:, cells] = data

    def read_keys(self, cells: Ints, deltas: Ints) -> Floats:
        """[len(cells), n_head_kv, key_dim], as plain floats turned by `deltas`."""
        keys = self._read(self.keys, cells, self.hadamard_k)
        if rope := self.shape.rope:
            self.kernels.rope(keys, self.kernels.rope_table(rope, deltas, gain=1.0), rope)
        return keys

    def read_values(self, cells: Ints) -> Floats:
        return self._read(self.values, cells, self.hadamard_v)[..., : self.shape.value_dim].copy()

    def _read(self, tensor: Tensor, cells: Ints, hadamard_size: int) -> Floats:
        rows = Tensor(tensor.format, tensor.data[:, cells].swapaxes(0, 1).copy())
        return self.kernels.hadamard(self.kernels.dequantize(rows), hadamard_size)


def _view(tensor: Tensor, first_cell: int, n: int) -> View:
    data, format = tensor.data, tensor.format
    shape, strides = (len(data), n, tensor.row_length), (*data.strides[:2], format.block_bytes)
    return View(data.reshape(-1), format.name, shape, strides, offset=first_cell * data.strides[1])
