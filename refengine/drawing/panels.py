"""What can be drawn. Every string is plain text, and no meaning rests on colour."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Box:
    lines: Sequence[str]  # one for each of its strip's labels
    look: Literal["used", "free", "changed"] = "used"


@dataclass(frozen=True)
class Strip:
    """Boxes in a row, which wraps."""

    title: str
    labels: Sequence[str]
    boxes: Sequence[Box]


@dataclass(frozen=True)
class Matrix:
    """Each row has a label, and a character for each column: "#" yes, "o" perhaps, "." no."""

    title: str
    columns: Sequence[str]
    rows: Sequence[tuple[str, str]]
    legend: dict[str, str]


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Bars:
    title: str
    values: Sequence[float]
    limit: float  # the size of a full bar


@dataclass(frozen=True)
class Dial:
    label: str
    before: float  # degrees, anticlockwise from the right
    now: float
    note: str


@dataclass(frozen=True)
class Dials:
    title: str
    dials: Sequence[Dial]


Panel = Strip | Matrix | Table | Bars | Dials


@dataclass
class Frame:
    title: str
    caption: str = ""
    facts: list[str] = field(default_factory=list)  # what came of it
    panels: list[Panel] = field(default_factory=list)


@dataclass(frozen=True)
class Story:
    title: str
    about: str
    frames: list[Frame]


def visible(text: str) -> str:
    """Spell out line breaks, escapes and whatever else would act on a terminal or not show."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
