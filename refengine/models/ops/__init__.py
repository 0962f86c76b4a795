"""All that a model may compute with.

activation.py         the values that pass between operations, and why they are no arrays
plain.py              `Ops`: norms, matrices, and arithmetic value by value
ubatch.py             `UbatchOps`: those, and positions, the KV cache and recurrent state
encoder.py            `EncoderOps`: the plain ones, and attention over a whole input

Operations that only one family needs are functions, which take `ops` first:

delta_net.py          the gated delta rule
block_indexer.py      attention to the blocks that each head picks (MSA)
pooled.py             a pooled indexer's picks, and embeddings of n-grams
compressed.py         DeepSeek V4's compressors, and its attention
hyper_connections.py  mixing its residual streams
hash_routing.py       choosing its experts by the token's id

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
