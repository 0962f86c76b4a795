"""A stream of cells as a strip of boxes, with what changed since an earlier look."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

from refengine.memory.protocol import Cell, StreamView

from .panels import Box, Strip
from .spelling import Piece, TokenNames

LOST = "freed", "replaced"  # the changes in which a cell loses its token

_LABELS = "cell", "token", "pos", "seqs", "shift", "change", "was", ""
_MOST_BOXES = 300


def change(old: Cell | None, new: Cell | None) -> str:
    """What happened to a cell, in a word."""
    if not old or not new:
        return "new" if new else "freed" if old else ""
    if old.token != new.token:
        return "replaced"
    if old.pos != new.pos:  # a position that moved with no shift is another token's
        return "shifted" if old.shift != new.shift else "replaced"
    if old.seqs != new.seqs:
        return "shared" if set(new.seqs) - set(old.seqs) else "left"
    return "rotated" if old.shift != new.shift else ""


def cell_map(now: StreamView, piece: Piece, fold_above: int, before: StreamView | None) -> Strip:
    """With more than `fold_above` cells in use, only the ends of a run of like cells are drawn."""
    old = before.cells if before else now.cells
    names, old_names = TokenNames(now.cells, piece), TokenNames(old, piece)

    def box(first: int, last: int) -> Box:
        a, b, what = now.cells.get(first), now.cells.get(last), word(first)
        place, head = _span(first, last), "^head" * (first == now.head)
        was = "" if what not in LOST else old_names.of(first) if first == last else "..."
        if not a or not b:
            return Box([place, "free", "", "", "", what, was, head], "changed" if what else "free")
        token = names.of(first) if first == last else "..."
        seqs, shift = ",".join(map(str, a.seqs)), f"{a.shift:+}" * bool(a.shift)
        lines = [place, token, _span(a.pos, b.pos), seqs, shift, what, was, head]
        return Box(lines, "changed" if what else "used")

    def word(index: int) -> str:
        return change(old.get(index), now.cells.get(index))

    def likeness(index: int) -> Any:
        cell = now.cells.get(index)
        return word(index), index >= now.head, cell and (cell.pos - index, cell.seqs, cell.shift)

    def spans() -> Iterator[tuple[int, int]]:
        folds, end = max(len(now.cells), len(old)) > fold_above, max([-1, *now.cells, *old]) + 1
        for (what, _, is_used), group in groupby(range(end), likeness):
            run = list(group)
            if not (is_used or what) and len(run) > 4:
                yield run[0], run[-1]
            elif folds and len(run) > 8:
                yield from [*_singly(run[:3]), (run[3], run[-3]), *_singly(run[-2:])]
            else:
                yield from _singly(run)
        edges = sorted({end, max(end, now.head), now.size})
        yield from ((first, stop - 1) for first, stop in pairwise(edges))

    listed = list(spans())
    boxes = [box(*span) for span in listed[:_MOST_BOXES]]
    if len(listed) > _MOST_BOXES:
        boxes.append(Box([_span(listed[_MOST_BOXES][0], now.size - 1), "not drawn", *[""] * 6]))
    kept = [i for i in range(len(_LABELS)) if any(each.lines[i] for each in boxes)]
    return Strip(
        f"{now.name}: {len(now.cells)} of {now.size} cells used",
        [_LABELS[i] for i in kept],
        [Box([each.lines[i] for i in kept], each.look) for each in boxes],
    )


def _singly(indices: list[int]) -> list[tuple[int, int]]:
    return [(index, index) for index in indices]


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"
