"""The states of one recurrent layer."""

from dataclasses import dataclass
from typing import Literal

from refengine.kernels.jit import Floats


@dataclass(frozen=True, eq=False)
class StateStorage:
    conv: Floats  # [n_rows, kernel - 1, n_channels]: the last inputs of a convolution
    ssm: Floats  # [n_rows, state_size, n_channels]: the state of a state-space model
    ple: Floats  # a second conv state, for a layer with an n-gram embedding; otherwise empty
    role: Literal["recurrent"] = "recurrent"

    @property
    def arrays(self) -> list[Floats]:
        return [self.conv, self.ssm, self.ple]
