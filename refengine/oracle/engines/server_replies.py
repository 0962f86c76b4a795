"""The parts that we read of a reply from /completion or /v1/completions."""

from abc import abstractmethod
from typing import Annotated

from pydantic import BaseModel, Field


class Candidate(BaseModel):
    id: int | None = None
    token: str = ""
    logprob: float | None


class _Position(BaseModel):
    top_logprobs: list[Candidate] = []


class _Logprobs(BaseModel):
    content: list[_Position] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(BaseModel):
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None


class _Timings(BaseModel):
    cache_n: int | None = None


class Completion(BaseModel):
    usage: _Usage | None = None
    tokens_evaluated: int | None = None
    timings: _Timings | None = None  # llama-server's, on either route

    def n_prompt_tokens(self) -> int:
        return self.tokens_evaluated or (self.usage and self.usage.prompt_tokens) or 0

    def n_reused(self) -> int | None:
        return self.timings.cache_n if self.timings else None

    @abstractmethod
    def candidates(self) -> list[Candidate]:
        """The likeliest tokens to follow the prompt."""


class OpenAiReply(Completion):
    choices: Annotated[list[_Choice], Field(min_length=1)]

    def candidates(self) -> list[Candidate]:
        logprobs = self.choices[0].logprobs or _Logprobs()
        if logprobs.content:
            return logprobs.content[0].top_logprobs
        by_text = (logprobs.top_logprobs or [None])[0] or {}
        return [Candidate(token=text, logprob=logprob) for text, logprob in by_text.items()]


class LlamaReply(Completion):
    completion_probabilities: list[_Position] = []

    def candidates(self) -> list[Candidate]:
        positions = self.completion_probabilities
        return positions[0].top_logprobs if positions else []
