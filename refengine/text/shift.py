"""What to forget when a text outgrows its context. `Slot.drop` then does the forgetting."""

from dataclasses import dataclass
from typing import Self

from refengine.errors import CacheFull

MAKE_ROOM = "raise n_ctx (-c), or let old tokens be dropped with context_shift (--context-shift)"


@dataclass(frozen=True)
class Shift:
    """The older half of what follows the first `keep` tokens.

    Keep at least one. Models park spare attention on the first token, and babble without it.
    """

    keep: int

    def choose(self, n_tokens: int, n_past: int, capacity: int) -> tuple[range, Self]:
        """The tokens to drop, and the rule for what is left. n_past: how many are decoded."""
        if self.keep >= capacity:
            raise CacheFull(
                f"the {self.keep} kept tokens fill the context: keep fewer, or raise n_ctx (-c)"
            )
        n = max(n_tokens - capacity, (n_past - self.keep + 1) // 2)
        return range(self.keep, self.keep + n), self
