"""Text goldens: what upstream's tokenizer, Jinja engine and samplers made of small inputs."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, model_validator

from refengine.oracle.documents import Provenance, Strict

from .text_requests import STAGES, Conversation, Logit, SamplerOptions, Stage
from .text_vocabulary import Vocabulary


class Ids(Strict):
    tokens: list[list[int]]  # for each text


class Text(Strict):
    text: str


class Raised(Strict):
    raised: str  # what the template gave to raise_exception


class Distributions(Strict):
    probabilities: list[dict[int, float]]  # after each stage: by id, for the tokens that are left


class _Case(Strict):
    name: Annotated[str, Field(pattern="^[^/]+$")]


class TokenizeCase(_Case):
    op: Literal["tokenize"]
    texts: Annotated[list[str], Field(min_length=1)]
    add_special: bool = False
    parse_special: bool = False
    expect: Ids | None = None

    @model_validator(mode="after")
    def _is_answered_whole(self) -> "TokenizeCase":
        if self.expect and len(self.expect.tokens) != len(self.texts):
            raise ValueError("it needs a list of tokens for each text; delete `expect` and record")
        return self


class DetokenizeCase(_Case):
    op: Literal["detokenize"]
    tokens: list[NonNegativeInt]
    special: bool = False
    expect: Text | None = None


class TemplateCase(Conversation, _Case):
    op: Literal["apply_template"]
    expect: Text | Raised | None = None

    @model_validator(mode="after")
    def _can_be_sent(self) -> "TemplateCase":
        try:
            self.model_dump_json()
        except ValueError:  # JSON can spell half of a surrogate pair, and UTF-8 cannot
            raise ValueError("it has text that is not valid Unicode") from None
        return self


class SampleCase(_Case):
    op: Literal["sample"]
    samplers: Annotated[list[Stage], Field(min_length=1)]
    options: SamplerOptions = SamplerOptions()
    past: list[NonNegativeInt] = []
    logits: Annotated[list[Logit], Field(min_length=1)]
    expect: Distributions | None = None

    @model_validator(mode="after")
    def _is_a_chain(self) -> "SampleCase":
        if self.samplers != [stage for stage in STAGES if stage in self.samplers]:
            raise ValueError(f"samplers must be in the order {', '.join(STAGES)}")
        if self.options.only(self.samplers).model_dump() != self.options.model_dump():
            raise ValueError("an option is set for a stage that is not among the samplers")
        if max([0, *self.past, *self.options.logit_bias]) >= len(self.logits):
            raise ValueError(f"an id in past or logit_bias is beyond the {len(self.logits)} logits")
        if set(self.logits) == {"-inf"}:
            raise ValueError("every logit is -inf")
        if self.expect and len(self.expect.probabilities) != len(self.samplers):
            raise ValueError("it needs probabilities for each stage; delete `expect` and record")
        return self


TextCase = TokenizeCase | DetokenizeCase | TemplateCase | SampleCase


class TextCases(Strict):
    format: Literal["refengine-text"]
    version: Literal[1]
    about: str = ""
    vocabulary: Vocabulary | None = None
    cases: Annotated[list[Annotated[TextCase, Field(discriminator="op")]], Field(min_length=1)]
    recorded: Provenance | None = None

    @model_validator(mode="after")
    def _fits_its_vocabulary(self) -> "TextCases":
        name, count = Counter(case.name for case in self.cases).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} cases are named {name!r}")
        n_vocab = len(self.vocabulary.spellings()) if self.vocabulary else 0
        for case in filter(needs_vocabulary, self.cases):
            if not n_vocab:
                raise ValueError(f"the case {case.name!r} needs a vocabulary")
            if isinstance(case, DetokenizeCase) and max(case.tokens, default=0) >= n_vocab:
                raise ValueError(f"the case {case.name!r} has an id beyond the {n_vocab} tokens")
            if isinstance(case, SampleCase) and len(case.logits) != n_vocab:
                raise ValueError(f"the case {case.name!r} needs {n_vocab} logits, one per token")
        return self


def needs_vocabulary(case: TextCase) -> bool:
    if isinstance(case, SampleCase):
        return "dry" in case.samplers
    return not isinstance(case, TemplateCase)
