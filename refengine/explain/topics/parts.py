"""What several topics have in common."""

from collections.abc import Iterable

import numpy as np

from refengine.drawing.panels import Choice, Equation
from refengine.kernels import matmul
from refengine.kernels.jit import Floats
from refengine.oracle.compare.verdicts import nmse


def cache_type(default: str) -> Choice:
    """A topic that offers it needs `WIDE_HEADS`, since a quantized row has blocks of 32."""
    return Choice("Cache type", ("f32", "f16", "q8_0", "q4_0"), default)


def digits(value: float | np.floating, n: int = 6) -> str:
    """A number for a formula, with n significant digits. A negative one is in brackets."""
    return f"({value:.{n}g})" if value < 0 else f"{value:z.{n}g}"


def sum_of_products(a: Iterable[np.floating], b: Iterable[np.floating]) -> str:
    return " + ".join(f"{digits(x)} * {digits(y)}" for x, y in zip(a, b, strict=True))


def nmse_equation(what: str, found: Floats, expected: Floats) -> Equation:
    """The sum of the squared errors, over the sum of the squares."""
    wanted = expected.astype(np.float64)
    formula = f"{np.square(found - wanted).sum():.6g} / {np.square(wanted).sum():.6g}"
    return Equation(what, formula, f"{nmse(found, expected):.1e}")


def dots(a: Floats, b: Floats) -> Floats:
    """a [n, D] and b [m, D] -> [n, m], summed in the order that every kernel sums in."""
    return matmul(np.ascontiguousarray(b).view(np.uint8), "f32", a, kernels="spec")
