"""The steps of the generated goldens. Released goldens hold them, so add a script, never edit one.

Positions count from `start`, where the architecture's recipe has its scenarios begin.
"""

from collections.abc import Callable
from typing import Any

from refengine.models.recipe import FeatureScript

Fields = dict[str, Any]  # as in a scenario's JSON
Steps = list[Fields]


def run(seq: int, count: int, **more: Any) -> Fields:
    return {"seq": seq, "count": count, **more}


def decode(*runs: Fields) -> Fields:
    return {"op": "decode", "batch": list(runs)}


def seq_rm(seq: int, p0: int = -1, p1: int = -1) -> Fields:
    return {"op": "seq_rm", "seq": seq, "p0": p0, "p1": p1}


def seq_cp(source: int, target: int, p0: int = -1) -> Fields:
    return {"op": "seq_cp", "seq_src": source, "seq_dst": target, "p0": p0, "p1": -1}


def seq_add(seq: int, p0: int, delta: int) -> Fields:
    return {"op": "seq_add", "seq": seq, "p0": p0, "p1": -1, "delta": delta}


# --- The operations of the memory, on three sequences


def sequences(start: int, unified: bool, recurrent: bool) -> Steps:
    if unified and not recurrent:
        copy = [seq_cp(2, 0, start + 20), seq_rm(0, start + 22)]
    else:  # a stream or a recurrent state can be copied only as a whole
        copy = [seq_rm(0), seq_cp(1, 0)]
    # Upstream's seq_keep would spare the sequences in other streams.
    before_keeping = [] if unified else [seq_rm(0), seq_rm(1)]
    return [
        decode(run(0, 22, pos=start), run(1, 5, pos=start), run(0, 2)),
        seq_cp(0, 2),
        decode(run(2, 3), run(0, 1)),
        seq_rm(1, start + 3),
        seq_rm(2, start + 1, start + 3),
        decode(run(0, 1), run(1, 1), run(2, 1)),
        *copy,
        decode(run(0, 1), run(1, 1), run(2, 1)),
        seq_rm(1),
        decode(run(1, 3, pos=start + 7)),
        *before_keeping,
        {"op": "seq_keep", "seq": 2},
        decode(run(2, 2), run(0, 2, pos=start)),
        {"op": "clear", "data": True},
        decode(run(1, 4, pos=start)),
    ]


def shifts(start: int) -> Steps:
    return [
        {"op": "can_shift"},
        decode(run(0, 24, pos=start), run(1, 6, pos=start + 3)),
        seq_rm(0, start + 2, start + 8),
        seq_add(0, start + 8, -6),
        decode(run(0, 2), run(1, 1)),
        seq_add(1, -1, 9),
        seq_add(1, -1, -2),
        seq_cp(1, 2),
        decode(run(0, 1), run(1, 1), run(2, 1)),
        # No decode follows, because upstream would rotate the keys the wrong way.
        {"op": "seq_div", "seq": 0, "p0": start, "p1": -1, "d": 2},
    ]


def state(start: int) -> Steps:
    return [
        decode(run(0, 10, pos=start), run(1, 3, pos=start), run(0, 12), run(1, 3)),
        {"op": "save", "name": "whole"},
        {"op": "save", "name": "one", "seq": 0},
        {"op": "save", "name": "part", "seq": 1, "partial": True},
        decode(run(0, 2), run(1, 4)),
        seq_rm(0),
        {"op": "load", "name": "one", "seq": 2},
        decode(run(2, 2)),
        {"op": "load", "name": "part", "seq": 1, "partial": True},
        seq_rm(1, start + 6),
        decode(run(1, 2)),
        {"op": "load", "name": "whole"},
        decode(run(0, 1), run(1, 1)),
    ]


def failures(start: int, n_vocab: int, n_ctx_seq: int) -> Steps:
    return [
        decode(run(0, 10, pos=start), run(1, 4, pos=start)),
        decode(run(0, 2, pos=start + 11)),  # a gap
        decode(run(1, 1), run(0, 2, pos=start + 9)),  # a step back
        decode({"seq": 0, "tokens": [n_vocab]}),  # no such token
        decode(run(0, n_ctx_seq - 4, logits="none")),  # no room
        decode(run(0, 2), run(1, 1)),
        {"op": "can_shift"},
    ]


def small_window(unified: bool) -> Steps:
    target = 0 if unified else 2
    return [
        decode(run(0, 60, logits="none"), run(1, 20)),
        *[decode(run(0, 60))] * 5,
        decode(run(1, 2), run(0, 1)),
        {"op": "save", "seq": 0},
        {"op": "load", "seq": target},
        decode(run(target, 2)),
    ]


