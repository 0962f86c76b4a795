"""When two answers count as the same.

Bookkeeping and stored bytes must be equal. Floats are compared by their normalized mean squared
error (NMSE), because upstream's own depend on the CPU and the batch size: a difference in the
last bit sometimes tips a rounding to a narrower type, and that then spreads. So the bound
follows the narrowest type in play. Each is at least ten times the furthest that upstream was
seen from itself (docs/goldens.md has the figures), and far below what a planted fault causes.
"""

import base64
from collections.abc import Iterable

import numpy as np

from refengine.kernels.formats import format_named

from . import kernel_cases as cases
from .scenario import Answer, Scenario

BOUNDS = {"f32": 1e-9, "f16": 1e-5, "bf16": 2e-4, "quantized": 2e-3}


def nmse(found: np.ndarray, expected: np.ndarray) -> float:
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):  # a NaN or an infinity here fails every bound
        error = np.square(found - expected).sum()
        return float(error / np.square(expected).sum()) if error else 0.0


def logit_bound(scenario: Scenario) -> float:
    options = scenario.context
    # What gets rounded while running: the cache's rows, and activations to suit the weights.
    rounded_to = [options.type_k, options.type_v, format_named(scenario.model.type).activation]
    if options.flash_attn:  # upstream's then reads even an F32 cache as F16
        rounded_to.append("f16")
    return max(BOUNDS.get(type.lower(), BOUNDS["quantized"]) for type in rounded_to)


def scenario_difference(scenario: Scenario, answers: Iterable[Answer]) -> str | None:
    """The first place where `answers` depart from the recorded ones."""
    bound = logit_bound(scenario)
    for index, (step, answer) in enumerate(zip(scenario.steps, answers, strict=True)):
        if step.expect and (difference := _answer_difference(answer, step.expect, bound)):
            return f"step {index} ({step.op}): {difference}"
    return None


def _answer_difference(found: Answer, expected: Answer, bound: float) -> str | None:
    found_fields = found.model_dump(exclude={"logits"})
    for field, value in expected.model_dump(exclude={"logits"}, exclude_none=True).items():
        if difference := _first_difference(field, found_fields[field], value):
            return difference
    if expected.logits is None:
        return None
    rows = found.logits or []
    if [len(row) for row in rows] != [len(row) for row in expected.logits]:
        return (
            f"the {len(rows)} rows of logits are not shaped as the {len(expected.logits)} recorded"
        )
    for i, (row, wanted) in enumerate(zip(rows, expected.logits, strict=True)):
        if not (error := nmse(np.array(row), np.array(wanted))) <= bound:
            return f"logits[{i}] are off by NMSE {error:.1e}, and the bound is {bound:.0e}"
    return None


def _first_difference(place: str, found: object, expected: object) -> str | None:
    if found == expected:
        return None
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        key = next(key for key in expected if found[key] != expected[key])
        return _first_difference(f"{place}.{key}", found[key], expected[key])
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        i = next(i for i in range(len(found)) if found[i] != expected[i])
        return _first_difference(f"{place}[{i}]", found[i], expected[i])
    return f"{place} is {found!r}, but {expected!r} was recorded"


def kernel_bound(case: cases.Case) -> float | None:
    """None means the same bytes."""
    if isinstance(case, cases.Quantize | cases.Dequantize | cases.Copy):
        return None
    if isinstance(case, cases.Matmul) and case.repacked:
        return None
    if isinstance(case, cases.Attend) and format_named(case.type).activation == "q8_1":
        return BOUNDS["f16"]  # upstream rounds the query's block sums to F16, and we do not
    return BOUNDS["f32"]


def kernel_difference(case: cases.Case, result: np.ndarray) -> str | None:
    found = np.frombuffer(result.tobytes(), np.uint8)
    expected = np.frombuffer(base64.b64decode(case.expect or ""), np.uint8)
    if len(found) != len(expected):
        return f"the result has {len(found)} bytes, but {len(expected)} were recorded"
    if (bound := kernel_bound(case)) is None:
        for i in np.flatnonzero(found != expected):
            return f"byte {i} is {found[i]:#04x}, but {expected[i]:#04x} was recorded"
    elif not (error := nmse(found.view("<f4"), expected.view("<f4"))) <= bound:
        return f"the result is off by NMSE {error:.1e}, and the bound is {bound:.0e}"
    return None
