"""tokenizer.json, and which of the tokenizers that GGUF can name it describes."""

from pathlib import Path
from typing import Any, Literal, cast

from pydantic import BaseModel
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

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
    lstrip: bool = False  # it takes in the white space before it
    rstrip: bool = False
    normalized: bool = False  # it is looked for in the normalized text
    single_word: bool = False


class NumberedToken(AddedToken):
    id: int


class _Bpe(BaseModel):
    type: Literal["BPE"] = "BPE"
    byte_fallback: bool = False
    ignore_merges: bool = False
    dropout: Literal[0] | None = None
    continuing_subword_prefix: Literal[""] | None = None
    end_of_word_suffix: Literal[""] | None = None
    unk_token: str | None = None
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]

    def pairs(self) -> list[tuple[str, str]]:
        return [m.partition(" ")[::2] if isinstance(m, str) else m for m in self.merges]

    def merges_make_every_token(self, added: set[str]) -> bool:
        """If so, it makes no difference whether a word in the vocabulary is taken whole."""
        bpe = BPE(self.vocab, self.pairs())
        return all(len(bpe.tokenize(token)) == 1 for token in self.vocab.keys() - added)


class _Inserted(BaseModel):
    ids: list[int]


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
    prepend_scheme: Literal["always", "first", "never"] = "always"
    replacement: str = SPACE
    split: bool = True
    single: list[dict[str, Any]] = []
    special_tokens: dict[str, _Inserted] = {}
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

    def ids_of(self, piece: dict[str, Any]) -> list[int]:
        """Of one piece of a post-processor's template. The piece for the text has none."""
        match piece:
            case {"SpecialToken": {"id": str(name)}} if name in self.special_tokens:
                return self.special_tokens[name].ids
        return []

    def summary(self) -> str:
        if self.type == "ByteLevel" and not self.add_prefix_space:
            return "gpt-2 words" if self.use_regex else "bytes"
        if self.type == "Digits" and self.individual_digits:
            return "single digits"
        if self.type == "Prepend" and self.prepend == SPACE:
            return "add a space"
        if self.type == "Metaspace":
            if self.split or self.replacement != SPACE:
                return "Metaspace with split or another replacement"
            return "never" if self.add_prefix_space is False else self.prepend_scheme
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
        if self.model.unk_token and not self.model.vocab.keys() >= set(ByteLevel.alphabet()):
            raise ModelError(f"{path}: an unk_token for the bytes that it lacks is not implemented")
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

    def prepend_scheme(self, path: Path) -> str:
        """For SentencePiece: Metaspace's word for where a space is put, or "sentencepiece" if it
        is before every text, even one that starts with a space.
        """
        steps = {step.summary() for step in _flat(self.normalizer) + _flat(self.pre_tokenizer)}
        known = {"add a space", "always", "first", "never", "escape spaces"}
        unknown = sorted(steps - known) + ["ignore_merges"] * self.model.ignore_merges
        if unknown:
            raise ModelError(f"{path}: {unknown[0]} is not implemented with byte_fallback")
        if "add a space" in steps:
            return "sentencepiece"
        return next((scheme for scheme in ("always", "first") if scheme in steps), "never")

    def wrapping(self, path: Path) -> tuple[list[int], list[int]]:
        """The ids that are put before a text, and those after it."""
        ids: list[int | None] = [None]  # None stands for the text
        for step in _flat(self.post_processor):
            if step.cls and step.sep:
                ids = [step.cls[1], *ids, step.sep[1]]
            elif step.type == "TemplateProcessing":
                ids = [id for piece in step.single for id in step.ids_of(piece) or ids]
            elif step.type != "ByteLevel":  # which changes offsets only
                raise ModelError(f"{path}: the post_processor {step.type} is not implemented")
        if ids.count(None) != 1:
            raise ModelError(f"{path}: its post_processor must hold the text once")
        at = ids.index(None)
        return cast(list[int], ids[:at]), cast(list[int], ids[at + 1 :])

    def composes(self) -> bool:
        """Whether text is brought to Unicode's NFC first."""
        return any(step.type == "NFC" for step in _flat(self.normalizer))
