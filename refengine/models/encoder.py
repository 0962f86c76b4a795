"""What an encoder has. It turns each token of a text into a vector, and predicts no next token."""

from collections.abc import Iterator

from refengine.memory.protocol import Layout

from .decoder import Architecture
from .hyperparameters import Hyperparameters
from .ops import Activation, EncoderOps


class Encoder(Architecture):
    """It gives `name` and `forward`, and `Embedder` runs it."""

    n_positions: int  # the most tokens in one input

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        raise NotImplementedError

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        """None: a new token would change the keys of those before it, so none can be kept."""
        return {}

    def forward(self, ops: EncoderOps) -> Iterator[Activation]:
        """The vectors [T, E] after each layer, so that whoever runs it can pause there."""
        raise NotImplementedError
