"""Everything that keeps us from running a file, and not only the first thing."""

import re
from collections import Counter

from refengine.errors import ModelError
from refengine.kernels.formats import FORMATS
from refengine.vocab.tokenizer import Tokenizer
from refengine.weights.gguf_file import GgufFile, UnknownTensorType

from .architectures import architecture_of
from .hyperparameters import Hyperparameters
from .model import count_tokens


class _Noting(Hyperparameters):
    """It notes a feature that we lack, and lets the reading go on."""

    refused: list[str]

    def refuse(self, feature: str, present: object = True) -> None:
        try:
            super().refuse(feature, present)
        except ModelError as error:
            self.refused.append(str(error))


def obstacles(file: GgufFile) -> list[str]:
    """Empty if we can run it on token ids."""
    types = Counter(map(file.type_of, file.tensor_names()))
    found = [
        f"the tensor type {type.upper()} is not implemented ({n} tensors)"
        for type, n in types.items()
        if type not in FORMATS and type != "i32"  # a table of whole numbers is not a matrix
    ]
    try:
        with file.blamed():
            try:
                _read_network(file, found)
            except UnknownTensorType:
                if not found:  # otherwise it is listed already
                    raise
    except ModelError as error:
        found.append(error.reason)
    return list(dict.fromkeys(found))


def obstacle_to_text(file: GgufFile) -> str | None:
    """Why we cannot read its vocabulary, if it has one and we cannot."""
    if file.metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab"):
        try:
            Tokenizer(file)
        except ModelError as error:
            return error.reason
    return None


def _read_network(file: GgufFile, found: list[str]) -> None:
    architecture, hp = architecture_of(file), _Noting(file)
    hp.refused = found
    hp.count("context_length")
    architecture(hp, count_tokens(file, architecture.name))
    # The same tensor in every layer is one obstacle.
    for name in dict.fromkeys(re.sub(r"^blk\.\d+", "blk.N", n) for n in file.unused_tensors()):
        found.append(f"the tensor {name} belongs to a feature that is not implemented")
