"""The generation loop.

A job lists the tokens that its sequence should hold, and a slot those that it does hold. Each
step decodes the difference, for all jobs in one batch, and samples for those with none left.
Everything else, from reusing a prompt to shifting, only changes one of the two lists.
"""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import cache, partial
from typing import Any

from refengine.context import Context
from refengine.errors import CacheFull, Error, InvalidArgument
from refengine.memory.batch import Batch, token_ids
from refengine.options import checked_path, whole
from refengine.system.forking import fork_safe_lock
from refengine.system.interrupts import uninterrupted

from .completion import Completion, Job, LogitsProcessor, Prompt
from .constraints import constraint_from
from .drafts import Draft
from .sampling import MOST, Sampler, recommended_sampling
from .self_extend import ExtendedSlot
from .slot import Slot, common_prefix
from .speculation import speculate
from .streaming import TextStream


class Generator:
    """Generates text with a context, which it clears and then treats as its own.

    Completions that are open at once share each batch, up to the context's `n_seq_max`.

    keep: tokens of a prompt that survive a shift; -1 for all. The first always does.
    context_shift: when the context fills, drop the older half and go on. Otherwise, CacheFull.
    cache_reuse: beyond the common prefix, reuse runs of at least this many tokens by shifting.
    n_checkpoints: states kept for each sequence, if its memory cannot be rewound.
    draft: a `Lookup`, `DraftModel` or `Lookahead`, used whenever one completion runs alone.
    self_extend: (factor, width), llama.cpp's `--grp-attn-n` and `--grp-attn-w`.
    on_progress: called with the tokens done and the total, as a prompt is decoded. If it raises,
        that completion fails with its exception, and the others go on.
    """

    def __init__(
        self,
        ctx: Context,
        *,
        keep: int = 0,
        context_shift: bool = True,
        cache_reuse: int = 0,
        n_checkpoints: int = 8,
        draft: Draft | None = None,
        self_extend: tuple[int, int] | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        if not isinstance(ctx, Context):
            raise InvalidArgument(f"a generator needs a Context, not {ctx!r}")
        self.ctx, self._keep, self._on_progress = ctx, whole("keep", keep, -1, MOST), on_progress
        self._cache_reuse = whole("cache_reuse", cache_reuse, 0, MOST)
        self._extends, self._shifts = bool(self_extend), context_shift and not self_extend
        if self_extend and (draft or cache_reuse):
            raise InvalidArgument("self-extend cannot be combined with a draft or cache_reuse")
        if draft is not None and not isinstance(draft, Draft):
            raise InvalidArgument(f"draft must be a Lookup, DraftModel or Lookahead, not {draft!r}")
        if on_progress is not None and not callable(on_progress):
            raise InvalidArgument(f"on_progress must be a function, not {on_progress!r}")
        if self_extend and not (isinstance(self_extend, Sequence) and len(self_extend) == 2):
            raise InvalidArgument(f"self_extend must be (factor, width), not {self_extend!r}")
        if draft:
            draft._check(ctx)

        if draft and ctx._composite.recurrent and not ctx.n_rs_seq:
            message = "recurrent state cannot take back a wrong draft, so none is used"
            advice = "; set n_rs_seq" if ctx.model._network.rolls_back else ""
            warnings.warn(message + advice, stacklevel=2)
            draft = None
        if draft and ctx._composite.compressed:
            message = "a compressed cache cannot take back a wrong draft, so none is used"
            warnings.warn(message, stacklevel=2)
            draft = None
        self._draft = draft

        n_checkpoints = whole("n_checkpoints", n_checkpoints, 0, MOST)
        # The caller's own code can raise, and so can a warning. Both wait for the end of a step.
        self._notices: list[Callable[[], None]] = []
        notify = self._notices.append
        warn_once = cache(lambda message: notify(partial(warnings.warn, message, stacklevel=2)))
        self._slots: list[Slot] = []
        for seq in range(ctx.n_seq_max):
            plain = Slot(ctx, seq, self._slots, n_checkpoints, warn_once)
            self._slots.append(ExtendedSlot(ctx, seq, *self_extend) if self_extend else plain)
        self._idle = list(self._slots)  # the longest unused first
        self._waiting: list[Job] = []
        self._running: dict[Job, Slot] = {}  # the oldest first
        self._crowded = False  # nobody joins until somebody leaves
        self._lock = fork_safe_lock()
        ctx.memory.clear()

    def complete(
        self,
        prompt: str | Iterable[int],
        n_predict: int = -1,
        *,
        stop: str | Iterable[str] | None = (),
        ignore_eos: bool = False,
        logprobs: int | None = None,
        parse_special: bool = False,
        prompt_cache: str | os.PathLike[str] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        logits_processor: LogitsProcessor | None = None,
        **sampling: Any,
    ) -> Completion:
        """Continue a text, or a list of token ids.

        n_predict: the most tokens to write; -1 for no limit, and -2 until the context is full.
        stop: strings that end the text, and are left out of it.
        logprobs: record each token's log-probability, and this many of the likeliest.
        parse_special: read <|im_end|> and the like in the prompt as special tokens.
        prompt_cache: a session file to reuse the prompt's state from, and to save it in.
        json_schema, regex, grammar: what the text must fit; a grammar is in llama.cpp's GBNF.
        logits_processor: a function from the tokens so far and the logits to other logits, in
            which -inf forbids a token. It comes before sampling, and must not use this generator.
        sampling: the fields of `Sampler`, such as temp, top_k, top_p, min_p, repeat_penalty,
            dry_multiplier, logit_bias and seed, with llama.cpp's meanings. The defaults are those
            in the model's file (general.sampling.*), or else llama.cpp's.
        """
        model, capacity = self.ctx.model, self._slots[0].capacity
        if isinstance(prompt, str | bytes):
            prompt = model.tokenizer.encode(prompt, parse_special=parse_special)  # type: ignore[arg-type]
        tokens = token_ids(prompt)
        if len(tokens) > capacity:
            raise CacheFull(
                f"the prompt has {len(tokens)} tokens and the context {capacity}: raise n_ctx (-c)"
            )
        options = {"stop": stop, "ignore_eos": ignore_eos, "logprobs": logprobs, **sampling}
        options |= {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        options["logits_processor"] = logits_processor
        keep = len(tokens) if self._keep < 0 else self._keep
        return self._submit(Prompt(tokens, keep), n_predict, prompt_cache=prompt_cache, **options)

    def _submit(
        self,
        prompt: Prompt,
        /,
        n_predict: int = -1,
        *,
        stop: str | Iterable[str] | None = (),
        ignore_eos: bool = False,
        logprobs: int | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        logits_processor: LogitsProcessor | None = None,
        **sampling: Any,
    ) -> Completion:
        model, known = self.ctx.model, [each.name for each in fields(Sampler)]
        if not (tokens := prompt.tokens):
            raise InvalidArgument("the prompt is empty, and this model has no token to begin with")
        for id in min(tokens), max(tokens):
            whole("a token id", id, 0, model.n_vocab - 1)
        for name in sampling.keys() - known:
            raise InvalidArgument(f"there is no option {name!r}; sampling has {', '.join(known)}")
        sampler = Sampler(**recommended_sampling(model.metadata) | sampling)
        whole("a token id in logit_bias", max(sampler.logit_bias, default=0), 0, model.n_vocab - 1)
        if prompt_cache is not None and self._extends:
            raise InvalidArgument("a prompt cache cannot hold self-extend's positions")
        with suppress(TypeError, ValueError, OverflowError):  # `whole` names what this cannot read
            logprobs = int(logprobs)  # type: ignore[arg-type]
        if logits_processor is not None and not callable(logits_processor):
            raise InvalidArgument(f"logits_processor must be a function, not {logits_processor!r}")
        if (n_predict := whole("n_predict", n_predict, -2, MOST)) == -2:
            n_predict = max(self._slots[0].capacity - len(tokens), 0)
        tokenizer = model.tokenizer if model._has_vocabulary else None
        job = Job(
            tokens,
            # Models park spare attention on the first token, and babble without it.
            keep=max(1, min(prompt.keep, len(tokens))),
            n_predict=n_predict,
            sampler=sampler,
            stream=TextStream(stop),
            tokenizer=tokenizer,
            ignore_eos=ignore_eos,
            n_logprobs=None if logprobs is None else whole("logprobs", logprobs, 0, MOST),
            prompt_cache=None
            if prompt_cache is None
            else checked_path("prompt_cache", prompt_cache),
            exact=prompt.exact and not self._cache_reuse,
            constraint=prompt.constraint or constraint_from(tokenizer, json_schema, regex, grammar),
            spelt=prompt.spelt,
            # Asking the same again needs the last token's logits, so it goes back to before that.
            checkpoints={*prompt.checkpoints, len(tokens) - 1},
            logits_processor=logits_processor,
        )
        completion = Completion(job, self._step)
        with self._lock:
            self._waiting.append(job)
        return completion

    def _step(self, wanted: Job) -> None:
        """Take one step for all running jobs, because somebody is reading this one."""
        # Stopped halfway, a slot might not know what its sequence holds. The forward pass, which
        # takes nearly all of the time, lets signals through again.
        with self._lock, uninterrupted():
            self._admit(wanted)
            self._advance()
            notices, self._notices[:] = list(self._notices), []
        for notice in notices:
            notice()

    def _advance(self) -> None:
        for job, slot in self._running.items():
            with _failing_alone(job):
                self._make_room(job, slot)
                self._save_prompt(job, slot)
        active = {job: slot for job, slot in self._running.items() if not job.finish_reason}
        if self._draft and len(active) == 1:
            ((job, slot),) = active.items()
            with _failing_alone(job):
                if speculate(job, slot, self._draft, self._idle):
                    return
        try:
            self._decode(active)
        except CacheFull as error:
            self._relieve(list(active), error)

    def _decode(self, active: dict[Job, Slot]) -> None:
        room, shares = min(self.ctx.n_batch, max(self.ctx.n_ubatch, len(active))), []
        # Those with least to do go first, so that a long prompt stalls nobody's answer.
        for job, slot in sorted(active.items(), key=lambda p: len(p[0].tokens) - len(p[1].tokens)):
            start, pause = len(slot.tokens), slot.next_pause(() if job.output else job.checkpoints)
            end = min(len(job.tokens), start + room, pause)
            if job.prompt_cache:
                end = min(end, len(job.tokens) - 1)
            if end > start and not job.finish_reason:
                shares.append((slot, job, job.tokens[start:end], end == pause))
                room -= end - start

        shares.sort(key=lambda share: share[0].seq)  # streams share a pass only if in order
        batch = Batch()
        for slot, job, tokens, _ in shares:
            is_all = len(slot.tokens) + len(tokens) == len(job.tokens)
            batch.add(tokens, slot.position(len(slot.tokens)), slot.seq, is_all and "last")
        logits = iter(self.ctx.decode(batch) if shares else ())

        for slot, job, tokens, pauses in shares:
            slot.tokens += tokens
            if pauses:
                slot.pause()
            if not job.output:
                job.n_decoded += len(tokens)
                if self._on_progress:
                    progress = self._on_progress, job, len(slot.tokens), len(job.tokens)
                    self._notices.append(partial(_report, *progress))
            if len(slot.tokens) == len(job.tokens):
                with _failing_alone(job):
                    job.take(next(logits))

    # --- Joining and leaving

    def _admit(self, wanted: Job) -> None:
        for job in [job for job in self._running if job.finish_reason]:
            self._idle.append(self._running.pop(job))  # its tokens stay, for the next to reuse
            self._crowded = False
        # A completion that is open but unread must not keep the one being read waiting.
        for job in sorted(self._waiting, key=lambda job: job is not wanted):
            if job.finish_reason:
                self._waiting.remove(job)
            elif self._idle and not self._crowded and not self._is_on_its_way(job):
                self._waiting.remove(job)
                with _failing_alone(job):
                    self._start(job)

    def _is_on_its_way(self, job: Job) -> bool:
        """Whether a running job is about to decode the start of this one's prompt."""
        return not self._extends and any(
            not other.output and common_prefix(other.tokens, job.tokens[:-1]) > len(slot.tokens)
            for other, slot in self._running.items()
        )

    def _start(self, job: Job) -> None:
        """Give the job a sequence that holds as much of its prompt as can be had."""
        wanted = job.tokens[:-1]  # a cache has no logits, so the last token is always decoded

        def n_matching(slot: Slot) -> int:
            return slot.n_matching(wanted, job.exact)

        # Rather than cut short what may be another conversation, copy from it.
        slot = max(self._idle, key=lambda s: n_matching(s) * (2 * n_matching(s) > len(s.tokens)))
        if self._cache_reuse:
            slot = max(self._idle, key=n_matching)
        self._idle.remove(slot)
        self._running[job] = slot
        if job.n_reused is None:
            job.times[0] = time.perf_counter()

        if job.prompt_cache and job.prompt_cache.is_file() and job.prompt_cache.stat().st_size:
            slot.load(job.prompt_cache)
            if n_matching(slot) == len(wanted):
                job.prompt_cache = None  # there is nothing to add to it
        source = max(self._slots, key=n_matching)
        if n_matching(source) > n_matching(slot) and not self._extends:
            slot.copy(source)
        if self._cache_reuse:
            slot.reuse_chunks(wanted, self._cache_reuse)
        slot.rewind(n_matching(slot))
        if job.n_reused is None:
            job.n_reused = len(slot.tokens)

    def _save_prompt(self, job: Job, slot: Slot) -> None:
        if job.prompt_cache and len(slot.tokens) == len(job.tokens) - 1:
            path, job.prompt_cache = job.prompt_cache, None
            if slot.moved_from >= len(slot.tokens):  # a file must give what a decode would
                slot.save(path, job.tokens)

    # --- When there is no room

    def _make_room(self, job: Job, slot: Slot) -> None:
        """Forget the older half of what follows the first `keep` tokens."""
        if (excess := len(job.tokens) - slot.capacity) <= 0:
            return
        if not self._shifts:
            raise CacheFull(f"the context of {slot.capacity} tokens is full: raise n_ctx (-c)")
        if job.keep >= slot.capacity:
            raise CacheFull(
                f"the {job.keep} kept tokens fill the context: keep fewer, or raise n_ctx (-c)"
            )
        n_past = len(job.tokens) - 1 if job.output else len(slot.tokens)
        n = max(excess, (n_past - job.keep + 1) // 2)
        slot.drop(job.keep, n)
        del job.tokens[job.keep : job.keep + n]
        job.n_dropped += n
        job.checkpoints = {at if at <= job.keep else max(at - n, 0) for at in job.checkpoints}

    def _relieve(self, jobs: list[Job], error: CacheFull) -> None:
        """A unified cache has run out of cells. Idle sequences go first, then the newest job.

        That job waits and is computed again, which changes none of its bits.
        """
        if stale := next((slot for slot in self._idle if slot.tokens), None):
            stale.rewind(0)
        elif len(jobs) > 1:
            self._idle.append(slot := self._running.pop(jobs[-1]))
            slot.rewind(0)
            self._waiting.insert(0, jobs[-1])
            self._crowded = True
        elif len(self._running) == 1:
            jobs[0].finish("error", error)


def _report(on_progress: Callable[[int, int], None], job: Job, done: int, total: int) -> None:
    try:
        on_progress(done, total)
    except Exception as error:  # it goes to whoever reads this job, even if that has just ended
        job.finish_reason, job.error = "error", error


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """Keep an error for whoever reads this job, so that the others go on."""
    try:
        yield
    except Error as error:
        job.finish("error", error)
