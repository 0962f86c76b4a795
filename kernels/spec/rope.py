"""Rotary position embedding (RoPE).

A head's values are taken in pairs, and each pair is rotated by an angle proportional to the
token's position: the first pair fast, the last slowly. The dot product of a query and a key
then depends only on how far apart they are.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from refengine.errors import InvalidArgument

from ..jit import Floats, Ints, helper, kernel
from .doubles import log, power
from .scalar import cos_sin, f32, fma


@dataclass(frozen=True)
class Rope:
    """One layer's RoPE settings."""

    n_rot: int  # how many of a head's values are rotated; the rest pass through
    freq_base: float = 10000.0
    neox: bool = False  # pair value i with i + n_rot/2, not with its neighbour
    freq_scale: float = 1.0  # 1/4 stretches the context four times
    freq_factors: tuple[float, ...] = ()  # slow each pair by its own factor (Llama 3)
    yarn_context: int = 0  # the context before stretching; 0 means no YaRN
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attn_factor: float = 1.0
    offset: int = 0  # where in the head the rotated values start
    # LongRoPE uses these factors instead, for every token, in a text of over `long_above` tokens.
    long_factors: tuple[float, ...] = ()
    long_above: int = 0
    # M-RoPE gives a token four positions, and these say how many pairs follow each.
    sections: tuple[int, ...] = ()
    interleaved: bool = False  # the first three take turns, rather than coming in runs
    ext_factor: float = 1.0  # how fully YaRN leaves the fast pairs as they were trained

    def __post_init__(self) -> None:
        if self.n_rot <= 0 or self.n_rot % 2:
            raise InvalidArgument(f"RoPE rotates pairs, so it cannot take {self.n_rot} values")
        if self.sections and (len(self.sections) != 4 or not 0 < sum(self.sections) < 2**31):
            raise InvalidArgument(f"M-RoPE needs four sections, not {list(self.sections)}")
        if {len(self.freq_factors), len(self.long_factors)} - {0, self.n_rot // 2}:
            raise InvalidArgument(f"RoPE needs {self.n_rot // 2} frequency factors, one a pair")
        if not 1 < self.freq_base < math.inf:
            raise InvalidArgument(f"RoPE's frequency base must exceed 1, not {self.freq_base}")
        factors = self.freq_scale, *self.freq_factors, *self.long_factors
        if not all(1e-9 < x < math.inf for x in factors):
            raise InvalidArgument("RoPE's scale and frequency factors must be positive and finite")

    def for_length(self, n_tokens: int) -> "Rope":
        """The settings for a text of this many tokens."""
        if not self.long_factors or n_tokens <= self.long_above:
            return self
        return replace(self, freq_factors=self.long_factors)

    @cached_property
    def gain(self) -> float:
        """How much longer RoPE makes a vector. YaRN uses this to sharpen attention."""
        stretch = 1 + 0.1 * log(1 / self.freq_scale) if self.yarn_context else 1
        return self.attn_factor * stretch

    @cached_property
    def frequencies(self) -> tuple[f32, Floats, Floats, f32]:
        """What `cos_sin_table` needs to know of these settings."""
        ratio = f32(power(self.freq_base, float(f32(-2) / f32(self.n_rot))))
        factors = np.array(self.freq_factors or [1] * (self.n_rot // 2), np.float32)
        if self.sections:
            factors[self._follows_fourth_position()] = np.inf  # so that its angle is always 0
        return ratio, factors, self._unstretched_share(), f32(self.freq_scale)

    def _follows_fourth_position(self) -> np.ndarray:
        """A flag for each pair. In text the first three positions are equal and the fourth is 0."""
        place = np.arange(self.n_rot // 2) % sum(self.sections)
        if self.interleaved:
            return place // 3 >= np.array(self.sections)[place % 3]
        return place >= sum(self.sections[:3])

    def _unstretched_share(self) -> Floats:
        """YaRN leaves fast pairs as trained, stretches slow ones, and blends those between."""
        pairs = np.arange(self.n_rot // 2, dtype=np.float32)
        if not self.yarn_context:
            return np.zeros_like(pairs)

        def pair_making(n_rotations: float) -> float:
            """The pair that goes round this many times within the original context."""
            wavelength = self.yarn_context / (n_rotations * 2 * math.pi)
            return self.n_rot * log(wavelength) / (2 * log(self.freq_base))

        first = max(math.floor(pair_making(self.beta_fast)), 0)
        last = min(math.ceil(pair_making(self.beta_slow)), self.n_rot - 1)
        ramp = 1 - np.clip((pairs - first) / f32(max(last - first, 0.001)), 0, 1)
        return ramp * f32(self.ext_factor)


@kernel
def cos_sin_table(
    positions: Ints,
    ratio: f32,  # of each pair's frequency to that of the pair before
    factors: Floats,
    unstretched: Floats,
    freq_scale: f32,
    gain: f32,
    out: Floats,  # [n_positions, 2, n_rot / 2]: cosines, then sines
) -> None:
    for token in range(len(positions)):
        # Upstream's angles are a running float32 product. At position 8000 its rounding is
        # large enough to show in the logits, so we round the same way.
        angle = f32(positions[token])
        for pair in range(len(factors)):
            trained, share = angle / factors[pair], unstretched[pair]
            cos, sin = cos_sin(fma(freq_scale * trained, f32(1) - share, trained * share))
            out[token, 0, pair], out[token, 1, pair] = cos * gain, sin * gain
            angle *= ratio


@kernel
def take_long_rows(lengths: Ints, long_above: int, long_table: Floats, table: Floats) -> None:
    """For LongRoPE. A batch may mix texts, and `lengths` has that of each token's."""
    for token in range(len(lengths)):
        if lengths[token] > long_above:
            for pair in range(table.shape[2]):
                table[token, 0, pair] = long_table[token, 0, pair]
                table[token, 1, pair] = long_table[token, 1, pair]


@kernel
def rope(x: Floats, table: Floats, neox: bool, offset: int) -> None:
    """Rotate x [n_tokens, n_head, head_dim] in place. The cos/sin table has a row per token."""
    for token in range(x.shape[0]):
        for head in range(x.shape[1]):
            rotate(x[token, head, offset:], table[token, 0], table[token, 1], neox)


@helper
def rotate(x: Floats, cos: Floats, sin: Floats, neox: bool) -> None:
    n_pairs = len(cos)
    for pair in range(n_pairs):
        i, j = (pair, pair + n_pairs) if neox else (2 * pair, 2 * pair + 1)
        a, b = x[i], x[j]
        x[i] = fma(a, cos[pair], -b * sin[pair])
        x[j] = fma(a, sin[pair], b * cos[pair])
