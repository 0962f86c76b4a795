"""The kind of a failure, read from what its verdict says."""

import re

from .results import Result

# By the name that a baseline stores: what a report calls it, and how a verdict says it.
# The first that matches holds.
_SYMPTOMS = {
    "hang": ("a hang", r"it did not answer within"),
    "crash": ("a crash", r"it (exited with|was killed|closed its output|gives no answer)"),
    "error": ("an error", r"the engine reports|/\S+ answers \d+"),
    "protocol": ("a reply that breaks the protocol", r"it printed|its reply"),
    "tokens": ("wrong tokens", r"in .*, from token \d+ it gives"),
    "text": ("wrong text", r"at character \d+|it (writes|raises)"),
    "probabilities": ("wrong probabilities", r"after \w+, token \d+ has probability"),
    "returns": ("a wrong return value", r"it returns"),
    "positions": ("wrong positions", r"sequence \d+ has pos_m"),
    "cells": ("wrong cells", r".* cache has \d+ cells"),
    "mask": ("a wrong mask", r".*( sees \d+ cells|cache has masks)"),
    "picks": ("wrong picks of the indexer", r"selected is"),
    "layout": ("another layout", r"(slots|cells|pos_min|state)\b|it sums in|\d+ values on a"),
    "shape": (
        "a result of the wrong size",
        r".*(are shaped|result has \d+ bytes|log-probabilities)",
    ),
    "not-finite": ("NaN or infinity", r".*NMSE (nan|inf)"),
    "zeros": ("zeros", r".*NMSE 1\.0e\+00.* is -?0, expected"),
    "logits": ("wrong logits", r".*the logits are"),
    "values": ("wrong values", r".*NMSE"),
    "bytes": ("wrong bytes", r"byte \d+ is"),
    "other": ("a wrong answer", r""),
}
_WITHOUT_AN_ANSWER = "hang", "crash", "error", "protocol"
_EXACT = "returns", "positions", "cells", "shape", "bytes", "tokens", "text"

_LARGEST = 1e30

_PLACE = re.compile(r"(step \d+ \(\w+\)|opening the model): ")
_NUMBER = re.compile(r"(?<![\w.])(-?\d+|0x[0-9a-f]+|True|False|None)(?![\w.])")


def symptom_of(result: Result) -> str:
    said = without_place(result.detail)
    return next(name for name, (_, pattern) in _SYMPTOMS.items() if re.match(pattern, said))


def in_words(symptom: str) -> str:
    return _SYMPTOMS.get(symptom, _SYMPTOMS["other"])[0]  # a baseline may name any


def without_place(detail: str) -> str:
    return detail[found.end() :] if (found := _PLACE.match(detail)) else detail


def size_of(result: Result) -> float | None:
    """The NMSE of the first floats that are wrong."""
    found = re.search(r"NMSE (\d\.\de[-+]\d+)", result.detail)
    return float(found[1]) if found and symptom_of(result) in ("logits", "values") else None


def worst_of(result: Result) -> float | None:
    """The largest NMSE in the golden, as a number that JSON can hold."""
    if (first := size_of(result)) is None or result.error is None:
        return first
    return result.error if result.error < _LARGEST else _LARGEST  # which a NaN is not below


def values_of(result: Result) -> str | None:
    """The numbers in a verdict on something exact. They are the same on every run."""
    if symptom_of(result) not in _EXACT:
        return None
    return " ".join(_NUMBER.findall(without_place(result.detail)))


def complaint_of(result: Result) -> str | None:
    """How an engine failed to answer, without the paths and numbers that differ among goldens."""
    if symptom_of(result) not in _WITHOUT_AN_ANSWER:
        return None
    said = re.sub(r"\S+\.gguf|/\S*refengine-\S*", "FILE", without_place(result.detail))
    return " ".join(re.sub(r"0x[0-9a-f]+|\d+", "0", said).split())
