"""Telling upstream's known defects from new ones. docs/defects.md describes each.

The search does not aim at them. A violation takes a defect's name only if it has that defect's
symptom and cannot do without a call that meets the defect's conditions.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from refengine.oracle.formats.scenario import (
    Decode,
    Load,
    Options,
    Save,
    SeqAdd,
    SeqCp,
    SeqDiv,
    SeqKeep,
    SeqRm,
    Step,
)
from refengine.oracle.search.case import sequences_of
from refengine.quirks import names

from .facts import Facts
from .ledger import Ledger, movement

Move = SeqAdd | SeqDiv
Condition = Callable[[Any, Ledger], object]


class Defect(NamedTuple):
    meaning: str
    symptoms: tuple[str, ...]
    calls: Any  # the types of call that can meet it
    is_met: Condition  # by such a call, which is about to be made


DEFECTS: dict[str, Defect] = {}


def risks_of(call: Step, ledger: Ledger) -> frozenset[str]:
    possible = {name: each for name, each in DEFECTS.items() if isinstance(call, each.calls)}
    return frozenset(name for name, defect in possible.items() if defect.is_met(call, ledger))


def _defect(name: str, *symptoms: str, meaning: str = "") -> Callable[[Condition], Condition]:
    """A condition is tried only on calls of the type that its first parameter has."""

    def register(is_met: Condition) -> Condition:
        calls = is_met.__annotations__["call"]
        DEFECTS[name] = Defect(meaning or names.QUIRKS[name], symptoms, calls, is_met)
        return is_met

    return register


def _is_compressed(ledger: Ledger) -> bool:
    return ledger.facts.number("attention.compress_ratios") > 0 and ledger.facts.window > 0


def _pools_keys(ledger: Ledger) -> bool:
    keys = "attention.compress_ratios", "attention.indexer.kpool"
    return any(map(ledger.facts.number, keys)) and not _is_compressed(ledger)


def _has_streams(ledger: Ledger) -> bool:
    return not ledger.options.kv_unified or _is_compressed(ledger)


def _is_copying(ledger: Ledger) -> bool:
    """Whether a copy between streams is waiting for the next decode."""
    return _has_streams(ledger) and any(isinstance(call, SeqCp) for call in ledger.since_decode)


@_defect(names.YARN_SHIFT_GAIN, "logits")
def _(call: Move, ledger: Ledger) -> object:
    return ledger.facts.keys.get("rope.scaling.type") == "yarn"


@_defect(names.MLA_SHIFT_HADAMARD, "logits")
def _(call: Move, ledger: Ledger) -> object:
    is_unrotated = ledger.facts.number("attention.key_length_mla") or ledger.facts.block_size
    return ledger.options.type_k == "q8_0" and is_unrotated


@_defect(names.SEQ_DIV_REVERSED, "logits")  # after those two, which spoil a division as well
def _(call: SeqDiv, ledger: Ledger) -> object:
    return True


@_defect(names.TRIAL_EVICTS, "logits", "positions")
def _(call: Decode, ledger: Ledger) -> object:
    longest = max(len(ledger.seqs[seq].cells) for seq in sequences_of(call))
    outgrows = longest + call.n_tokens > ledger.facts.window > 0
    # The search for cells must come round to used ones. The smallest cache has 256.
    comes_round = ledger.has_freed or ledger.n_decoded + call.n_tokens > 256
    return call.n_tokens > ledger.options.n_ubatch and outgrows and comes_round


@_defect(names.FAILED_DECODE_HEAD, "logits")
def _(call: Decode, ledger: Ledger) -> object:
    is_too_long = ledger.n_cells_after(call) > ledger.options.n_ctx_seq
    return is_too_long and _has_streams(ledger) and ledger.facts.number("attention.indexer.top_k")


@_defect(names.SAVE_BEFORE_UPDATE, "logits")
def _(call: Save, ledger: Ledger) -> object:
    return _is_copying(ledger) or any(isinstance(each, Move) for each in ledger.since_decode)


@_defect(names.LOAD_BEFORE_UPDATE, "logits")
def _(call: Load, ledger: Ledger) -> object:
    return _is_copying(ledger)


@_defect(names.ERASE_BEFORE_UPDATE, "logits")
def _(call: SeqRm | SeqKeep, ledger: Ledger) -> object:
    return _is_compressed(ledger) and _is_copying(ledger)


@_defect(names.SEQ_KEEP_ONE_STREAM, "positions", "logits")
def _(call: SeqKeep, ledger: Ledger) -> object:
    others = (each for seq, each in enumerate(ledger.seqs) if seq != call.seq)
    return _has_streams(ledger) and any(each.cells for each in others)


@_defect(names.RECURRENT_WILDCARD, "refusal")
def _(call: SeqRm, ledger: Ledger) -> object:
    return call.seq < 0 and ledger.facts.is_recurrent


@_defect(names.RECURRENT_NEGATIVE, "positions", "logits")
def _(call: SeqAdd, ledger: Ledger) -> object:
    last = ledger.seqs[call.seq].history.last
    return ledger.facts.is_recurrent and last >= 0 > movement(call)(last)


@_defect(names.SHARED_STATE_SHIFT, "positions", "refusal")
def _(call: Move, ledger: Ledger) -> object:
    return ledger.facts.is_recurrent and ledger.shares_its_state(call.seq)


@_defect(names.EMPTY_LOAD_KEEPS, "positions", "logits")
def _(call: Load, ledger: Ledger) -> object:
    save, saved = ledger.saves[call.name]
    if call.seq is None or save.seq is None:
        return any(now.cells and not saved[seq].cells for seq, now in enumerate(ledger.seqs))
    return ledger.seqs[call.seq].cells and not saved[save.seq].cells


@_defect(names.FAILED_LOAD_RESIDUE, "positions", "logits")
def _(call: Load, ledger: Ledger) -> object:
    return call.cut or ledger.n_cells_after(call) > ledger.options.n_ctx_seq


@_defect(names.MSA_DENSE_FALLBACK, "logits")
def _(call: Decode, ledger: Ledger) -> object:
    return ledger.options.flash_attn and ledger.options.kv_unified and ledger.facts.block_size


@_defect(names.LOST_WINDOW, "logits", "positions")
def _(call: Decode, ledger: Ledger) -> object:
    if not (window := ledger.facts.window):
        return False
    for sequence in (ledger.seqs[seq] for seq in sequences_of(call)):
        dropped = sequence.history.positions[: sequence.n_dropped]
        first_seen = sequence.history.last + 2 - window
        if sequence.may_need_dropped and any(p is not None and p >= first_seen for p in dropped):
            return True
    return False


# --- Those that no quirk of ours reproduces


@_defect("shared-token-aborts", "abort", meaning="a token that several sequences share aborts")
def _(call: Decode, ledger: Ledger) -> object:
    is_shared = any(len(run.seqs) > 1 for run in call.batch)
    return is_shared and ledger.facts.number("attention.compress_ratios")


@_defect("pooled-keys-overwritten", "logits", meaning="sharing cells mixes up pooled keys")
def _(call: SeqRm, ledger: Ledger) -> object:
    cells = [each.held_cells() for each in ledger.seqs]
    is_sharing = sum(map(len, cells)) > len(set().union(*cells))
    return call.p1 >= 0 and not _has_streams(ledger) and is_sharing and _pools_keys(ledger)


@_defect("broken-pools-give-nan", "nan", meaning="a token that finds no whole pool sees nothing")
def _(call: Decode, ledger: Ledger) -> object:
    held = (ledger.seqs[seq].history.held for seq in sequences_of(call))
    return _pools_keys(ledger) and any(b - a != 1 for each in held for a, b in pairwise(each))


@_defect("rollback-copy-ignored", "logits", meaning="a copy does not take over a rollback")
def _(call: SeqCp, ledger: Ledger) -> object:
    return ledger.options.n_rs_seq and ledger.seqs[call.seq_src].is_cut


@_defect("rollback-copy-aborts", "abort", meaning="a save aborts after a rollback and a copy")
def _(call: Save, ledger: Ledger) -> object:
    cut = (seq for seq, each in enumerate(ledger.seqs) if each.is_cut)
    return call.seq is None and ledger.options.n_rs_seq and any(map(ledger.shares_its_state, cut))


@_defect("rollback-stale-snapshot", "logits", meaning="a state is moved without its snapshots")
def _(call: SeqRm, ledger: Ledger) -> object:
    rolls_back = ledger.options.n_rs_seq and call.p0 > 0 and ledger.cut_by(call)
    return rolls_back and call.seq not in ledger.last_decoded


@_defect("first-token-logits", "logits", meaning="cogvlm gives the logits of the wrong token")
def _(call: Decode, ledger: Ledger) -> object:
    return ledger.facts.architecture == "cogvlm"


@_defect(
    "scan-mixes-sequences", "logits", "abort", meaning="plamo2 mixes up the sequences of a batch"
)
def _(call: Decode, ledger: Ledger) -> object:
    return ledger.facts.architecture == "plamo2" and len(sequences_of(call)) > 1


@_defect(
    "uneven-reserve-aborts", "abort", meaning="kimi-linear aborts for some values of n_seq_max"
)
def _(call: Step, ledger: Ledger) -> object:
    return False  # it comes before any call


def on_opening(facts: Facts, options: Options) -> str | None:
    """The known defect that would abort the making of this context."""
    is_uneven = not options.kv_unified and min(options.n_ubatch, options.n_ctx) % options.n_seq_max
    return "uneven-reserve-aborts" if facts.architecture == "kimi-linear" and is_uneven else None
