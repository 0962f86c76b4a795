"""Byte-pair encoding: a word starts as characters, and the best-ranked neighbours join first."""

import heapq
from array import array
from collections.abc import Callable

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
