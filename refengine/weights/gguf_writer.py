"""Writing a GGUF file, one tensor in memory at a time."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from refengine.kernels.formats import Format
from refengine.kernels.jit import Bytes
from refengine.system.files import atomic_write

# Upstream takes these only as lists of u64.
_WIDE_LISTS = ".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes"


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    format: Format
    make: Callable[[], Bytes]


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: list[PlannedTensor],
    progress: Callable[[list[PlannedTensor]], Iterable[PlannedTensor]] = iter,
) -> None:
    """Whole numbers are written as u32, or i32 in a list, and floats as f32, as upstream wants."""
    with atomic_write(path) as partial:
        writer = gguf.GGUFWriter(partial, metadata["general.architecture"])
        try:
            for key, value in metadata.items():
                if key != "general.architecture":
                    is_count = type(value) is int and value >= 0
                    kind = (
                        gguf.GGUFValueType.UINT32
                        if is_count
                        else gguf.GGUFValueType.get_type(value)
                    )
                    wide = gguf.GGUFValueType.UINT64 if key.endswith(_WIDE_LISTS) else None
                    writer.add_key_value(key, value, kind, wide)
            for tensor in tensors:
                n_bytes = math.prod(tensor.shape[:-1]) * tensor.format.row_bytes(tensor.shape[-1])
                kind = tensor.format.kind  # a plain number, since `gguf` lacks the newest types
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), n_bytes, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in progress(tensors):
                writer.write_tensor_data(tensor.make())
        finally:
            writer.close()
