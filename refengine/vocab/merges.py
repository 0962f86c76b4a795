"""Byte-pair encoding: a word starts as characters, and the best-ranked neighbours join first."""

import heapq
from array import array
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise

from refengine.system.cancellation import check_cancelled

from .long_texts import SLICE

Rank = Callable[[str, str], int | None]  # of joining two pieces: low goes first, and None never


def merge(word: str, rank: Rank) -> list[str]:
    """Of equally ranked pairs the leftmost goes first.

    `tokenizers` cannot express that, and SentencePiece vocabularies are full of such ties.
    """
    n = len(word)
    # A piece is known by where it starts. One that has joined the piece before it ends at 0.
    end_of, start_before = array("q", range(1, n + 1)), array("q", range(-1, n))

    def candidate(start: int) -> int | None:
        """The piece at `start` with the next, as one number that sorts by rank and then place."""
        if start < 0 or not 0 < (middle := end_of[start]) < n:
            return None
        ranked = rank(word[start:middle], word[middle : end_of[middle]])
        return None if ranked is None else ranked * n + start

    queue = [each for each in map(candidate, range(n)) if each is not None]
    heapq.heapify(queue)
    while queue:
        best = heapq.heappop(queue)
        start = best % n
        if candidate(start) == best:  # or one of the two has changed since
            middle = end_of[start]
            end_of[start], end_of[middle] = end_of[middle], 0
            start_before[end_of[start]] = start
            for changed in start_before[start], start:
                if (each := candidate(changed)) is not None:
                    heapq.heappush(queue, each)
    return [word[start:end] for start, end in enumerate(end_of) if end]


def merge_in_slices(word: str, merge: Callable[[str], list[str]]) -> Iterator[str]:
    """The pieces of `merge(word)`.

    Pieces are those of the whole word if each two neighbours, merged alone, give the same two.
    That holds within a slice. So a slice begins a few pieces back, and if it gives the first of
    them again, it holds across the seam too.
    """
    merge, ends = lru_cache(16)(merge), array("q", [0])
    for stop in [*range(SLICE, len(word), SLICE), len(word)]:
        n_back = 1
        while True:
            check_cancelled()
            first = max(len(ends) - 1 - n_back, 0)
            pieces = merge(word[ends[first] : stop])
            if first == 0 or ends[first] + len(pieces[0]) == ends[first + 1]:
                break
            n_back *= 2
        ends[first:] = array("q", accumulate(map(len, pieces), initial=ends[first]))
    for start, stop in pairwise(ends):
        check_cancelled()
        yield word[start:stop]
