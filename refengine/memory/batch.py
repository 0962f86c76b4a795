"""The tokens of one decode: building a batch, checking it and splitting it."""

import operator
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from refengine.errors import InvalidBatch

MAX_POS = 2**31 - 2  # positions are int32, as in llama.h, and a range must end beyond the last

Outputs = Literal["last", "all", "none"] | bool | Iterable[bool]


class Token(NamedTuple):
    id: int
    pos: int
    seqs: tuple[int, ...]  # it joins all of these, and attends to the first
    output: int | None  # its row in the logits, if they are wanted


@dataclass(frozen=True)
class _Run:
    ids: list[int]
    positions: list[int] | None
    seqs: tuple[int, ...]
    outputs: list[bool]


class Batch:
    """Tokens of any number of sequences, to be decoded in one call."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    def __len__(self) -> int:
        return sum(len(run.ids) for run in self._runs)

    def add(
        self,
        tokens: int | Iterable[int],
        pos: int | Iterable[int] | None = None,
        seq: int | Iterable[int] = 0,
        logits: Outputs = "last",
    ) -> "Batch":
        """Append tokens, and return the batch.

        pos: the first token's position, or every token's. None continues the sequence.
        seq: a sequence id, or several that share these tokens in a unified cache.
        logits: "last", "all" (or True), "none" (or False), or a flag for each token.
        """
        ids, seqs = _integers(tokens, "token ids"), _integers(seq, "sequence ids")
        positions = None if pos is None else _integers(pos, "positions")
        if positions and not isinstance(pos, Iterable):
            positions = list(range(positions[0], positions[0] + len(ids)))
        outputs = _outputs(logits, len(ids))
        if positions is not None and len(positions) != len(ids):
            raise InvalidBatch(f"{len(ids)} tokens were given {len(positions)} positions")
        if not seqs:
            raise InvalidBatch("a token must belong to some sequence")
        self._runs.append(_Run(ids, positions, tuple(dict.fromkeys(seqs)), outputs))
        return self


def _integers(values: Any, what: str) -> list[int]:
    if isinstance(values, np.ndarray):
        values = values.tolist()
    try:
        return [operator.index(v) for v in (values if isinstance(values, Iterable) else [values])]
    except TypeError as error:
        raise InvalidBatch(f"{what} must be whole numbers: {error}") from None


def _outputs(logits: Outputs, n: int) -> list[bool]:
    if isinstance(logits, bool | np.bool_):
        return [bool(logits)] * n
    if isinstance(logits, str):
        if logits in ("last", "all", "none"):
            return [logits == "all" or (logits == "last" and i == n - 1) for i in range(n)]
    elif isinstance(logits, Iterable) and len(flags := [bool(flag) for flag in logits]) == n:
        return flags
    raise InvalidBatch("logits must be 'last', 'all', 'none' or a flag for each token")


def checked_tokens(
    batch: Batch, n_vocab: int, n_seq_max: int, pos_range: Callable[[int], tuple[int, int]]
) -> list[Token]:
    """Fill in positions and enforce `llama_decode`'s rules.

    `pos_range` gives a sequence's first and last position in the cache, or (-1, -1).
    """
    tokens: list[Token] = []
    cached: dict[int, tuple[int, int]] = {}
    latest: dict[int, int] = {}  # each sequence's last position so far in this batch
    n_outputs = 0
    for run in batch._runs:
        for seq in run.seqs:
            if not 0 <= seq < n_seq_max:
                raise InvalidBatch(f"sequence id {seq} is out of range: n_seq_max is {n_seq_max}")
            if seq not in cached:
                cached[seq] = pos_range(seq)
            if cached[seq] != cached[run.seqs[0]]:
                raise InvalidBatch(
                    f"sequences {run.seqs[0]} and {seq} cannot share a token: they hold positions "
                    f"{cached[run.seqs[0]]} and {cached[seq]}"
                )
        start = latest.get(run.seqs[0], cached[run.seqs[0]][1]) + 1
        positions = run.positions or range(start, start + len(run.ids))
        for id, pos, wanted in zip(run.ids, positions, run.outputs, strict=True):
            if not 0 <= id < n_vocab:
                raise InvalidBatch(f"token id {id} is out of range: the model has {n_vocab} tokens")
            for seq in run.seqs:
                _check_position(seq, pos, cached[seq][1], latest.get(seq))
                latest[seq] = pos
            tokens.append(Token(id, pos, run.seqs, n_outputs if wanted else None))
            n_outputs += wanted
    if not tokens:
        raise InvalidBatch("the batch is empty")
    return tokens


def _check_position(seq: int, pos: int, last_cached: int, last_in_batch: int | None) -> None:
    if not 0 <= pos <= MAX_POS:
        raise InvalidBatch(f"position {pos} is out of range: 0 to {MAX_POS}")
    if last_in_batch is not None:
        last, allowed = last_in_batch, pos in (last_in_batch, last_in_batch + 1)
    else:  # an empty sequence may start anywhere
        last, allowed = last_cached, last_cached < 0 or pos == last_cached + 1
    if not allowed:
        problem = "leaves a gap" if pos > last else "goes back (seq_rm removes a tail)"
        raise InvalidBatch(
            f"sequence {seq} ends at position {last} and must go on at {last + 1}: {pos} {problem}"
        )


# A batch runs through the model as micro-batches of at most n_ubatch tokens. The split decides
# which cells the tokens land in, so ours is upstream's. It does not change the logits.


def split_in_order(tokens: list[Token], n_ubatch: int) -> list[list[Token]]:
    return [tokens[i : i + n_ubatch] for i in range(0, len(tokens), n_ubatch)]


def split_equally(tokens: list[Token], n_ubatch: int) -> list[list[Token]]:
    """Each micro-batch takes equally many tokens from sequences with consecutive ids.

    Upstream needs that shape to treat neighbouring streams as one tensor.
    """
    waiting: dict[int, deque[int]] = {}  # indices into `tokens`
    for i, token in enumerate(tokens):
        waiting.setdefault(token.seqs[0], deque()).append(i)

    ubatches = []
    while waiting:
        # Read the batch once from its first waiting token, picking up the next id on meeting it.
        seq = min(waiting, key=lambda seq: waiting[seq][0])
        chosen, reached = [seq], waiting[seq][0]
        while len(chosen) <= n_ubatch:
            later = next((i for i in waiting.get(chosen[-1] + 1, ()) if i > reached), None)
            if later is None:
                break
            chosen.append(chosen[-1] + 1)
            reached = later

        each = min(max(n_ubatch // len(chosen), 1), *(len(waiting[seq]) for seq in chosen))
        ubatches.append([tokens[waiting[seq].popleft()] for seq in chosen for _ in range(each)])
        waiting = {seq: queue for seq, queue in waiting.items() if queue}
    return ubatches
