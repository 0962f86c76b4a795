"""What a memory can do, for code that should not care of which kind it is."""

from dataclasses import dataclass
from typing import Self

from .batch import MAX_POS
from .composite import Composite


@dataclass(frozen=True)
class Abilities:
    capacity: int  # the most tokens in a sequence
    keeps_every_token: bool  # so that a saved sequence can be taken back to any of them
    can_rewind: bool  # whether `seq_rm` can take back any number of tokens
    n_undoable: int  # how many of the latest decode's tokens it can take back
    can_cut: bool  # whether tokens can go from the middle, and those after them move down
    can_branch: bool  # whether a sequence can take over a range of another's tokens
    mixes_lengths: bool  # whether one pass takes runs of unequal lengths from several sequences
    shares_a_window: bool  # whether `seq_cp` shares cells that a window would want to overwrite

    @classmethod
    def of(cls, memory: Composite) -> Self:
        settings = memory.settings
        sums_up = bool(memory.recurrent or memory.compressed)
        return cls(
            capacity=settings.n_ctx_seq if memory.attention else MAX_POS,
            keeps_every_token=not sums_up and not memory.windowed,
            can_rewind=not sums_up and (not memory.windowed or memory.can_shift()),
            n_undoable=settings.n_rs_seq if sums_up else MAX_POS,
            can_cut=not sums_up and memory.can_shift(),
            can_branch=not sums_up,
            mixes_lengths=not sums_up and settings.kv_unified,
            shares_a_window=bool(memory.windowed) and settings.kv_unified,
        )
