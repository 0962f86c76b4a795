"""What `print(ctx.memory)` and a notebook show: a map of each stream that is in use."""

from dataclasses import dataclass

from refengine.memory.protocol import StreamView

from .cell_map import cell_map
from .panels import Strip
from .spelling import Piece


@dataclass(frozen=True)
class MemoryMaps:
    """Every context has one of these and few are printed, so the renderers are imported late."""

    piece: Piece

    def text(self, views: list[StreamView]) -> str:
        from .as_text import panels_text

        return panels_text(self._strips(views), width=100)

    def html(self, views: list[StreamView]) -> str:
        from .as_html import panels_html

        return panels_html(self._strips(views))

    def _strips(self, views: list[StreamView]) -> list[Strip]:
        in_use = [view for view in views if view.cells] or views[:1]
        return [cell_map(view, self.piece, fold_above=32, before=None) for view in in_use]
