"""Comparing an answer about text with upstream's, and saying where the two first part."""

from collections.abc import Iterator
from contextlib import suppress

from refengine.errors import Error
from refengine.oracle.engines import play_text
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.formats import text_cases as cases
from refengine.oracle.formats.mismatch import Mismatch, Wrong
from refengine.oracle.formats.protocol import Engine
from refengine.oracle.formats.text_vocabulary import Vocabulary
from refengine.vocab.byte_bpe import BYTE_OF
from refengine.vocab.tokenizer import Tokenizer

from .results import Result
from .verdicts import parting

# On a probability, as a share of it. docs/oracle/goldens.md has the measurements behind it.
BOUND = 1e-4
NEGLIGIBLE = 1e-12  # so unlikely that it may as well have been dropped


def run_text(name: str, golden: cases.TextCases, engine: Engine) -> Result:
    """`golden` holds one case."""
    (case,) = golden.cases
    if case.expect is None:
        return Result(name, "skipped", reason="it has no recorded answer")
    found = play_text.answer(case, golden.vocabulary, engine)
    if isinstance(case, cases.TokenizeCase):
        differences = _of_tokens(case, found, golden.vocabulary, isinstance(engine, OurEngine))
    elif isinstance(case, cases.SampleCase):
        differences = _of_probabilities(case, found)
    else:
        differences = _of_text(case.expect, found)
    mismatch = next(differences, None)
    return Result(name, "failed", mismatch) if mismatch else Result(name, "passed")


def _of_tokens(
    case: cases.TokenizeCase, found: cases.Ids, vocabulary: Vocabulary | None, is_ours: bool
) -> Iterator[Mismatch]:
    """Another engine may give upstream's ids, or those of the makers where upstream has a quirk."""
    assert case.expect and vocabulary
    for text, theirs, upstreams in zip(case.texts, found.tokens, case.expect.tokens, strict=True):
        if theirs != upstreams and (is_ours or theirs != _makers_ids(text, case, vocabulary)):
            at = parting(theirs, upstreams)
            got, wanted = (_shown(ids[at : at + 3], vocabulary) for ids in (theirs, upstreams))
            yield Mismatch(Wrong.TOKENS, got, wanted, repr(text), index=at)


def _makers_ids(text: str, case: cases.TokenizeCase, vocabulary: Vocabulary) -> list[int] | None:
    with suppress(Error):
        return Tokenizer.load(vocabulary.path()).encode(text, case.add_special, case.parse_special)
    return None


def _shown(ids: list[int], vocabulary: Vocabulary) -> str:
    spellings = vocabulary.spellings()

    def token(id: int) -> str:
        if not 0 <= id < len(spellings):
            return f"{id} (no such token)"
        text = spellings[id]
        if vocabulary.bytes == "symbols" and text not in vocabulary.special:
            spelt = b"".join(bytes([BYTE_OF[c]]) if c in BYTE_OF else c.encode() for c in text)
            text = spelt.decode(errors="ignore")
            if text.encode() != spelt:  # part of a character
                return f"{id} {spelt!r}"
        return f"{id} {text!r}"

    return f"[{', '.join(map(token, ids))}]" if ids else "no more"


def _of_text(
    expected: cases.Text | cases.Raised, found: cases.Text | cases.Raised
) -> Iterator[Mismatch]:
    if isinstance(expected, cases.Text) and isinstance(found, cases.Text):
        if found.text != expected.text:
            at = parting(found.text, expected.text)
            got, wanted = (repr(each.text[at : at + 24]) for each in (found, expected))
            before = repr(expected.text[max(at - 24, 0) : at])
            yield Mismatch(Wrong.TEXT, got, wanted, index=at, context=before)
    elif not (
        isinstance(expected, cases.Raised)
        and isinstance(found, cases.Raised)
        and expected.raised in found.raised  # an engine may add words of its own
    ):
        yield Mismatch(Wrong.OUTCOME, _outcome(found), _outcome(expected))


def _outcome(answer: cases.Text | cases.Raised) -> str:
    if isinstance(answer, cases.Text):
        return f"writes {answer.text[:60]!r}"
    return f"raises {answer.raised[:200]!r}"


def _of_probabilities(case: cases.SampleCase, found: cases.Distributions) -> Iterator[Mismatch]:
    assert case.expect
    by_stage = zip(case.samplers, found.probabilities, case.expect.probabilities, strict=True)
    for stage, theirs, upstreams in by_stage:
        kept, wanted = ({id for id, p in each.items() if p != 0} for each in (theirs, upstreams))
        # One token too many or too few changes every probability, so that is said first.
        for id in sorted(kept ^ wanted) + sorted(kept & wanted):
            p, q = theirs.get(id, 0), upstreams.get(id, 0)
            if not abs(p - q) <= BOUND * q + NEGLIGIBLE:
                counts = f" (it keeps {len(kept)} tokens, and upstream {len(wanted)})"
                context = counts if kept != wanted else ""
                yield Mismatch(Wrong.PROBABILITY, p, q, stage, index=id, context=context)
