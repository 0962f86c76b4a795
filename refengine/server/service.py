"""From a request's body to the library's completions, chats and embeddings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

from refengine.embedder import Embedder
from refengine.models.model import Model
from refengine.text.chat.conversation import Chat
from refengine.text.chat.reply import Reply
from refengine.text.completion import Completion
from refengine.text.generator import Generator
from refengine.text.scheduler import Scheduler

from . import limits
from .bodies import ChatCompletion, Generating, Sampling
from .refusals import Refusal, too_long

_RANDOM_SEEDS = None, -1, 2**32 - 1  # llama-server reads -1 as the last


@dataclass
class Service:
    model: Model
    name: str
    generator_or_none: Generator | None  # None for an encoder
    max_length: int  # the most tokens in a prompt and its answer
    make_embedder: Callable[[], Embedder]
    defaults: dict[str, Any] = field(default_factory=dict)  # n_predict, and `Sampler`'s fields
    chat_settings: dict[str, Any] = field(default_factory=dict)  # `Chat`'s arguments

    @property
    def generator(self) -> Generator:
        if self.generator_or_none is None:
            raise Refusal(f"{self.name} writes no text: it serves only /v1/embeddings")
        return self.generator_or_none

    @cached_property
    def scheduler(self) -> Scheduler:
        return self.generator_or_none.scheduler if self.generator_or_none else Scheduler()

    @cached_property
    def embedder(self) -> Embedder:
        return self.make_embedder()

    # --- Prompts

    def each_prompt(self, given: Any, field: str, most: int) -> list[Any]:
        """A list of texts, or of lists, is several prompts. A list with an id in it is one."""
        is_one = not isinstance(given, list) or not given or any(type(x) is int for x in given)
        if not is_one and len(given) > most:
            raise Refusal(f"{field} is over the limit of {most} items", param=field)
        return [given] if is_one else list(given)

    def tokens_of(
        self, prompt: Any, field: str, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """A prompt is a text, or a list of ids and texts. Only a text at its start gets BOS."""
        parts = prompt if isinstance(prompt, list) else [prompt]
        if not all(type(part) in (int, str) for part in parts):
            raise Refusal(f"{field} must be text, or a list of texts and token ids", param=field)
        tokens: list[int] = []
        for kind, run in groupby(parts, type):
            for part in [list(run)] if kind is int else run:
                if isinstance(part, str):
                    is_first = add_special and not tokens
                    part = self.model.tokenizer.encode(part, is_first, parse_special)
                tokens += part
        return tokens

    def check_length(self, value: Any) -> None:
        """Refuse at once what cannot fit however it is tokenized, since tokenizing takes time."""
        parts = value if isinstance(value, list) else [value]
        n_characters = sum(len(part) for part in parts if isinstance(part, str))
        if n_characters and n_characters > self.max_length * self._longest_token:
            raise too_long(f"{n_characters} characters cannot fit in {self.max_length} tokens")

    @cached_property
    def _longest_token(self) -> int:
        """Or more, since WordPiece drops spaces, and makes one token of a word that it lacks."""
        return max(128, *map(len, self.model.tokenizer.spellings))

    # --- Completions

    def completions(
        self,
        body: Generating,
        prompts: list[Any],
        logprobs: int | None,
        scores_prompt: bool = False,
    ) -> list[tuple[list[int], Completion]]:
        """`n` for each prompt, each with its prompt's tokens. If one is refused, none is begun."""
        if len(prompts) * body.n > limits.COMPLETIONS:
            raise Refusal(f"the prompts times n are over the limit of {limits.COMPLETIONS}")
        generator, tokenized = self.generator, []
        for prompt in prompts:
            self.check_length(prompt)
            tokenized.append(self.tokens_of(prompt, "prompt"))
            if len(tokenized[-1]) > self.max_length:
                raise too_long(f"the prompt has {len(tokenized[-1])} tokens of {self.max_length}")
        n_echoed = sum(map(len, tokenized)) * body.n * (1 + (logprobs or 0)) * scores_prompt
        if n_echoed > limits.ECHOED_LOGPROBS:
            raise Refusal(f"echo is over the limit of {limits.ECHOED_LOGPROBS} log-probabilities")

        wanted = {"logprobs": logprobs, "prompt_logprobs": logprobs if scores_prompt else None}
        each_choice: list[dict[str, Any]] = [
            options | wanted for options in self._each_choice(body)
        ]
        made: list[tuple[list[int], Completion]] = []
        try:
            for tokens in tokenized:
                for options in each_choice:
                    made.append((tokens, generator.complete(tokens, **options)))
        except BaseException:
            for _, completion in made:
                completion.close()
            raise
        return made

    def chat(self, body: ChatCompletion) -> Chat:
        self.check_length([message.get("content") for message in body.messages])
        settings = dict(self.chat_settings)
        arguments = (settings.get("template_arguments") or {}) | body.chat_template_kwargs
        if isinstance(switch := body.chat_template_kwargs.get("enable_thinking"), bool):
            settings["reasoning"] = switch
        if body.reasoning_effort == "none":
            settings["reasoning"] = False
        elif body.reasoning_effort:
            arguments["reasoning_effort"] = body.reasoning_effort
        settings |= {"template_arguments": arguments, "tools": body.tools}
        return Chat(self.generator, messages=body.messages, **settings)

    def replies(self, body: ChatCompletion) -> list[Reply]:
        wanted = {"tool_choice": body.tool_choice, "parallel_tool_calls": body.parallel_tool_calls}
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        wanted["logprobs"] = body.top_logprobs if body.logprobs else None
        return [self.chat(body).reply(**wanted, **each) for each in self._each_choice(body)]

    def _each_choice(self, body: Generating) -> Iterator[dict[str, Any]]:
        """The library's options. Choice i is what the seed plus i gives alone."""
        given = body.model_dump(include={*Sampling.model_fields, "n_predict"}, exclude_none=True)
        if given.get("n_predict") == -1:
            del given["n_predict"]
        options = self.defaults | given
        if options.get("temp", 0) < 0:
            options["temp"] = 0.0
        options["logit_bias"] = options.get("logit_bias", {}) | self._biases(body)
        options |= {"stop": [each for each in body.stop if each], "ignore_eos": body.ignore_eos}
        options |= {"json_schema": body.schema_wanted(), "cache_prompt": body.cache_prompt}
        options |= {"grammar": body.grammar or None, "regex": body.regex or None}
        seed = options.pop("seed", None)
        for i in range(body.n):
            yield options | {"seed": None if seed in _RANDOM_SEEDS else (seed + i) % 2**63}

    def _biases(self, body: Generating) -> dict[int, float]:
        biases: dict[int, float] = {}
        for key, bias in body.logit_bias:
            self.check_length(key)
            ids = [key] if isinstance(key, int) else self.model.tokenizer.encode(key, False)
            biases |= dict.fromkeys(ids, -math.inf if bias is False else bias)
        return biases
