"""tokenizer.json, and which of the tokenizers that GGUF can name it describes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from tokenizers.models import BPE

from refengine.errors import ModelError

SPACE = "\u2581"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _llama3(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# GGUF does not store how text is cut into words. It stores the name of a known way. Each way has
# up to two names here, the usual one first, with whether a word in the vocabulary is taken whole.
_PRE_TOKENIZERS = {
    ("gpt-2 words",): {"gpt-2": False},
    ("single digits", "gpt-2 words"): {"smollm": False},
    (_llama3(r"\p{N}{1,3}"), "bytes"): {"llama-bpe": True, "smaug-bpe": False},
    (_llama3(r"\p{N}"), "bytes"): {"qwen2": False},
    (_by_case(f"{_CONTRACTION}?", r"\p{N}{1,3}"), "bytes"): {"gpt-4o": False, "inkling2": True},
    (_by_case("", r"\p{N}"), "bytes"): {"tekken": True},
}


class AddedToken(BaseModel):
    content: str
    special: bool = False
    rstrip: bool = False


class NumberedToken(AddedToken):
    id: int


class _Bpe(BaseModel):
    type: Literal["BPE"] = "BPE"
    byte_fallback: bool = False
    ignore_merges: bool = False
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]

    def pairs(self) -> list[tuple[str, str]]:
        return [m.partition(" ")[::2] if isinstance(m, str) else m for m in self.merges]

    def merges_make_every_token(self, added: set[str]) -> bool:
        """If so, it makes no difference whether a word in the vocabulary is taken whole."""
        bpe = BPE(self.vocab, self.pairs())
        return all(len(bpe.tokenize(token)) == 1 for token in self.vocab.keys() - added)


class Step(BaseModel):
    """A normalizer, a pre-tokenizer or a post-processor, or a sequence of them."""

    type: str
    normalizers: list["Step"] = []
    pretokenizers: list["Step"] = []
    processors: list["Step"] = []
    individual_digits: bool = False
    add_prefix_space: bool | None = None
    use_regex: bool = True
    pattern: dict[str, str] = {}
    behavior: str = "Isolated"
    invert: bool = False
    content: str = ""
    prepend: str = ""
    prepend_scheme: str = "always"
    single: list[dict[str, Any]] = []
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None

    def wrapping(self) -> tuple[str, str]:
        """The special tokens that a post-processor puts before and after a text, or ""."""
        if self.cls and self.sep:
            return self.cls[0], self.sep[0]
        match self.single:
            case [{"SpecialToken": {"id": str(first)}}, _, {"SpecialToken": {"id": str(last)}}]:
                return first, last
        return "", ""

    def summary(self) -> str:
        if self.type == "ByteLevel" and not self.add_prefix_space:
            return "gpt-2 words" if self.use_regex else "bytes"
        if self.type == "Digits" and self.individual_digits:
            return "single digits"
        if self.type == "Prepend" and self.prepend == SPACE:
            return "add a space"
        if self.type == "Metaspace":
            is_bare = self.prepend_scheme == "never" or self.add_prefix_space is False
            return "escape spaces" if is_bare else "Metaspace"
        if self.pattern == {"String": " "} and (self.type == "Split" or self.content == SPACE):
            return "escape spaces"  # Gemma splits at spaces when none is left
        keeps_matches = (self.behavior, self.invert) in (("Isolated", False), ("Removed", True))
        return self.pattern.get("Regex", self.type) if keeps_matches else self.type


def _flat(step: Step | None) -> list[Step]:
    if step is None or step.type != "Sequence":
        return [step] if step else []
    inner = step.normalizers + step.pretokenizers + step.processors
    return [each for part in inner for each in _flat(part)]


class TokenizerFile(BaseModel):
    model: _Bpe
    added_tokens: list[NumberedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None

    def pre_tokenizer_name(self, path: Path) -> str:
        """For byte-level BPE."""
        for step in _flat(self.normalizer):
            if step.type != "NFC":
                raise ModelError(f"{path}: the normalizer {step.type} is not implemented")
        steps = tuple(step.summary() for step in _flat(self.pre_tokenizer))
        if steps not in _PRE_TOKENIZERS:
            raise ModelError(f"{path}: the pre-tokenizer {steps} is not implemented")
        added = {token.content for token in self.added_tokens}
        for name, takes_whole_words in _PRE_TOKENIZERS[steps].items():
            if takes_whole_words == self.model.ignore_merges:
                return name
            try:
                if self.model.merges_make_every_token(added):
                    return name
            except Exception as error:  # the library raises no narrower class
                raise ModelError(f"{path}: its tokens and merges disagree: {error}") from None
        raise ModelError(
            f"{path}: the pre-tokenizer {name!r} with ignore_merges = {self.model.ignore_merges} "
            "is not implemented"
        )

    def adds_space(self, path: Path) -> bool:
        """For SentencePiece: whether a space is put before the text."""
        steps = {step.summary() for step in _flat(self.normalizer) + _flat(self.pre_tokenizer)}
        adding = {"add a space", "Metaspace"}
        if unknown := sorted(steps - adding - {"escape spaces"}):
            raise ModelError(f"{path}: {unknown[0]} is not implemented with byte_fallback")
        return bool(steps & adding)

    def wraps_text(self) -> tuple[bool, bool]:
        """Whether a special token is put before the text, and whether after it."""
        templates = [step.single for step in _flat(self.post_processor) if step.single]
        first, last = (any("SpecialToken" in each[end] for each in templates) for end in (0, -1))
        return first, last

    def composes(self) -> bool:
        """Whether text is brought to Unicode's NFC first."""
        return any(step.type == "NFC" for step in _flat(self.normalizer))
