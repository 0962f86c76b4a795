"""How an answer differs from the expected one, or why there is none.

Baselines, causes and searches read its fields. It is put into words only to be shown.
"""

import math
import re
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

# By the name that a baseline stores, what a report calls it.
SYMPTOMS = {
    "hang": "a hang",
    "crash": "a crash",
    "error": "an error",
    "protocol": "a reply that breaks the protocol",
    "tokens": "wrong tokens",
    "text": "wrong text",
    "probabilities": "wrong probabilities",
    "returns": "a wrong return value",
    "positions": "wrong positions",
    "cells": "wrong cells",
    "mask": "a wrong mask",
    "picks": "wrong picks of the indexer",
    "layout": "another layout",
    "shape": "a result of the wrong size",
    "not-finite": "NaN or infinity",
    "zeros": "zeros",
    "logits": "wrong logits",
    "values": "wrong values",
    "bytes": "wrong bytes",
    "other": "a wrong answer",
}
_WITHOUT_AN_ANSWER = "hang", "crash", "error", "protocol"
_EXACT = "returns", "positions", "cells", "shape", "bytes", "tokens", "text"
_NUMBER = re.compile(r"(?<![\w.])(-?\d+|0x[0-9a-f]+|True|False|None)(?![\w.])")

_BYTE = "byte {index} is {found}, expected {expected}"
_FLOATS = (
    "off by NMSE {error:.1e}, and the bound is {bound:.0e}; "
    "value {index} is {found:.7g}, expected {expected:.7g}"
)
_MEDIAN = "off by NMSE {error:.1e} for the median token, and the bound is {bound:.0e}"


class Wrong(Enum):
    """Each way to differ: its symptom, and its wording."""

    # There is no answer
    HANG = "hang", "{found}"
    CRASH = "crash", "{found}"
    ERROR = "error", "{found}"
    PROTOCOL = "protocol", "{found}"
    OTHER = "other", "{found}"
    # A step of a scenario
    RETURNS = "returns", "it returns {found}, expected {expected}"
    POSITION = "positions", "sequence {seq} has {name} {found}, expected {expected}"
    CELLS = "cells", "{token}: the {name} cache has {found} cells, expected {expected}"
    N_MASKS = "mask", "the {name} cache has masks for {found} tokens, expected {expected}"
    MASK = (
        "mask",
        "{token} sees {found} cells of the {name} cache ({context[0]}), "
        "expected {expected} ({context[1]})",
    )
    PICKS = "picks", "{name} is {found}, expected {expected}"
    LAYOUT = "layout", "{name} is {found}, expected {expected}"
    SHAPE = "shape", "the logits are shaped {found}, expected {expected}"
    N_LOGPROBS = "shape", "it has log-probabilities for {found} tokens, expected {expected}"
    LOGPROBS = "shape", "its log-probabilities {found}"
    LOGITS = "logits", "{token}: the logits are " + _FLOATS
    MEDIAN_LOGITS = "logits", "the logits are " + _MEDIAN
    TENSOR = "values", "{name}: " + _FLOATS
    MEDIAN_TENSOR = "values", "{name}: " + _MEDIAN
    TENSOR_SIZE = "shape", "{name} has {found} bytes, expected {expected}"
    AT_WORST = "values", "at worst NMSE {error:.1e}"
    TOO_NOISY = "values", "cannot tell: at worst NMSE {error:.1e}, but the model is that noisy"
    # A kernel's result
    SIZE = "shape", "the result has {found} bytes, expected {expected}"
    BYTES = "bytes", _BYTE
    VALUES = "values", "the result is " + _FLOATS
    TIE = "layout", "{context} values on a rounding tie went the other way; " + _BYTE
    ORDER = "layout", "it sums in another order; " + _BYTE
    # Text
    TOKENS = "tokens", "in {name}, from token {index} it gives {found}, and upstream {expected}"
    TEXT = (
        "text",
        "at character {index}, after {context}, it writes {found}, and upstream {expected}",
    )
    OUTCOME = "text", "it {found}, and upstream {expected}"
    PROBABILITY = (
        "probabilities",
        "after {name}, token {index} has probability {found:.6g}, and upstream {expected:.6g}"
        "{context}",
    )
    ROUTE = "other", "{name}: from {context} {index} it gives {found!r}, expected {expected!r}"

    def __init__(self, symptom: str, wording: str) -> None:
        self.symptom, self.wording = symptom, wording


@dataclass(frozen=True)
class Mismatch:
    kind: Wrong = Wrong.OTHER
    found: Any = ""
    expected: Any = ""
    name: str = ""  # of what is wrong: a field, a sub-cache, a tensor, a text or a sampler
    seq: int | None = None
    pos: int | None = None
    index: int | None = None  # of the first value, byte, character or token that is wrong
    context: Any = ""  # whatever else the wording shows
    error: float | None = None  # an NMSE
    bound: float | None = None
    said: str | None = None  # the engine's own words
    signal: str = ""  # the one that killed it
    step: int = -1  # before any, or of a golden that has none
    op: str = ""  # the step's, or "open"

    def at(self, step: int, op: str) -> "Mismatch":
        return replace(self, step=step, op=op)

    @property
    def symptom(self) -> str:
        if self.error is not None and not math.isfinite(self.error):
            return "not-finite"
        if self.error is not None and self.found == 0 and two_digits(self.error) == 1:
            return "zeros"
        return self.kind.symptom

    @property
    def size(self) -> float | None:
        """The NMSE, if floats are merely off."""
        return two_digits(self.error or 0) if self.symptom in ("logits", "values") else None

    @property
    def values(self) -> str | None:
        """The numbers in its fields, if it is of something exact. Baselines keep this order."""
        if self.symptom not in _EXACT:
            return None
        where = [part for part in (self.name, self.seq, self.pos, self.index) if part is not None]
        parts = *where, self.context, self.found, self.expected
        return " ".join(number for part in parts for number in _NUMBER.findall(str(part)))

    @property
    def complaint(self) -> str | None:
        """How an engine failed to answer, less the paths and numbers that differ among goldens."""
        if self.symptom not in _WITHOUT_AN_ANSWER:
            return None
        text = re.sub(r"\S+\.gguf|/\S*refengine-\S*", "FILE", f"{self.found} {self.said or ''}")
        return " ".join(re.sub(r"0x[0-9a-f]+|\d+", "0", text).split())

    @property
    def manner(self) -> str:
        """What the mismatches of one fault tend to share."""
        return self.wording if self.kind is Wrong.RETURNS else self.complaint or self.symptom

    @property
    def wording(self) -> str:
        """Without the step."""
        is_placed = self.seq is not None
        token = f"sequence {self.seq}, position {self.pos}" if is_placed else f"token {self.index}"
        text = self.kind.wording.format(token=token, **vars(self))
        return text if self.said is None else f"{text}: {self.said}"

    def __str__(self) -> str:
        place = "opening the model" if self.op == "open" else f"step {self.step} ({self.op})"
        return f"{place}: {self.wording}" if self.op else self.wording


def two_digits(error: float) -> float:
    """As reports show an NMSE, and as baselines store it."""
    return float(f"{error:.1e}")
