"""From a body to the library's requests for text."""

import hashlib
import math
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from importlib.metadata import version
from typing import Any

from refengine.system.cancellation import check_cancelled
from refengine.text.chat import clock
from refengine.text.chat.conversation import Chat
from refengine.text.chat.reply_format import ReplyFormat
from refengine.text.constraints.constraint import constraint_from
from refengine.text.fingerprint import fingerprint_of
from refengine.text.generator import Generator
from refengine.text.job import TextJob
from refengine.text.request import Request

from . import limits
from .bodies import ChatCompletion, Generating, Sampling
from .refusals import Refusal, too_long
from .services import Service

_RANDOM_SEEDS = None, -1, 2**32 - 1  # llama-server reads -1 as the last
_LIBRARIES = "jinja2", "llguidance", "numpy", "regex"  # that lay out, constrain, draw and tokenize


class TextService(Service):
    """defaults: n_predict, and `Sampler`'s fields. chat_settings: `Chat`'s arguments.

    is_verbose: whether a chat's reply shows its prompt, if the request does not say.
    """

    def __init__(
        self,
        name: str,
        generator: Generator,
        defaults: dict[str, Any],
        chat_settings: dict[str, Any],
        is_verbose: bool = False,
    ) -> None:
        model = generator.ctx.model
        max_length = generator.max_length or generator.capacity
        super().__init__(name, "generate", model, generator.scheduler, max_length)
        self.generator, self.defaults, self.chat_settings = generator, defaults, chat_settings
        self.is_verbose = is_verbose
        own = [v for key, v in model.metadata.items() if key.startswith("tokenizer.chat_template")]
        self._reads_clock = clock.is_read_by(chat_settings["template"] or str(own))
        facts = (
            fingerprint_of(generator.ctx),
            max_length,
            sorted((defaults | {"seed": None}).items()),
            chat_settings,
            [version(name) for name in _LIBRARIES],
        )
        self._digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def fingerprint(self, now: datetime) -> str:
        """Of all that decides a reply besides its request, its seed and its time."""
        return f"fp_{self._digest}{now:%z}" if self._reads_clock else f"fp_{self._digest}"

    def seed_for(self, body: Generating, otherwise: int | None) -> int:
        seed = self.defaults.get("seed") if body.seed is None else body.seed
        if seed in _RANDOM_SEEDS:
            seed = secrets.randbelow(2**31) if otherwise is None else otherwise
        return int(seed)

    def jobs(self, requests: Sequence[Request], body: Generating, seed: int) -> list[TextJob]:
        """`n` for each request. Choice i is what the seed plus i gives alone."""
        # One token of an ambiguous GBNF can take seconds. Its choices share what they work out.
        is_slow = body.grammar and self.scheduler.short_steps
        thread, group, jobs = ThreadPoolExecutor(1) if is_slow else None, object(), []
        for request in requests:
            for i in range(body.n):
                check_cancelled()
                sampling = {**request.sampling, "seed": (seed + i) % 2**63}
                choice = replace(request, sampling=sampling, group=group, sampled_in=thread)
                jobs.append(self.scheduler.job_for(choice))
        return jobs

    def completions(
        self, body: Generating, prompts: list[Any], logprobs: int | None, scores: bool = False
    ) -> list[Request]:
        """scores: whether the prompts' own log-probabilities are wanted too."""
        if len(prompts) * body.n > limits.COMPLETIONS:
            raise Refusal(f"the prompts times n are over the limit of {limits.COMPLETIONS}")
        tokenized = []
        for prompt in prompts:
            self.check_length(prompt)
            tokenized.append(self.tokens_of(prompt, "prompt"))
            if len(tokenized[-1]) > self.max_length:
                raise too_long(f"the prompt has {len(tokenized[-1])} tokens of {self.max_length}")
        n_echoed = sum(map(len, tokenized)) * body.n * (1 + (logprobs or 0)) * scores
        if n_echoed > limits.ECHOED_LOGPROBS:
            raise Refusal(f"echo is over the limit of {limits.ECHOED_LOGPROBS} log-probabilities")

        options = self._options(body)
        options |= {"logprobs": logprobs, "prompt_logprobs": logprobs if scores else None}
        tokenizer = self.model.tokenizer if self.model.has_vocabulary else None
        options["constraint"] = constraint_from(tokenizer, **body.constraints())
        return [self.generator.request(tokens, **options) for tokens in tokenized]

    def chat(self, body: ChatCompletion, now: datetime) -> Chat:
        settings = dict(self.chat_settings)
        arguments = clock.variables_at(now) | (settings["template_arguments"] or {})
        arguments |= body.chat_template_kwargs
        if isinstance(switch := body.chat_template_kwargs.get("enable_thinking"), bool):
            settings["reasoning"] = switch
        if body.reasoning_effort == "none":
            settings["reasoning"] = False
        elif body.reasoning_effort:
            arguments["reasoning_effort"] = body.reasoning_effort
        if body.verbosity:
            arguments["verbosity"] = body.verbosity
        settings |= {"template_arguments": arguments, "tools": body.tools}
        return Chat(self.generator, messages=body.messages, **settings)

    def reply(self, body: ChatCompletion, now: datetime) -> tuple[Request, ReplyFormat]:
        self.check_length([message.get("content") for message in body.messages])
        options = self._options(body) | body.constraints()
        if body.reasoning_budget >= 0:
            options["reasoning_budget"] = body.reasoning_budget
        return self.chat(body, now).request(
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            logprobs=body.top_logprobs if body.logprobs else None,
            **options,
        )

    def _options(self, body: Generating) -> dict[str, Any]:
        given = body.model_dump(include={*Sampling.model_fields, "n_predict"}, exclude_none=True)
        if given.get("n_predict") == -1:
            del given["n_predict"]
        options = self.defaults | given
        if options.get("temp", 0) < 0:
            options["temp"] = 0.0
        options["logit_bias"] = options.get("logit_bias", {}) | self._biases(body)
        options |= {"stop": [each for each in body.stop if each], "ignore_eos": body.ignore_eos}
        return options | {"cache_prompt": body.cache_prompt}

    def _biases(self, body: Generating) -> dict[int, float]:
        biases: dict[int, float] = {}
        for key, bias in body.logit_bias:
            self.check_length(key)
            ids = [key] if isinstance(key, int) else self.model.tokenizer.encode(key, False)
            biases |= dict.fromkeys(ids, -math.inf if bias is False else bias)
        return biases
