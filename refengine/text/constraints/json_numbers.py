"""The numbers that fit several schemas at once, in Lark.

llguidance has expressions for ranges, but those bar 0.2 below 0.25, and allow 0 above 0 if the
range ends before 1. So they serve only for `multipleOf`, which nothing else in Lark can say.
"""

import json
import math
import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from .json_schema import BOUNDS, Schema, among
from .lark import Lark, literal, new_matcher, trie_of_bytes

_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
_EXPONENT = "([eE][+-]?[0-9]+)?"
_FINITE_EXPONENT = r"([eE](-[0-9]{1,3}|\+?[0-2]?[0-9]{1,2}))?"
_EXACT = 2**53  # A float holds every integer below this.


class _Bound(NamedTuple):
    value: Decimal
    sign: int  # 1 for a lower one, and -1 for an upper one
    is_exclusive: bool

    def allows(self, number: Decimal) -> bool:
        return (
            not self.is_exclusive
            if number == self.value
            else (number > self.value) == (self.sign > 0)
        )

    def nearest_multiple(self, step: Fraction) -> Fraction:
        n_steps = Fraction(self.value) * self.sign / step
        return (
            (math.floor(n_steps) + 1 if self.is_exclusive else math.ceil(n_steps))
            * step
            * self.sign
        )


def numbers(lark: Lark, schemas: list[Schema], is_whole: bool, is_wide: bool) -> str | None:
    """None if there are none. is_wide: bar no valid value."""
    may_round = not is_whole and not is_wide
    bounds = [
        _bound(key, each[key], may_round) for each in schemas for key in BOUNDS if key in each
    ]
    steps = [Fraction(_decimal(each["multipleOf"])) for each in schemas if "multipleOf" in each]
    step = None
    if every := steps + [Fraction(1)] * is_whole:
        numerator = math.lcm(*(each.numerator for each in every))
        step = Fraction(numerator, math.gcd(*(each.denominator for each in every)))

    if (values := among(schemas)) is not None:
        texts = [
            f"{value:f}"
            for value in map(_decimal, values)
            if all(each.allows(value) for each in bounds) and not (step and Fraction(value) % step)
        ]
        return lark.terminal(" | ".join(map(literal, texts))) if texts else None

    lower, upper = ([each for each in bounds if each.sign == sign] for sign in (1, -1))
    if not all(a.allows(b.value) and b.allows(a.value) for a in lower for b in upper):
        return None
    if step:
        least = max((each.nearest_multiple(step) for each in lower), default=None)
        most = min((each.nearest_multiple(step) for each in upper), default=None)
        if least is not None and most is not None and least > most:
            return None
        if not is_wide:  # A far bound, such as that of 64 bits, is drawn in to where it is exact.
            edge = Fraction((_EXACT - 1) // step.numerator * step.numerator)
            least, most = least and max(least, -edge), most and min(most, edge)
        if steps and (multiples := _multiples(step, least, most, is_whole)):
            return multiples
        if steps and not is_wide:
            raise ValueError("multipleOf cannot be enforced for these digits, or bounds this large")
    number = _WHOLE + _FRACTION * (not is_whole)
    if not bounds:
        exponent = "" if is_whole else _EXPONENT if is_wide else _FINITE_EXPONENT
        return f"/-?{number}{exponent}/"
    return lark.terminal(" & ".join([f"/-?{number}/", "~/-[0.]+/", *map(_within, bounds)]))


def _decimal(number: float) -> Decimal:
    return Decimal(int(number) if number % 1 == 0 else str(number))


def _bound(key: str, value: float, may_round: bool) -> _Bound:
    sign, is_exclusive = 1 if key in BOUNDS[:2] else -1, key.startswith("exclusive")
    if is_exclusive and may_round and 0 < abs(value) < _EXACT:
        # Or 0.99999999999999999 would be allowed below 1, and then be read as 1.
        return _Bound(_decimal(math.nextafter(value, sign * math.inf)), sign, is_exclusive=False)
    return _Bound(_decimal(value), sign, is_exclusive)


def _within(bound: _Bound) -> str:
    """Among numbers without an exponent."""
    whole, _, fraction = f"{bound.value.copy_abs():f}".partition(".")
    minus = "-" * (bound.value < 0)
    equal = rf"/{minus}{whole}\.{fraction}0*/" if fraction else rf"/{minus}{whole}(\.0+)?/"
    # Digits are compared in turn, if there are as many before the point.
    digits = f"{whole}.{fraction}".rstrip("0.")
    greater = [
        f"{re.escape(digits[:i])}[{int(d) + 1}-9]" for i, d in enumerate(digits) if d in "012345678"
    ]
    from_here = f"/{minus}({'|'.join([*greater, re.escape(digits)])}).*/"
    longer = f"/{minus}[0-9]{{{len(whole) + 1}}}.*/"
    outward = f"({longer} | /{minus}[0-9]{{{len(whole)}}}{_FRACTION}/ & {from_here})"  # from 0
    side = outward if (bound.sign > 0) != bool(minus) else f"~{outward}"
    return f"({side} & ~{equal})" if bound.is_exclusive else f"({side} | {equal})"


def _multiples(
    step: Fraction, least: Fraction | None, most: Fraction | None, is_whole: bool
) -> str | None:
    """None if llguidance would misread a number. It holds the digits of the step in 32 bits."""
    given = {"multipleOf": step, "minimum": least, "maximum": most}
    exact = {key: each for key, each in given.items() if each is not None}
    if any(abs(each) >= _EXACT or Fraction(str(float(each))) != each for each in exact.values()):
        return None
    if not any((digits := step * 10**n).denominator == 1 and digits < 10**8 for n in range(9)):
        return None
    schema = {key: float(each) for key, each in exact.items()}
    options = {
        "type": "integer" if is_whole else "number",
        "x-guidance": {"whitespace_flexible": False},
    }
    rule = f"%json {json.dumps(schema | options)}"
    try:  # It finds those digits with floats, to which 0.07 * 100 is not 7.
        new_matcher(f"start: {rule}", trie_of_bytes())
    except ValueError:
        return None
    return rule
