"""The verdict on one golden."""

import re
from dataclasses import dataclass, field

STATUSES = {
    "passed": "it answered as expected",
    "failed": "its behaviour is wrong, or it crashed or hung",
    "defect": "it has a known defect of upstream",
    "layout": "its behaviour is right, with other cells, state bytes or order of sums",
    "tie": "it differs only in values that lie on a rounding tie",
    "accepted": "it failed, as the baseline says it does",
    "unsupported": "it says that it cannot do this",
    "skipped": "nothing was compared",
}


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    detail: str = ""
    defects: tuple[str, ...] = ()
    hung: bool = False
    error: float | None = None  # the size of a numeric failure, as an NMSE
    seconds: float = field(default=0.0, compare=False)
    beyond_tier: bool = False  # it is unsupported because the engine is of the basic tier


def step_of(detail: str) -> int:
    """The step that a failure names, or -1 if it came before any."""
    found = re.match(r"step (\d+)", detail)
    return int(found[1]) if found else -1
