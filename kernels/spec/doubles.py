"""Exponentials, logarithms and powers in double precision, with the same bits everywhere.

Those of Python and NumPy come from the platform's libm, or from code that is picked for the CPU.
Their last bit varies, and that shows in a log-probability. Python's decimals do not vary, but are
slow, so they serve for single numbers.
"""

import math
from decimal import Context, Decimal

import numpy as np

from ..jit import helper, kernel
from .scalar import double_bits_of, double_from_bits, fma

_DECIMALS = Context(prec=30)

_LN2 = _DECIMALS.ln(2)
_LN2_HIGH = float(_LN2)
_LN2_LOW = float(_DECIMALS.subtract(_LN2, Decimal(_LN2_HIGH)))
_ROUNDER = 1.5 * 2**52
_SERIES = tuple(1 / math.factorial(n) for n in range(13, -1, -1))


def log(x: float) -> float:
    return float(_DECIMALS.ln(Decimal(float(x))))


def power(base: float, exponent: float) -> float:
    return float(_DECIMALS.power(Decimal(float(base)), Decimal(float(exponent))))


def exp(x: np.ndarray) -> np.ndarray:
    """e**x for each of x [n], to one unit in the last place; 0 below -708, infinity above 709."""
    out = np.array(x, np.float64)
    _exp_in_place(out)
    return out


@kernel
def _exp_in_place(x: np.ndarray) -> None:
    for i in range(len(x)):
        x[i] = _exp(x[i])


@helper
def _exp(x: float) -> float:
    """By the method of `scalar.exp`, with a longer series."""
    rounded = fma(x, 1 / _LN2_HIGH, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = _SERIES[0]
    for i in range(1, len(_SERIES)):
        series = fma(series, r, _SERIES[i])
    result = series * double_from_bits((double_bits_of(rounded) + 1023) << 52)
    if x < -708:
        result = 0.0
    if x > 709:
        result = np.inf
    return result
