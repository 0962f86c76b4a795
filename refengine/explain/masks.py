"""Which cells a decode's tokens saw."""

from collections.abc import Collection, Iterator, Sequence

from refengine.drawing.panels import Matrix, Panel, Table
from refengine.drawing.spelling import Piece, readable, token_names
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.formats.protocol import Reply
from refengine.oracle.formats.scenario import numbers, ranges

# A mask of more columns than this is listed as ranges, and then only for a few tokens.
_MOST_COLUMNS, _MOST_ROWS, _MOST_LISTED = 40, 24, 4
_LEGEND = {"#": "read", "o": "visible, but not picked by the indexer", ".": "masked"}

Rows = Sequence[Collection[int]]  # some cells for each token


def masks(engine: OurEngine, reply: Reply, piece: Piece) -> Iterator[Panel]:
    """One for each sub-cache that attention reads. An indexer sees what its attention does."""
    labels = token_labels(engine, piece) if reply.masks else []
    for name, its_masks in (reply.masks or {}).items():
        if name == "indexer":
            continue
        views = [v for v in engine.ctx._composite.views() if v.name.split()[0] == name]
        used = [stream * view.size + i for stream, view in enumerate(views) for i in view.cells]
        title = f"{name}: the attention mask, by cell"
        title += f", where stream 1 starts at {views[0].size}" * (len(views) > 1)
        seen = [numbers(each) for each in its_masks[-_MOST_ROWS:]]
        if name == "mla" and engine.selected:
            yield mask(title, labels, used, seen, [each.tolist() for each in engine.selected])
        else:
            yield mask(title, labels, used, seen)


def mask(
    title: str, labels: Sequence[str], used: Collection[int], seen: Rows, picked: Rows = ()
) -> Panel:
    """A row for each of the last tokens. `picked` narrows what they saw to what they read."""
    is_wide = len(used) > _MOST_COLUMNS
    n = _MOST_LISTED if is_wide else _MOST_ROWS
    title += f" (the last {n} tokens)" * (len(labels) > n)
    labels, seen, read = labels[-n:], seen[-n:], (picked or seen)[-n:]
    if is_wide:
        lists = [ranges(sorted(cells)) for cells in read]
        header = "token", "reads cells" if picked else "sees cells"
        return Table(title, header, list(zip(labels, lists, strict=True)))

    columns = sorted(set(used).union(*seen))
    marks = [
        "".join("#" if c in does else "o" if c in may else "." for c in columns)
        for may, does in zip(seen, read, strict=True)
    ]
    legend = _LEGEND if picked else _LEGEND | {"#": "visible"}
    legend = {mark: meaning for mark, meaning in legend.items() if mark in "".join(marks)}
    return Matrix(title, list(map(str, columns)), list(zip(labels, marks, strict=True)), legend)


def token_labels(engine: OurEngine, piece: Piece) -> list[str]:
    """For the tokens of the latest decode. A token's name depends on its neighbours."""
    names = {}
    for view in reversed(engine.ctx._composite.views()):  # the first is the most complete
        for index, name in token_names(view.cells.values(), piece).items():
            cell = view.cells[index]
            names[cell.token, cell.pos, cell.seqs[0]] = name

    labels = []
    for id, pos, seqs, _ in engine.tokens_in_order():
        name = names.get((id, pos, min(seqs))) or readable([piece(id)])[0]
        labels.append(f"{name} (pos {pos}{f', seq {seqs[0]}' * (engine.ctx.n_seq_max > 1)})")
    return labels
