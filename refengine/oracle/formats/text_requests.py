"""Requests to a tokenizer, chat templates and samplers. See docs/oracle/check-a-port.md."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, FiniteFloat, NonNegativeInt

from refengine.oracle.documents import Strict

TEXT_OPS = ["tokenize", "detokenize", "apply_template", "sample"]

Logit = Annotated[FiniteFloat, Field(ge=-1e9, le=1e9)] | Literal["-inf"]  # JSON has no infinity
Count = Annotated[int, Field(ge=0, le=2**20)]
# llama.cpp's samplers in its default order, each with the options that are its own.
STAGES = {
    "logit_bias": ["logit_bias"],
    "penalties": ["repeat_last_n", "repeat_penalty", "frequency_penalty", "presence_penalty"],
    "dry": [
        "dry_multiplier",
        "dry_base",
        "dry_allowed_length",
        "dry_penalty_last_n",
        "dry_sequence_breakers",
    ],
    "top_n_sigma": ["top_n_sigma"],
    "top_k": ["top_k"],
    "typ_p": ["typical_p"],
    "top_p": ["top_p"],
    "min_p": ["min_p"],
    "xtc": ["xtc_probability", "xtc_threshold"],
    "temperature": ["temp"],
}
Stage: TypeAlias = Literal[tuple(STAGES)]  # type: ignore[valid-type]


class SamplerOptions(Strict):
    """With these defaults, no stage does anything."""

    logit_bias: dict[NonNegativeInt, Logit] = {}
    repeat_last_n: Count = 64
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: Count = 2
    dry_penalty_last_n: Count = 64
    dry_sequence_breakers: list[str] = []
    top_n_sigma: float = -1.0
    top_k: Count = 0
    typical_p: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    xtc_probability: Literal[0, 1] = 0  # anything between would depend on the random numbers
    xtc_threshold: float = 0.1
    temp: float = 1.0
    min_keep: Count = 0

    def only(self, stages: list[Stage]) -> "SamplerOptions":
        """With every other stage turned off."""
        names = {"min_keep", *(name for stage in stages for name in STAGES[stage])}
        return SamplerOptions(**self.model_dump(include=names))


class Tokenize(Strict):
    op: Literal["tokenize"] = "tokenize"
    model: str  # the path of a GGUF file that has a vocabulary and no weights
    text: str
    add_special: bool
    parse_special: bool


class Detokenize(Strict):
    """Join what llama_token_to_piece gives for each token."""

    op: Literal["detokenize"] = "detokenize"
    model: str
    tokens: list[int]
    special: bool  # whether control tokens are shown


class Conversation(Strict):
    """A chat template, and what it is given."""

    template: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    bos_token: str = "<s>"
    eos_token: str = "</s>"
    arguments: dict[str, Any] = {}  # further variables: llama-server's chat_template_kwargs


class ApplyTemplate(Conversation):
    op: Literal["apply_template"] = "apply_template"


class Sample(Strict):
    """Give the distribution that the next token would be drawn from."""

    op: Literal["sample"] = "sample"
    model: str | None  # the vocabulary, which only DRY needs
    logits: list[Logit]
    past: list[int]  # the tokens so far, oldest first
    samplers: list[Stage]  # always in the default order. The options turn the others off
    options: SamplerOptions


TextRequest = Tokenize | Detokenize | ApplyTemplate | Sample