def rollback(start: int) -> Steps:
    """For n_rs_seq=3, and micro-batches of 16."""
    return [
        decode(run(0, 18, pos=start), run(1, 9, pos=start)),  # split so as to spare the tails
        seq_rm(0, start + 17),  # refused: its run was too long for snapshots
        decode(run(0, 4), run(1, 4)),
        seq_rm(0, start + 18),  # refused: no snapshot is from before the run
        seq_rm(0, start + 19),
        seq_rm(1, start + 12),
        seq_rm(1, start + 11),  # refused: a second rollback
        {"op": "save", "seq": 0},
        decode(run(0, 3), run(1, 3)),
        seq_cp(1, 2),
        seq_rm(1, start + 14),  # refused: the state is shared
        seq_rm(2),
        seq_rm(1, start + 13),
        decode(run(1, 2)),
        {"op": "load", "seq": 2},
        seq_rm(2, start + 18),  # refused: saved state has no snapshots
        decode(run(2, 19)),
        decode(run(0, 1), run(1, 1), run(2, 1)),
    ]


# --- The types of the cache and of the weights

TWO_SHIFTS = [
    decode(run(0, 16)),
    seq_rm(0, 2, 8),
    seq_add(0, 8, -6),
    decode(run(0, 1)),
    seq_add(0, 0, 20),
    decode(run(0, 2)),
]
SHIFTED_COPY = [decode(run(0, 9)), seq_cp(0, 1), seq_add(1, 0, 3), decode(run(0, 1), run(1, 1))]
SHORT_PROMPT = [decode(run(0, 9)), decode(run(0, 1))]


# --- For basic engines


def _one_by_one(n_tokens: int, every: int) -> Steps:
    """Only some of the logits are kept, since they are most of a golden's bytes."""
    asked = [n % every == 0 for n in range(1, n_tokens + 1)]
    return [decode(run(0, 1) if ask else run(0, 1, logits="none")) for ask in asked]


# The second part reads the cache, and ends past 128, where chunks and compressed blocks end.
LONG_PROMPT = [decode(run(0, 37)), decode(run(0, 98)), decode(run(0, 1))]
SINGLE_STEPS = _one_by_one(24, every=3)
LATE_STEPS = [decode(run(0, 120, logits="none")), *_one_by_one(12, every=2)]
ONE_PROMPT = [decode(run(0, 37))]
FEW_STEPS = _one_by_one(4, every=2)


# --- An architecture's own features. `FeatureScript` says what each script is for.


def prompt(start: int) -> Steps:
    return [decode(run(0, 20, pos=start)), decode(run(0, 1))]


_LONG = [decode(run(0, n)) for n in (1, 2, 1, 122, 1, 1, 1, 125, 5, 141)]
_LONG_COPIED = [
    decode(run(0, 141), run(1, 30), run(2, 200)),
    seq_cp(0, 1),
    {"op": "save", "name": "one", "seq": 0},
    {"op": "save", "name": "part", "seq": 0, "partial": True},
    decode(run(0, 119), run(1, 117)),
    {"op": "load", "name": "one", "seq": 2},
    {"op": "load", "name": "part", "seq": 0, "partial": True},
    seq_rm(0, 141),
    seq_rm(1),
    # Sequence 1 starts late, so it would see any block that its removal had left behind.
    decode(run(0, 116), run(1, 7, pos=250), run(2, 118)),
]
_ALL_LOGITS = decode(run(0, 6, logits="all"))
_FAR = decode(run(0, 12, pos=3000, logits="all"))

FOR_FEATURES: dict[FeatureScript, Callable[[int], Steps]] = {
    "prompt": prompt,
    "prompt-shifted": lambda start: [*prompt(start), seq_add(0, -1, 5), decode(run(0, 2))],
    "all-logits": lambda _: [_ALL_LOGITS],
    "all-logits-shifted": lambda _: [_ALL_LOGITS, seq_add(0, 0, 2), decode(run(0, 1))],
    "far": lambda _: [_FAR],
    "far-shifted": lambda _: [_FAR, seq_rm(0, 0, 3004), seq_add(0, 0, -2900), decode(run(0, 2))],
    "long": lambda _: _LONG,
    "long-copied": lambda _: _LONG_COPIED,
    "crowded": lambda _: [decode(run(2, 100)), seq_cp(2, 3), decode(run(0, 60), run(1, 120))],
}
