"""An object's properties, as rules of Lark.

Rules for every order of n properties would number 2^n. But llguidance's rules can take a parameter
of 64 bits, and it works out only the values that the text reaches. The low bits say which
properties have come, and the high bits count those that are not required.
"""

from functools import reduce
from itertools import count
from typing import NamedTuple

from .lark import NO_REPEATS, Lark, repeated

_N_LOW = 48
_LOW, _COUNT, _MAX_COUNT = f"[0:{_N_LOW}]", f"[{_N_LOW}:64]", 2 ** (64 - _N_LOW) - 1


class Member(NamedTuple):
    rule: str  # for the key and the value
    is_required: bool


class _Order(NamedTuple):
    """Conditions on the parameter, and changes to it."""

    steps: list[
        tuple[list[str], list[str]]
    ]  # for each member, when it may come and what it changes
    has_required: str
    has_room: str  # for one more


def object_rules(
    lark: Lark, listed: list[Member], further: str, least: int, most: int | None, any_order: bool
) -> str | None:
    """further: the rule for a property that is not listed, or "". least, most: of them all."""
    n_required = sum(each.is_required for each in listed)
    n_optional = len(listed) - n_required
    least, most = max(least - n_required, 0), None if most is None else most - n_required
    if (most is not None and least > most) or (not further and least > n_optional):
        return None
    if not n_required and (most == 0 or not (listed or further)):
        return '"{" "}"'
    others = ' | "}"' * (not n_required and not least)
    others += f" | {NO_REPEATS}" * bool((further and least > 1) or (any_order and listed[_N_LOW:]))
    if not listed:
        return f'"{{" ({repeated(further, least, most)} "}}"{others})'

    is_counted = bool(least) or most is not None
    order = _any_order(listed, further) if any_order else _in_order(listed, further, is_counted)
    is_below_most = "true" if most is None or most > _MAX_COUNT else f"lt({_COUNT}, {most})"
    member, after = lark.new_name(), lark.new_name()
    choices = []
    members = listed + [Member(further, is_required=False)] * bool(further)
    for (rule, is_required), (conditions, changes) in zip(members, order.steps, strict=True):
        if not any_order and not further and least > n_optional:  # or too few would be left
            conditions.append(f"ge({_COUNT}, {least - n_optional})")
        if not is_required and is_counted:
            conditions.append(is_below_most)
            changes.append(f"incr({_COUNT})")
            n_optional -= 1
        choices.append(f"{rule} {_changed(lark, after, changes or ['_'])} {_if(conditions)}")
    lark.rule(" | ".join(choices), f"{member}::_")
    goes_on = _if([order.has_room, f"or({is_below_most}, not({order.has_required}))"])
    ends = _if([order.has_required, f"ge({_COUNT}, {least})"])
    # llguidance fails on a rule that is entered again with a change, so `member` is given none.
    lark.rule(f'", " {member}::_ {goes_on} | "}}" {ends}', f"{after}::_")
    return f'"{{" ({member}::0{others})'


def _in_order(listed: list[Member], further: str, is_counted: bool) -> _Order:
    """The low bits hold the place of the first that may still come."""
    steps, earliest = [], 0
    for i in range(len(listed) + bool(further)):
        place = min(i + 1, len(listed))
        changes = [f"bit_and({_MAX_COUNT << _N_LOW:#x})", f"bit_or({place})"]
        conditions = [f"ge({_LOW}, {earliest})", f"le({_LOW}, {i})"]
        steps.append((conditions, changes if is_counted else [str(place)]))
        earliest = place if listed[place - 1].is_required else earliest
    return _Order(steps, f"ge({_LOW}, {earliest})", has_room=f"lt({_LOW}, {len(steps)})")


def _any_order(listed: list[Member], further: str) -> _Order:
    """Each has a bit. If there are too many for that, the low bits count the required ones."""
    n_required = sum(each.is_required for each in listed)
    steps: list[tuple[list[str], list[str]]]
    if len(listed) > _N_LOW:
        steps = [([], [f"incr({_LOW})"] * each.is_required) for each in listed]
        has_required, has_room = f"eq({_LOW}, {n_required})", "true"
    else:
        required, optional = count(), count(n_required)
        bits = [next(required if each.is_required else optional) for each in listed]
        steps = [([f"bit_clear({bit})"], [f"set_bit({bit})"]) for bit in bits]
        has_required = f"is_ones([0:{n_required}])" if n_required else "true"
        has_room = "true" if further else f"not(is_ones([0:{len(listed)}]))"
    return _Order(steps + [([], [])] * bool(further), has_required, has_room)


def _changed(lark: Lark, rule: str, changes: list[str]) -> str:
    """A rule can make only one change, and llguidance drops it if the rule has no condition."""
    for change in reversed(changes[1:]):
        rule, body = lark.new_name(), f"{rule}::{change} %if ge(_, 0)"
        lark.rule(body, f"{rule}::_")
    return f"{rule}::{changes[0]}"


def _if(conditions: list[str]) -> str:
    return "%if " + reduce(lambda a, b: f"and({a}, {b})", conditions, "true")
