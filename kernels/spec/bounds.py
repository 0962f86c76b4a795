"""Checks of index arrays. They are compiled because they run for every layer of every token."""

from refengine.errors import InvalidArgument

from ..jit import Bytes, Floats, Ints, helper


@helper
def check_cells(cells: Ints, cache: Bytes) -> None:
    outside = False
    for i in range(len(cells)):
        outside |= (cells[i] < 0) | (cells[i] >= cache.shape[1])
    if outside:
        raise InvalidArgument("a cell index lies outside the cache")


@helper
def check_spans(spans: Ints, cells: Ints) -> None:
    for token in range(len(spans)):
        if not 0 <= spans[token, 0] < spans[token, 1] <= len(cells):
            raise InvalidArgument("a token's span is empty or lies outside the list of cells")


@helper
def check_rows(sources: Ints, targets: Ints, states: Floats) -> None:
    for token in range(len(sources)):
        if not (0 <= sources[token] < len(states) and 0 <= targets[token] < len(states)):
            raise InvalidArgument("a token's row lies outside the recurrent state")


@helper
def check_ids(ids: Ints, n_rows: int) -> None:
    for i in range(len(ids)):
        if not 0 <= ids[i] < n_rows:
            raise InvalidArgument("an index lies outside its table")
