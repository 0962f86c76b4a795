"""llama.cpp's quantized kernels and KV cache in Python, checked against upstream.

The names in `__all__`, and in `refengine.kernels.__all__`, are public. Every other module is
written to be read but not imported: it may change in any release.
"""

from .context import Context
from .errors import CacheFull, Error, InvalidArgument, InvalidBatch, ModelError, StateError
from .memory.batch import Batch
from .memory.memory import Cell, Memory
from .models.model import Model
from .vocab.tokenizer import Tokenizer

__all__ = [
    "Batch",
    "CacheFull",
    "Cell",
    "Context",
    "Error",
    "InvalidArgument",
    "InvalidBatch",
    "Memory",
    "Model",
    "ModelError",
    "StateError",
    "Tokenizer",
]
