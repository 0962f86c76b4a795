"""Watching the library's graph as it runs.

llama.h does not show slots or masks. But they are inputs of the graph, and the evaluation
callback is shown every node before it runs.
"""

import re
from collections import defaultdict
from typing import Any, cast

import numpy as np

from refengine.memory.compressed.shape import CompressedShape
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout, Shape

from .binding import Binding

# Architectures add to these names. The last of each in a layer is what attention is given.
_TRACED = re.compile(
    r"(attn_norm|[QKV]cur|kqv_out|ffn_inp|l_out|\w+_block_out)(_pos|_normed)?-(\d+)"
)
_KV_ROWS = 5  # the input of flash attention that says which cell each column of its mask is


def _watchable(shape: Shape) -> dict[int, LayerShape]:
    """In a layer with a compressor, the blocks have the window's name, and share its mask."""
    compressors = cast(CompressedShape, shape).compressors.values() if shape.compressed else ()
    with_blocks = {layer for each in compressors for layer in each.layers}
    return {layer: row for layer, row in shape.readers.items() if layer not in with_blocks}


class Watcher:
    def __init__(self, binding: Binding, layout: Layout) -> None:
        self.binding, self.c = binding, binding.c
        self._caches = {}  # by the name of the first layer's keys, and the width of their rows
        for name, shape in layout.items():
            if readers := _watchable(shape):
                layer, row = min(readers.items())
                self._caches[f"cache_k_l{layer}", row.n_head_kv * row.key_dim] = name
        self._ops = {
            getattr(self.c, f"GGML_OP_{name}", None): name
            for name in (
                "SET_ROWS",
                "SOFT_MAX",
                "FLASH_ATTN_EXT",
                "LIGHTNING_INDEXER",
                "TOP_K_MASK",
            )
        }
        self._is_sparse = "indexer" in layout
        self._is_pooled = hasattr(layout.get("indexer"), "block_size")
        self.start(trace=False)

    def start(self, trace: bool) -> None:
        self.slots: dict[str, list[np.ndarray]] = defaultdict(list)  # for each micro-batch
        self.masks: dict[str, list[np.ndarray]] = defaultdict(list)  # for each token
        self.selected: list[np.ndarray] = []
        self.tensors: dict[tuple[str, int], list[np.ndarray]] = defaultdict(list)
        self._trace = trace
        self._seen: set[tuple[str, int]] = set()  # in this micro-batch
        self._first: tuple[str, int] | None = None
        self._unmasked: dict[str, int] = {}  # sub-caches just written to -> their stream's size
        self._selecting: dict[str, int] = {}

    def __call__(self, node: Any, is_asking: bool, _: Any) -> bool:
        """When asked, say whether we want to be called again with the node's result."""
        op = self._ops.get(node.op)
        if not is_asking:
            if op == "TOP_K_MASK":
                self.selected += self._rows(node, *self._selecting.popitem())
            else:
                self._keep(node)
            return True
        if op == "SET_ROWS" and node.view_src:
            self._note_slots(node)
        elif op == "LIGHTNING_INDEXER" and "indexer" in self._unmasked:
            self.masks["indexer"] += self._rows(node.src[3], "indexer", self._unmasked["indexer"])
            self._selecting = {"indexer": self._unmasked.pop("indexer")}
        elif op in ("SOFT_MAX", "FLASH_ATTN_EXT") and (
            mask := node.src[1 if op == "SOFT_MAX" else 3]
        ):
            for name in self._unmasked.keys() - {"indexer"}:
                size = self._unmasked.pop(name)
                is_computed = self._is_pooled or (self._is_sparse and name == "mla")  # not given
                if not is_computed:
                    cells = node.src[_KV_ROWS] if op == "FLASH_ATTN_EXT" else None
                    self.masks[name] += self._rows(mask, name, size, cells)
        elif op == "TOP_K_MASK":
            if self._is_pooled:  # its indexer's mask is of blocks, so it was not noted
                self._selecting = {"base": self._unmasked["base"]}
            return bool(self._selecting)
        return self._trace and bool(self._traced_as(node))

    def _traced_as(self, node: Any) -> re.Match[str] | None:
        """Some architectures give RoPE's result no name, so it takes that of its source."""
        if node.op == self.c.GGML_OP_SCALE and self.binding.text(node.name).startswith("Qcur"):
            return None  # attention's scale, which most architectures apply later
        for _ in range(4 if node.op == self.c.GGML_OP_ROPE else 1):
            if node and (match := _TRACED.fullmatch(self.binding.text(node.name))):
                return match
            node = node and node.src[0]
        return None

    def _note_slots(self, node: Any) -> None:
        cache = node.view_src
        if name := self._caches.get((self.binding.text(cache.name), cache.ne[0])):
            self.slots[name].append(self._read(node.src[1]).reshape(-1))
            self._unmasked[name] = cache.ne[1]

    def _rows(self, mask: Any, cache: str, stream_size: int, cells: Any = None) -> list[np.ndarray]:
        if mask.op == self.c.GGML_OP_CPY:  # older builds cast it to F16, which is yet to happen
            mask = mask.src[0]
        slots, values = self.slots[cache][-1], self._read(mask)  # [n_streams, 1, rows, cells]
        rows = values[:, 0, : len(slots) // len(values)].reshape(len(slots), -1)
        if cells:
            lists = self._read(cells)[0, 0]  # [n_sequences, columns]
            each = lists.repeat(len(rows) // len(lists), axis=0)
            return [np.sort(its[row == 0]) for its, row in zip(each, rows, strict=True)]
        starts = slots - slots % stream_size
        return [start + np.flatnonzero(row == 0) for start, row in zip(starts, rows, strict=True)]

    def _keep(self, node: Any) -> None:
        match = self._traced_as(node)
        assert match
        # Where a block has its own name for its output, `l_out` lacks the residual.
        name = "l_out" if match[1].endswith("_block_out") else match[1]
        key, values = (name, int(match[3])), self._read(node).astype(np.float32).reshape(-1)
        self._first = self._first or (match[0], node.op)
        if (match[0], node.op) == self._first:  # the next micro-batch has begun
            self._seen.clear()
        if key in self._seen:
            self.tensors[key].pop()
        self._seen.add(key)
        self.tensors[key].append(values)

    def _read(self, tensor: Any) -> np.ndarray:
        """Through the backend, since the tensor need not be in our memory."""
        names = {"i32": "i4", "i64": "i8", "f16": "f2", "f32": "f4"}
        dtype = names[self.binding.text(self.c.ggml_type_name(tensor.type))]
        raw = np.empty(self.c.ggml_nbytes(tensor), np.uint8)
        if raw.size:
            self.c.ggml_backend_tensor_get(tensor, self.binding.ffi.from_buffer(raw), 0, raw.size)
        return np.ndarray(list(tensor.ne)[::-1], dtype, raw, 0, list(tensor.nb)[::-1]).copy()
