"""The fewest calls, and then the fewest tokens and options, that still break a law."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from refengine.oracle.formats.scenario import Decode, Options, Run, SeqAdd, SeqDiv, Step

from .judge import Case, Judge, Violation
from .ledger import sequences_of


def shrink(judge: Judge, found: Violation, is_spent: Callable[[], bool]) -> Violation:
    tried: set[str] = set()

    def still_fails(case: Case) -> Violation | None:
        if (key := repr(case)) in tried:
            return None
        tried.add(key)
        again = judge.again(case)
        # A simpler case must not wander into a known defect, nor into a tipped rounding.
        if not again or again.symptom != found.symptom or again.all_risks - found.all_risks:
            return None
        if judge.can_tip(again):
            if not judge.with_other_tokens(again.case, 1):
                return None
        return again

    while True:
        start = found
        for simpler in _SIMPLIFICATIONS:
            while better := _first(simpler(found.case), still_fails, is_spent):
                found = better
        if found is start:
            return found


def _first(
    cases: Iterator[Case], judge: Callable[[Case], Violation | None], is_spent: Callable[[], bool]
) -> Violation | None:
    for case in cases:
        if is_spent():
            break
        if found := judge(case):
            return found
    return None


def _replaced(case: Case, start: int, stop: int, *calls: Step) -> Case:
    return Case(case.options, (*case.calls[:start], *calls, *case.calls[stop:]))


def _without_calls(case: Case) -> Iterator[Case]:
    n = len(case.calls) - 1
    for size in sorted({n // 2, 2, 1} - {0}, reverse=True):
        for start in range(n - size + 1)[:: size if size > 2 else 1]:
            yield _replaced(case, start, start + size)


def _without_divisions(case: Case) -> Iterator[Case]:
    """A division is recomputed with shifts, so the fault may be in those."""
    for i, call in enumerate(case.calls):
        if isinstance(call, SeqDiv):
            yield _replaced(case, i, i + 1, SeqAdd(op="seq_add", seq=call.seq, delta=4))


def _decodes(case: Case) -> Iterator[tuple[int, list[Run]]]:
    return ((i, call.batch) for i, call in enumerate(case.calls) if isinstance(call, Decode))


def _with_batch(case: Case, i: int, runs: list[Run]) -> Case:
    return _replaced(case, i, i + 1, Decode(op="decode", batch=runs))


def _without_runs(case: Case) -> Iterator[Case]:
    for i, runs in _decodes(case):
        for j in range(len(runs)) if len(runs) > 1 else ():
            yield _with_batch(case, i, runs[:j] + runs[j + 1 :])


def _joined(case: Case) -> Iterator[Case]:
    """Two decodes in a row as one, and two runs of a sequence as one."""
    for i, runs in _decodes(case):
        if isinstance(following := case.calls[min(i + 1, len(case.calls) - 1)], Decode):
            if i + 1 < len(case.calls):
                yield _replaced(case, i, i + 2, Decode(op="decode", batch=runs + following.batch))
        for j, (a, b) in enumerate(pairwise(runs)):
            if a.seq == b.seq and b.pos is None:
                tokens = (a.tokens or []) + (b.tokens or [])
                both = b.model_copy(update={"tokens": tokens, "pos": a.pos})
                yield _with_batch(case, i, [*runs[:j], both, *runs[j + 2 :]])


def _fewer_tokens(case: Case) -> Iterator[Case]:
    for i, runs in _decodes(case):
        for j, run in enumerate(runs):
            n = len(tokens := run.tokens or [])
            sizes = sorted({size for size in (1, n // 2, n * 3 // 4, n - 1) if 0 < size < n})
            changes: list[dict[str, Any]] = [{"tokens": tokens[:size]} for size in sizes]
            changes += [{"pos": None}] * (run.pos is not None)
            changes += [{"seq": seq} for seq in run.seqs if len(run.seqs) > 1]
            for change in changes:
                yield _with_batch(
                    case, i, [*runs[:j], run.model_copy(update=change), *runs[j + 1 :]]
                )


def _renumbered(case: Case) -> Iterator[Case]:
    """Sequences from 0, in the order in which they first appear."""
    order = dict.fromkeys(seq for call in case.calls for seq in sorted(sequences_of(call)))
    new = {seq: i for i, seq in enumerate(order)}

    def changed(call: Step) -> Step:
        call = call.model_copy(deep=True)
        for part in call.batch if isinstance(call, Decode) else [call]:
            for name in {"seq", "seq_src", "seq_dst"} & vars(part).keys():
                old = getattr(part, name)
                ids = [new[seq] for seq in old] if isinstance(old, list) else new.get(old, old)
                setattr(part, name, ids)
        return call

    if any(seq != i for seq, i in new.items()):
        yield Case(case.options, tuple(map(changed, case.calls)))


def _plainer_options(case: Case) -> Iterator[Case]:
    options, usual = case.options, Options()
    n_ctx_seq = options.n_ctx // (1 if options.kv_unified else options.n_seq_max)
    n_used = 1 + max((seq for call in case.calls for seq in sequences_of(call)), default=0)
    changes: list[dict[str, Any]] = [
        {"n_seq_max": n_used},
        {"n_seq_max": max(n_used, options.n_seq_max - 1)},
        {"kv_unified": False},
        {"type_k": "f32", "type_v": "f32", "flash_attn": False},
        {"type_k": "f16", "type_v": "f16"} if options.type_k != "f32" else {},
        *({name: getattr(usual, name)} for name in ("n_ubatch", "swa_full", "n_rs_seq")),
    ]
    for change, size in [*((change, n_ctx_seq) for change in changes), ({}, usual.n_ctx)]:
        new = options.model_copy(update=change)
        new.n_ctx = size * (1 if new.kv_unified else new.n_seq_max)
        if new != options:
            yield Case(new, case.calls)


_SIMPLIFICATIONS = (
    _without_divisions,
    _without_calls,
    _without_runs,
    _joined,
    _fewer_tokens,
    _renumbered,
    _plainer_options,
)
