"""What the requests of all dialects may hold.

Every route that generates takes the fields of OpenAI's chat and of llama-server. One that nobody
knows is ignored, since clients send many. One that would change the answer elsewhere is refused.
"""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    create_model,
    model_validator,
)

from refengine.system.cancellation import check_cancelled
from refengine.text.sampling import OPTIONS

from . import limits
from .refusals import Refusal, not_implemented

_USUAL_SAMPLERS = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature".split()
OFF: list[Any] = [False, "", [], {}]  # and 0, which equals False
# Each with the values that ask for nothing.
_NOT_IMPLEMENTED: dict[str, list[Any]] = {
    # llama-server's
    **dict.fromkeys(
        """dynatemp_range grammar_lazy lora mirostat n_cache_reuse n_indent preserved_tokens
        reasoning_control""".split(),
        OFF,
    ),
    "adaptive_target": [*OFF, -1],
    "reasoning_format": [*OFF, "auto", "deepseek"],
    "samplers": [*OFF, _USUAL_SAMPLERS],
    "t_max_predict_ms": [*OFF, -1],
    # OpenAI's
    **dict.fromkeys("audio functions moderation suffix web_search_options".split(), OFF),
    "best_of": [*OFF, 1],
    "function_call": [*OFF, "none"],
    "modalities": [*OFF, ["text"]],
    # other servers'
    **dict.fromkeys(
        """allowed_token_ids bad_words chat_template documents guided_choice guided_grammar
        guided_json guided_regex include_stop_str_in_output logits_processors max_new_tokens
        max_output_tokens min_tokens mirostat_mode prompt_logprobs reasoning stop_token_ids
        structured_outputs thinking top_a truncate_prompt_tokens use_beam_search""".split(),
        OFF,
    ),
    "enable_thinking": [],
    "include_reasoning": [True],
    "skip_special_tokens": [True],
    "tfs_z": [1],
    "think": [],
}
ONLY_NATIVE = dict.fromkeys(["post_sampling_probs", "response_fields"], OFF)  # for /completion
_BUDGETS = "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"

Strings = Annotated[
    list[Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOPS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]


def also(*names: str, default: Any = None, **how: Any) -> Any:
    """A field that goes by several names. The first that is given counts."""
    return Field(default, validation_alias=AliasChoices(*names), **how)


class Body(BaseModel):
    refused: ClassVar[
        dict[str, list[Any]]
    ] = {}  # fields, each with the values that ask for nothing

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """To OpenAI's clients, null means the default."""
        if not isinstance(fields, dict):
            return fields
        check_cancelled()  # a body may have very many parts
        for name, neutral in cls.refused.items():
            if fields.get(name) is not None and fields[name] not in neutral:
                raise not_implemented(name, name)
        return {name: value for name, value in fields.items() if value is not None}


# The fields of `Sampler`, which checks their ranges. None leaves the server's default.
_numbers: dict[str, Any] = {
    name: (type(default) | None, also(name, *option.fields))
    for name, (option, default) in OPTIONS.items()
}
Sampling: Any = create_model(
    "Sampling",
    __base__=Body,
    dry_sequence_breakers=(Strings | None, None),
    seed=(int | None, None),
    **_numbers,
)


class _NamedSchema(Body):
    content: dict[str, Any] = also("schema", default={})


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None
    content: dict[str, Any] | None = also("schema")  # llama-server takes it here too

    def wanted(self) -> dict[str, Any] | None:
        if self.type == "json_object":
            return self.content or {"type": "object"}
        if self.type == "json_schema" and not self.json_schema and self.content is None:
            raise Refusal("response_format has no json_schema", param="response_format")
        return self.json_schema.content if self.json_schema else self.content


class _StreamOptions(Body):
    include_usage: bool = False


class Generating(Sampling):
    refused = _NOT_IMPLEMENTED

    model: str | None = None
    n_predict: int | None = also("n_predict", "max_completion_tokens", "max_tokens", ge=-1)
    n: int = also("n", "n_cmpl", default=1, ge=1, le=limits.COMPLETIONS)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_progress: bool = False
    stop: Strings = []
    ignore_eos: bool = False
    cache_prompt: bool = True
    # By token id or by text, in an object or in a list of pairs. A bias of false forbids.
    logit_bias: Annotated[
        list[tuple[StrictInt | str, StrictBool | float]],
        Field(max_length=limits.LOGIT_BIASES),
        BeforeValidator(lambda value: _pairs(value) if isinstance(value, dict) else value),
    ] = []
    response_format: _ResponseFormat = _ResponseFormat()
    json_schema: dict[str, Any] | None = None
    grammar: str = ""
    regex: str = ""

    def constraints(self) -> dict[str, Any]:
        wanted = self.response_format.wanted()
        if wanted is not None and self.json_schema is not None:
            raise Refusal("give only one of response_format and json_schema", param="json_schema")
        schema = self.json_schema if wanted is None else wanted
        return {"json_schema": schema, "grammar": self.grammar or None, "regex": self.regex or None}


def _pairs(biases: dict[str, Any]) -> list[tuple[int | str, Any]]:
    """A key of JSON's is always a string, so here digits are an id."""
    return [(int(key) if key.isdecimal() else key, bias) for key, bias in biases.items()]


class ChatCompletion(Generating):
    refused = _NOT_IMPLEMENTED | ONLY_NATIVE | dict.fromkeys(["echo", "n_probs"], OFF)

    messages: list[dict[str, Any]] = Field(min_length=1)  # `Chat` checks these and the tools
    tools: list[dict[str, Any]] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_budget: int = also(*_BUDGETS, default=-1, ge=-1)
    verbosity: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: TopCount = 0
    verbose: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    original: Any = None  # the `OtherChat` that this was translated from

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        # These are vLLM's. They may say what we do anyway: continue the assistant's last message.
        continues = self.messages[-1].get("role") == "assistant"
        said = self.continue_final_message, self.add_generation_prompt
        if said[0] not in (None, continues) or said == (True, True):
            raise not_implemented("this continue_final_message", "continue_final_message")
        if self.add_generation_prompt is False and not continues:
            raise not_implemented("this add_generation_prompt", "add_generation_prompt")
        return self


class Plain(Generating):
    """A text to continue, or several: see `each_prompt`."""

    refused = _NOT_IMPLEMENTED | {name: [-1] for name in _BUDGETS}

    prompt: Any
