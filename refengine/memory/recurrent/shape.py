"""The layers of a recurrent cache, and how large it comes out."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from refengine.kernels.spec.kernel_set import Kernels
from refengine.system.pages import aligned_zeros

from ..protocol import Shape
from ..settings import Settings
from .cache import RecurrentCache
from .states import State, States
from .storage import StateStorage


@dataclass(frozen=True)
class RecurrentShape(Shape):
    """`Shape`, in ../protocol.py, explains the methods.

    Each layer keeps two float32 arrays for a sequence, both [depth, n_channels].
    """

    layers: Collection[int]
    n_model_layers: int  # saved state records this
    conv: tuple[int, int]
    ssm: tuple[int, int] = (0, 0)
    ple: Mapping[int, tuple[int, int]] = field(default_factory=dict)  # a third, in a few layers

    recurrent = True

    def n_cells(self, settings: Settings) -> int:
        return settings.n_seq_max

    def n_bytes(self, settings: Settings) -> int:
        """As upstream counts them, so with the snapshots and without the spare rows."""
        shapes = [self.conv, self.ssm] * len(self.layers) + list(self.ple.values())
        return self.n_cells(settings) * (1 + settings.n_rs_seq) * 4 * sum(map(math.prod, shapes))

    def allocate(self, settings: Settings, kernels: Kernels) -> RecurrentCache:
        states = States([State()] * self.n_cells(settings), settings.n_rs_seq)
        n_rows = states.n_rows
        layers = {
            layer: StateStorage(
                np.zeros((n_rows, *self.conv), np.float32),
                aligned_zeros(n_rows, *self.ssm),
                np.zeros((n_rows, *self.ple.get(layer, (0, 0))), np.float32),
            )
            for layer in self.layers
        }
        return RecurrentCache(self, layers, states, settings.kv_unified)
