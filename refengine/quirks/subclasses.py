"""Giving the parts of a context, or a tokenizer, the defects that quirks name."""

from collections.abc import Iterable
from functools import cache
from typing import TypeVar

from refengine.vocab.tokenizer import Tokenizer
from refengine.weights.hub import Source

from . import attention, compressed, names, planner, recurrent, transfer, vocabulary

T = TypeVar("T")

# Where two of these override one method, the earlier runs first.
_DEFECTS: dict[type, str] = {
    compressed.CompressedShift: names.COMPRESSED_SHIFT,
    compressed.EraseBeforeUpdate: names.ERASE_BEFORE_UPDATE,
    attention.SeqDivReversed: names.SEQ_DIV_REVERSED,
    attention.SeqKeepOneStream: names.SEQ_KEEP_ONE_STREAM,
    attention.MlaShiftHadamard: names.MLA_SHIFT_HADAMARD,
    attention.YarnShiftGain: names.YARN_SHIFT_GAIN,
    attention.MsaDenseFallback: names.MSA_DENSE_FALLBACK,
    attention.WindowIgnored: names.WINDOW_IGNORED,
    transfer.SaveBeforeUpdate: names.SAVE_BEFORE_UPDATE,
    transfer.EmptyLoadKeeps: names.EMPTY_LOAD_KEEPS,
    transfer.LoadBeforeUpdate: names.LOAD_BEFORE_UPDATE,
    recurrent.RecurrentWildcard: names.RECURRENT_WILDCARD,
    recurrent.RecurrentNegative: names.RECURRENT_NEGATIVE,
    transfer.LoadsNegativeStates: names.RECURRENT_NEGATIVE,
    recurrent.SharedStateShift: names.SHARED_STATE_SHIFT,
    recurrent.StateCopyTooLong: names.STATE_COPY_TOO_LONG,
    planner.TrialEvicts: names.TRIAL_EVICTS,
    planner.FailedDecodeHead: names.FAILED_DECODE_HEAD,
    planner.LostWindow: names.LOST_WINDOW,
    transfer.FailedLoadResidue: names.FAILED_LOAD_RESIDUE,
}
_WITH_ANY_QUIRK = attention.CopiesWholeStreams, planner.UpdatesFirst
TOKENIZER_QUIRKS: dict[str, type[Tokenizer]] = {
    "nfc-ignored": vocabulary.NfcIgnored,
    "prepend-scheme-ignored": vocabulary.PrependSchemeIgnored,
    "html-tag-ends": vocabulary.HtmlTagEnds,
    "special-token-matching": vocabulary.SpecialTokenMatching,
    "ascii-letter-case": vocabulary.AsciiLetterCase,
    "missing-byte-splits": vocabulary.MissingByteSplits,
    "wordpiece-words": vocabulary.WordPieceWords,
}


def tokenizer_with_quirks(source: Source, quirks: str | Iterable[str] = "upstream") -> Tokenizer:
    """As `Tokenizer.load`, with the named defects of llama.cpp, or by default with all of them."""
    named = names.parse_quirks(quirks, TOKENIZER_QUIRKS)
    defects = [defect for name, defect in TOKENIZER_QUIRKS.items() if name in named]
    defective: type[Tokenizer] = type(Tokenizer.__name__, (*defects, Tokenizer), {})
    return defective.load(source)


def with_quirks(part: T, quirks: frozenset[str]) -> T:
    """A sub-cache, composite, planner or transfer, with the named defects that are its own."""
    if not quirks:
        return part
    defective: T = object.__new__(_defective_class(part.__class__, quirks))  # type: ignore[arg-type]
    vars(defective).update(vars(part))
    return defective


@cache
def _defective_class(right: type, quirks: frozenset[str]) -> type:
    defects = [defect for defect, name in _DEFECTS.items() if name in quirks]
    its_own = [
        defect for defect in (*defects, *_WITH_ANY_QUIRK) if issubclass(right, _part(defect))
    ]
    return type(right.__name__, (*its_own, right), {})


def _part(defect: type) -> type:
    """The right class that a defect derives from. It applies to that class's subclasses too."""
    return next(each for each in defect.__mro__ if not each.__module__.startswith(__package__))
