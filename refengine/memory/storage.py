"""The keys and values of one layer, held in the cache's own types."""

from dataclasses import dataclass
from typing import NamedTuple

from refengine.errors import InvalidArgument
from refengine.kernels import View, copy
from refengine.kernels.formats import Format, Tensor
from refengine.kernels.jit import Floats, Ints
from refengine.kernels.spec.kernel_set import Kernels
from refengine.kernels.spec.rope import Rope


@dataclass(frozen=True)
class LayerShape:
    """What a model's layer needs from the cache."""

    n_head_kv: int
    key_dim: int
    value_dim: int
    rope: Rope  # how the keys were turned, which a shift must continue


class Placement(NamedTuple):
    """Where a micro-batch goes and what it sees. Cells count across streams: stream * size + i."""

    slots: Ints  # [n_tokens]
    visible: Ints  # the cells of each sequence in position order, one sequence after another
    spans: Ints  # [n_tokens, 2]: token t attends to visible[spans[t, 0] : spans[t, 1]]


class LayerStorage:
    def __init__(
        self, shape: LayerShape, n_cells: int, type_k: Format, type_v: Format, kernels: Kernels
    ) -> None:
        for option, format, dim in (
            ("type_k", type_k, shape.key_dim),
            ("type_v", type_v, shape.value_dim),
        ):
            if dim % format.block_size:
                raise InvalidArgument(
                    f"{option} {format.name} needs heads of a multiple of {format.block_size} "
                    f"values, and this model's have {dim}"
                )
        self.shape, self.kernels = shape, kernels
        self.keys = Tensor.zeros(type_k, shape.n_head_kv, n_cells, shape.key_dim)
        self.values = Tensor.zeros(type_v, shape.n_head_kv, n_cells, shape.value_dim)
        # Quantized rows are Hadamard-rotated first, in runs of these sizes. 1 is no rotation.
        largest_power_of_two = shape.key_dim & -shape.key_dim
        self.hadamard_k = (
            largest_power_of_two if type_k.quantized and shape.key_dim % 64 == 0 else 1
        )
        self.hadamard_v = 64 if type_v.quantized and shape.value_dim % 64 == 0 else 1

    def attend(self, place: Placement, q: Floats, k: Floats, v: Floats, scale: float) -> Floats:
        """Store k and v, then attend. All are [n_tokens, heads, head_dim], q and k after RoPE.

        A token reads even its own key back from the cache, so the result is the same whether
        its neighbours came in this batch or an earlier one.
        """
        kernels = self.kernels
        kernels.set_rows(self.keys, place.slots, kernels.hadamard(k, self.hadamard_k))
        kernels.set_rows(self.values, place.slots, kernels.hadamard(v, self.hadamard_v))
        q = kernels.hadamard(q, self.hadamard_k)
        mixed = kernels.attention(q, self.keys, self.values, place.visible, place.spans, scale)
        return kernels.hadamard(mixed, self.hadamard_v)

    def shift(self, cells: Ints, deltas: Ints, gain: float = 1.0) -> None:
        self.kernels.shift_keys(self.keys, cells, deltas, self.shape.rope, self.hadamard_k, gain)

    def copy_cells(self, source: int, target: int, n: int) -> None:
        for tensor in self.keys, self.values:
            copy(_view(tensor, source, n), _view(tensor, target, n))

    def read_keys(self, cells: Ints, deltas: Ints) -> Floats:
        """[len(cells), n_head_kv, key_dim], as plain floats turned by `deltas`."""
        keys, rope = self._read(self.keys, cells, self.hadamard_k), self.shape.rope
        self.kernels.rope(keys, self.kernels.turns(rope, deltas, gain=1.0), rope.neox)
        return keys

    def read_values(self, cells: Ints) -> Floats:
        return self._read(self.values, cells, self.hadamard_v)

    def _read(self, tensor: Tensor, cells: Ints, hadamard_size: int) -> Floats:
        rows = Tensor(tensor.format, tensor.data[:, cells].swapaxes(0, 1).copy())
        return self.kernels.hadamard(self.kernels.dequantize(rows), hadamard_size)

    def erase(self) -> None:
        self.keys.data.fill(0)
        self.values.data.fill(0)


def _view(tensor: Tensor, first_cell: int, n: int) -> View:
    data, format = tensor.data, tensor.format
    shape, strides = (len(data), n, tensor.row_length), (*data.strides[:2], format.block_bytes)
    return View(data.reshape(-1), format.name, shape, strides, offset=first_cell * data.strides[1])
