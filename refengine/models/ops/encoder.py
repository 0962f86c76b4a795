"""The operations of an encoder, which has no memory: each input passes through it whole."""

from collections.abc import Sequence

import numpy as np

from refengine.kernels.formats import FORMATS, Tensor
from refengine.kernels.spec.kernel_set import Kernels

from .activation import Activation
from .plain import Ops


class EncoderOps(Ops):
    """The inputs are laid end to end, so that they share each matmul and need no padding."""

    def __init__(
        self, kernels: Kernels, inputs: Sequence[Sequence[int]], types: Sequence[Sequence[int]]
    ) -> None:
        super().__init__(kernels)
        lengths = np.array([len(ids) for ids in inputs])
        stops = lengths.cumsum()
        # Token t belongs to the input that fills rows spans[t, 0] to spans[t, 1].
        self._spans = np.stack([stops - lengths, stops], 1, dtype=np.int32).repeat(lengths, 0)
        self._rows = np.arange(stops[-1], dtype=np.int32)
        self.token_ids = Activation(np.concatenate(inputs, dtype=np.int32))  # [T]
        self.token_types = Activation(np.concatenate(types, dtype=np.int32))  # [T]
        self.positions = Activation(self._rows - self._spans[:, 0])  # [T]

    def attend(self, q: Activation, k: Activation, v: Activation, scale: float) -> Activation:
        """softmax(scale * q K) V over all of a token's own input, the tokens after it too.

        q is [T, H, D], k and v are [T, K, D], and the result is [T, H, D].
        """
        keys, values = (  # [K, T, D], as a cache would hold them
            Tensor(FORMATS["f32"], self.copy(x.swapaxes(0, 1))._array.view(np.uint8))
            for x in (k, v)
        )
        mixed = self._kernels.attention(q._array, keys, values, self._rows, self._spans, scale)
        return Activation(mixed)
