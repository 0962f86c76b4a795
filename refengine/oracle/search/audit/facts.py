"""The little that an audit knows of the model. It knows no architecture."""

import math
from pathlib import Path

import numpy as np

from refengine.kernels.formats import FORMATS
from refengine.weights.gguf_file import GgufFile

_FLOATS = "f32", "f16", "bf16"
PRECISIONS = *_FLOATS, "quantized"  # from the widest to the narrowest
_SMALL = 30_000_000  # weights: below this, hundreds of tokens take no time


def narrowest(*types: str) -> str:
    return max((each if each in _FLOATS else "quantized" for each in types), key=PRECISIONS.index)


class Facts:
    def __init__(self, path: Path) -> None:
        self.path, file = path.resolve(), GgufFile(path)
        file.join_shards()
        with file.blamed():
            self.architecture = file.get("general.architecture", str)
            self.n_vocab = file.shape("token_embd.weight")[0]
            self.n_vocab = len(file.metadata.get("tokenizer.ggml.tokens", ())) or self.n_vocab
            prefix = f"{self.architecture}."
            self.keys = {key.removeprefix(prefix): value for key, value in file.metadata.items()}
            # A table of learned positions ends, and llama.cpp aborts beyond it.
            has_table = "position_embd.weight" in file
            self.n_positions = file.shape("position_embd.weight")[0] if has_table else 2**31
        self.is_small = sum(math.prod(file.shape(name)) for name in file.tensor_names()) < _SMALL
        self.weights = narrowest(*file.types())
        self.weight_types = sorted(file.types() & FORMATS.keys())
        self.window = self.number("attention.sliding_window")
        self.block_size = self.number("attention.indexer.block_size")
        self.fills_up = self.number("attention.head_count") > 0  # only cells can run out
        # These are learnt by trying the model.
        self.is_recurrent = False  # or otherwise unable to lose a tail
        self.starts_anywhere = False  # and not only at position 0

    def number(self, key: str) -> int:
        """0 if the file lacks it. Of a value for each layer, the largest."""
        value = self.keys.get(key, 0)
        return int(np.max(value, initial=0)) if isinstance(value, int | np.ndarray) else 0
