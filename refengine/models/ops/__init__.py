"""All that a model may compute with.

activation.py         the values that pass between operations, and why they are no arrays
plain.py              `Ops`: norms, matrices, and arithmetic value by value
ubatch.py             `UbatchOps`: those, and positions, the KV cache and recurrent state
encoder.py            `EncoderOps`: the plain ones, and attention over a whole input

A kernel that only one family needs is run by `ops.call`. If it works on a sub-cache of that
family's own, it has a function here, which takes `ops` first:

block_indexer.py      attention to the blocks that each head picks (MSA)
pooled.py             a pooled indexer's picks, and embeddings of n-grams
compressed.py         DeepSeek V4's compressors, and its attention

An argument typed `Activation` depends on the tokens. One typed `Floats` or `Tensor` is a weight.
An activation must be contiguous unless the operation says that it takes any view; `copy` makes it
so. The arithmetic is defined in kernels/spec/.
"""

from .activation import Activation
from .encoder import EncoderOps
from .plain import Ops
from .ubatch import PLAIN_SCORES, Observer, Scores, Selection, Temperature, UbatchOps

__all__ = [
    "PLAIN_SCORES",
    "Activation",
    "EncoderOps",
    "Observer",
    "Ops",
    "Scores",
    "Selection",
    "Temperature",
    "UbatchOps",
]
