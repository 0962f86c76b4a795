"""When two answers to a scenario count as the same.

*Behaviour* is what any right engine shares: return values, positions, how much attention sees,
and logits. *Layout* is which cells it used and its state bytes, which another allocator may
choose otherwise.

Floats are compared by their normalized mean squared error (NMSE), because upstream's own depend
on the CPU and the batch size: a difference in the last bit sometimes tips a rounding to a
narrower type, and that then spreads. `bounds.py` says how far they may differ.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refengine.oracle.formats.scenario import Answer, CellRun, numbers

from .bounds import BOUNDS as BOUNDS

_WINDOWS = {"swa", "compressed"}  # the sub-caches that drop old cells


def nmse(found: np.ndarray, expected: np.ndarray) -> float:
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):  # a NaN or an infinity here fails every bound
        error = np.square(found - expected).sum()
        return float(error / np.square(expected).sum()) if error else 0.0


def float_difference(found: np.ndarray, expected: np.ndarray, bound: float) -> str | None:
    error = nmse(found, expected)
    return None if error <= bound else described(error, bound, found, expected)


def described(error: float, bound: float, found: np.ndarray, expected: np.ndarray) -> str:
    with np.errstate(all="ignore"):
        i = int(np.argmax(np.abs(found.ravel() - expected.ravel())))  # a NaN counts as largest
    values = f"value {i} is {found.flat[i]:.7g}, expected {expected.flat[i]:.7g}"
    return f"off by NMSE {error:.1e}, and the bound is {bound:.0e}; {values}"


def logit_errors(found: Answer, expected: Answer) -> list[float]:
    """For each row of a decode. There are none if the shapes differ."""
    rows = _logit_rows(found, expected)
    return [] if isinstance(rows, str) else [row.error for row in rows]


@dataclass
class Comparison:
    """The first difference of each sort."""

    bound: float
    has_window: bool
    compares_picks: bool = True  # narrow sums tip an indexer's picks too often
    noisy: Collection[tuple[int, int]] = ()  # (step, row) of logits shown to differ by chance
    behaviour: str | None = None
    layout: str | None = None
    step: int | None = None  # of the first difference of either sort
    is_numeric: bool = False  # whether only the logits or an indexer's picks show it
    error: float | None = None  # the NMSE, if `behaviour` is a difference in logits
    worst: float = 0.0  # the largest NMSE of the rows that passed

    def add(
        self, index: int, request: Any, found: Answer, expected: Answer, order: Sequence[Any] = ()
    ) -> None:
        """`order` has the tokens in the order of their masks."""
        behaviour = self._bookkeeping(found, expected)
        layout = _first_of(found, expected, "slots", "cells", "pos_min", "state")
        # Cell numbers mean the same only while the layouts agree.
        same_cells = not (self.layout or layout) and bool(found.slots and expected.slots)
        behaviour = behaviour or _attention(found, expected, same_cells, order)
        if not behaviour:
            if same_cells and self.compares_picks:
                behaviour = _first_of(found, expected, "selected")
            if behaviour := behaviour or self._logits(index, request, found, expected):
                self.is_numeric = not self.behaviour
        place = f"step {index} ({request.op}): "
        self.behaviour = self.behaviour or (behaviour and place + behaviour)
        self.layout = self.layout or (layout and place + layout)
        if self.step is None and (behaviour or layout):
            self.step = index

    def _logits(self, index: int, request: Any, found: Answer, expected: Answer) -> str | None:
        if isinstance(rows := _logit_rows(found, expected), str):
            return rows
        outputs = [token for token in getattr(request, "tokens", ()) if token.logits]
        for i, (token, row) in enumerate(zip(outputs, rows, strict=False)):
            if row.error <= self.bound:
                self.worst = max(self.worst, row.error)
            elif (index, i) not in self.noisy:
                self.error = self.error if self.behaviour else row.error
                difference = described(row.error, self.bound, row.found, row.wanted)
                return (
                    f"sequence {token.seqs[0]}, position {token.pos}: the logits are {difference}"
                )
        return None

    def _bookkeeping(self, found: Answer, expected: Answer) -> str | None:
        if expected.returns is not None and found.returns != expected.returns:
            return f"it returns {found.returns}, expected {expected.returns}"
        # How soon a window's old cells go is the allocator's choice.
        for field in ["pos_max"] if self.has_window else ["pos_max", "pos_min"]:
            pairs = zip(getattr(found, field) or (), getattr(expected, field) or (), strict=False)
            for seq, (a, b) in enumerate(pairs):
                if a != b:
                    return f"sequence {seq} has {field} {a}, expected {b}"
        for name in (found.cells or {}).keys() & (expected.cells or {}).keys() - _WINDOWS:
            assert found.cells and expected.cells
            if found.cells[name] != expected.cells[name]:
                held, wanted = _held(found.cells[name]), _held(expected.cells[name])
                for seq, pos in sorted((held - wanted) + (wanted - held)):
                    counts = f"{held[seq, pos]} cells, expected {wanted[seq, pos]}"
                    return f"sequence {seq}, position {pos}: the {name} cache has {counts}"
        return None


def _held(runs: list[CellRun]) -> Counter[tuple[int, int]]:
    return Counter((seq, pos) for run in runs for pos in numbers(run.pos) for seq in run.seqs)


def _attention(
    found: Answer, expected: Answer, same_cells: bool, order: Sequence[Any]
) -> str | None:
    for name in sorted((found.masks or {}).keys() & (expected.masks or {}).keys()):
        assert found.masks and expected.masks
        masks, wanted = found.masks[name], expected.masks[name]
        if masks == wanted:
            continue
        if len(masks) != len(wanted):
            return f"the {name} cache has masks for {len(masks)} tokens, expected {len(wanted)}"
        counts, wanted_counts = ([len(numbers(row)) for row in rows] for rows in (masks, wanted))
        if not same_cells and sorted(counts) == sorted(wanted_counts):
            continue
        pairs = (
            zip(masks, wanted, strict=True)
            if same_cells
            else zip(counts, wanted_counts, strict=True)
        )
        i = next(i for i, (a, b) in enumerate(pairs) if a != b)
        who = f"sequence {order[i].seqs[0]}, position {order[i].pos}" if order else f"token {i}"
        return (
            f"{who} sees {counts[i]} cells of the {name} cache ({masks[i]}), "
            f"expected {wanted_counts[i]} ({wanted[i]})"
        )
    return None


class _Row(NamedTuple):
    found: np.ndarray
    wanted: np.ndarray
    error: float


def _logit_rows(found: Answer, expected: Answer) -> list[_Row] | str:
    """Or what is wrong with their shape."""
    if expected.logits is None:
        return []
    wanted = [np.array(row) for row in expected.logits]
    if found.logits is None and (likeliest := getattr(found, "logprobs", None)) is not None:
        if len(likeliest) != len(wanted):
            return f"it has log-probabilities for {len(likeliest)} tokens, expected {len(wanted)}"
        for given, row in zip(likeliest, wanted, strict=True):
            if not given or not 0 <= min(given) <= max(given) < len(row):
                return f"its log-probabilities must be of ids from 0 to {len(row) - 1}"
        return list(map(_from_logprobs, likeliest, wanted))
    rows = found.logits or []
    if list(map(len, rows)) != list(map(len, wanted)):
        return f"the logits are shaped {_shape(rows)}, expected {_shape(expected.logits)}"
    return [_Row(a, b, nmse(a, b)) for a, b in zip(map(np.array, rows), wanted, strict=True)]


def _from_logprobs(given: dict[int, float], wanted: np.ndarray) -> _Row:
    """Log-probabilities are logits less a common offset. Ids that are left out count as right."""
    ids, values, found = list(given), np.array(list(given.values())), wanted.copy()
    with np.errstate(all="ignore"):
        # A fitted offset would make a lone value right whatever it was, so that gets softmax's own.
        offset = np.mean(wanted[ids] - values) if len(ids) > 1 else np.logaddexp.reduce(wanted)
        found[ids] = values + offset
    return _Row(found, wanted, nmse(found, wanted) * len(wanted) / len(ids))  # as if all were given


def _shape(rows: list[list[float]]) -> str:
    return f"[{len(rows)}, {' or '.join(map(str, sorted(set(map(len, rows))))) or 0}]"


def _first_of(found: Answer, expected: Answer, *fields: str) -> str | None:
    """What either side leaves out is not compared."""
    for field in fields:
        if (a := getattr(found, field)) != (b := getattr(expected, field)):
            if difference := _first_difference(field, a, b):
                return difference
    return None


def _first_difference(place: str, found: Any, expected: Any) -> str | None:
    if found == expected or found is None or expected is None:
        return None
    if isinstance(found, dict):
        parts = (_first_difference(f"{place}.{k}", found.get(k), v) for k, v in expected.items())
        return next(filter(None, parts), None)
    if isinstance(found, list) and len(found) == len(expected):
        i = next(i for i in range(len(found)) if found[i] != expected[i])
        return _first_difference(f"{place}[{i}]", found[i], expected[i])
    return f"{place} is {_shown(found)}, expected {_shown(expected)}"


def _shown(value: Any) -> str:
    text = f"[{'; '.join(map(_shown, value))}]" if isinstance(value, list) else str(value)
    return text if len(text) < 200 else text[:200] + "..."
