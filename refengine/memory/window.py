"""How far from its own position a token sees."""

from dataclasses import dataclass
from typing import Any, Literal

from refengine.errors import InvalidArgument


@dataclass(frozen=True)
class Window:
    """With a size of 4, the token at position 9 sees:

    none       0-9
    standard   6-9
    chunked    8-9    the positions are cut into chunks, and it sees its own
    symmetric  7-11   for encoders, which look ahead
    """

    kind: Literal["none", "standard", "chunked", "symmetric"] = "none"
    size: int = 0

    def __bool__(self) -> bool:
        return self.kind != "none"

    def span(self, pos: Any) -> tuple[Any, Any]:
        """The first and last position seen from `pos`, a number or an array of them."""
        match self.kind:
            case "none":
                return 0 * pos, pos
            case "standard":
                return pos - self.size + 1, pos
            case "chunked":
                return pos - pos % self.size, pos
            case "symmetric":
                return pos - self.size // 2, pos + self.size // 2
        raise InvalidArgument(f"there is no kind of window called {self.kind!r}")
