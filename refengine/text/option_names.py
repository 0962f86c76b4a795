"""What to tell a caller who gives an option by another library's name, or misspells one."""

from collections.abc import Mapping
from difflib import get_close_matches

# Besides those of sampling, what `Generator.complete` and `Chat.say` both take.
REQUEST_OPTIONS = (
    *("n_predict", "stop", "ignore_eos", "logprobs", "prompt_logprobs", "logits_processor"),
    *("json_schema", "regex", "grammar", "cache_prompt", "prompt_cache"),
)
# The names of OpenAI, Anthropic, Google, transformers, vLLM, Ollama and llama-cpp-python.
_INSTEAD = {
    "max_tokens max_new_tokens max_completion_tokens max_output_tokens": "use n_predict",
    "num_predict": "use n_predict",
    "max_length": "use n_predict, which does not count the prompt",
    "stop_sequences stop_strings stopping_criteria": "use stop, a list of strings",
    "top_logprobs n_probs": "use logprobs, the number of likeliest tokens to record",
    "response_format format guided_json": "use json_schema, the schema itself",
    "guided_regex": "use regex",
    "guided_grammar": "use grammar",
    "typical": "use typical_p",
    "penalty_last_n last_n_tokens_size": "use repeat_last_n",
    "do_sample": "use temp, which is 0 for no sampling",
    "n best_of num_return_sequences": "make a completion for each answer, with a seed of its own",
    "stream streamer": "iterate over the completion, which gives its text as it is written",
    "tools": "give tools to Chat when you make it",
    "tool_choice parallel_tool_calls": "only a Chat takes it",
}


def advice_on(name: str, sampling: Mapping[str, tuple[str, ...]]) -> str:
    """sampling: each option of `Sampler`, with the other names that requests have for it."""
    ours = [*REQUEST_OPTIONS, *sampling]
    if name in REQUEST_OPTIONS:
        return "give it beside the options of sampling, not among them"
    advice = {each: text for names, text in _INSTEAD.items() for each in names.split()}
    advice |= {each: f"use {own}" for own, others in sampling.items() for each in others}
    if name in advice:
        return advice[name]
    for near in get_close_matches(name.lower(), [*ours, *advice], n=1, cutoff=0.75):
        return advice.get(near, f"did you mean {near}?")
    return f"the options are {', '.join(ours)}"
