"""Counts for Prometheus and timings for a reply, under llama-server's names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict

from refengine.text.job import TextJob
from refengine.text.scheduler import Scheduler

_ABOUT = {
    "prompt_tokens_total": "Tokens of prompts that were decoded.",
    "prompt_tokens_cached_total": "Tokens of prompts that were found in the cache.",
    "prompt_seconds_total": "Time from getting a sequence to the first token.",
    "tokens_predicted_total": "Tokens generated.",
    "tokens_predicted_seconds_total": "Time from the first token to the last.",
    "n_decode_total": "Batches decoded.",
    "spec_decode_num_draft_tokens_total": "Tokens drafted.",
    "spec_decode_num_accepted_tokens_total": "Drafted tokens that were right.",
    "prompt_tokens_seconds": "Tokens of a prompt in a second, on average.",
    "predicted_tokens_seconds": "Tokens of an answer in a second, on average.",
    "requests_processing": "Completions that have a sequence.",
    "requests_deferred": "Completions that are waiting for one.",
    "n_tokens_max": "The most tokens in a prompt and its answer.",
    "n_busy_slots_per_decode": "Sequences in a batch, on average.",
}


class Metrics:
    def __init__(self, schedulers: Sequence[Scheduler]) -> None:
        self._schedulers, self._n_tokens_max = schedulers, 0
        self._totals: dict[str, float] = defaultdict(int)  # of the fields of `Usage`

    def count(self, job: TextJob) -> None:
        for name, value in asdict(job.usage).items():
            self._totals[name] += value
        self._n_tokens_max = max(self._n_tokens_max, len(job.tokens))

    def text(self) -> str:
        totals, schedulers = self._totals, self._schedulers
        n_batches = sum(each.n_batches for each in schedulers)
        values = {
            "prompt_tokens_total": totals["n_decoded"],
            "prompt_tokens_cached_total": totals["n_reused"],
            "prompt_seconds_total": totals["prompt_seconds"],
            "tokens_predicted_total": totals["n_generated"],
            "tokens_predicted_seconds_total": totals["generation_seconds"],
            "n_decode_total": n_batches,
            "spec_decode_num_draft_tokens_total": totals["n_drafted"],
            "spec_decode_num_accepted_tokens_total": totals["n_accepted"],
            "prompt_tokens_seconds": _ratio(totals["n_decoded"], totals["prompt_seconds"]),
            "predicted_tokens_seconds": _ratio(totals["n_generated"], totals["generation_seconds"]),
            "requests_processing": sum(len(each.running) for each in schedulers),
            "requests_deferred": sum(len(each.waiting) for each in schedulers),
            "n_tokens_max": self._n_tokens_max,
            "n_busy_slots_per_decode": _ratio(sum(each.n_shares for each in schedulers), n_batches),
        }
        return "".join(
            f"# HELP llamacpp:{name} {_ABOUT[name]}\n"
            f"# TYPE llamacpp:{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
            f"llamacpp:{name} {value}\n"
            for name, value in values.items()
        )


def timings(job: TextJob) -> dict[str, float]:
    usage = job.usage
    facts: dict[str, float] = {"cache_n": usage.n_reused}
    # The first token comes from the prompt's last batch, so the answer's time is for the others.
    n_timed = max(n_sampled(job) - 1, 0)
    for name, n, n_in_time, seconds in [
        ("prompt", usage.n_decoded, usage.n_decoded, usage.prompt_seconds),
        ("predicted", n_sampled(job), n_timed, usage.generation_seconds),
    ]:
        facts |= {f"{name}_n": n, f"{name}_ms": 1000 * seconds}
        facts[f"{name}_per_token_ms"] = _ratio(1000 * seconds, n_in_time)
        facts[f"{name}_per_second"] = _ratio(n_in_time, seconds)
    if usage.n_drafted:
        facts |= {"draft_n": usage.n_drafted, "draft_n_accepted": usage.n_accepted}
    return facts


def n_sampled(job: TextJob) -> int:
    """As llama-server counts an answer's tokens: with the one that ended it."""
    return len(job.output) + (job.end_token is not None)


def _ratio(a: float, b: float) -> float:
    return a / b if b else 0.0
