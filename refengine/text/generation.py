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
from .constraints.constraint import constraint_from
from .disk_cache import DiskCache
from .drafts import Draft, Path
from .prompt_cache import save_prompt
from .reuse import Slots
from .sampling import MOST, Sampler, sampler_for
from .scheduling import Share, shares_of
from .slot import Slot, common_prefix
from .speculation import check_draft, drafts_beside, speculate
from .streaming import TextStream

MAKE_ROOM = "raise n_ctx (-c), or let old tokens be dropped with context_shift (--context-shift)"


class Generator:
    """Generates text with a context, which it clears and then treats as its own.

    Completions that are open at once share each batch, up to the context's `n_seq_max`.

    context_shift: when the context fills, drop the older half and go on. Otherwise, CacheFull.
        It is off unless it or `keep` is given.
    keep: tokens of a prompt that survive a shift; -1 for all. The first always does.
    cache_reuse: beyond the common prefix, reuse runs of at least this many tokens by shifting.
    n_checkpoints: states kept for each sequence, if its memory cannot be rewound.
    draft: a `Lookup`, `DraftModel` or `Lookahead`. When several completions run at once in a
        unified cache, a `Lookup` drafts for all of them and a `DraftModel` for one.
    self_extend: (factor, width), llama.cpp's `--grp-attn-n` and `--grp-attn-w`.
    on_progress: called with the tokens done and the total, as a prompt is decoded. If it raises,
        that completion fails with its exception, and the others go on.
    max_length: the most tokens in a prompt and its answer together. A prompt that leaves no room
        is refused, and an answer ends there with the reason "length".
    cache_dir: a folder in which to keep conversations that leave memory, also for later runs.
    cache_dir_bytes: its size limit. The conversations that have gone unused the longest go first.
    """

    def __init__(
        self,
        ctx: Context,
        *,
        keep: int | None = None,
        context_shift: bool | None = None,
        cache_reuse: int = 0,
        n_checkpoints: int = 8,
        draft: Draft | None = None,
        self_extend: tuple[int, int] | None = None,
        on_progress: Callable[[int, int], None] | None = None,
        max_length: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int = 2**33,
    ) -> None:
        if not isinstance(ctx, Context):
            raise InvalidArgument(f"a generator needs a Context, not {ctx!r}")
        self.ctx, self._on_progress = ctx, on_progress
        self._keep = 0 if keep is None else whole("keep", keep, -1, MOST)
        context_shift = keep is not None if context_shift is None else context_shift
        self._cache_reuse = whole("cache_reuse", cache_reuse, 0, MOST)
        self._extends, self._shifts = bool(self_extend), context_shift
        self._max_length = None if max_length is None else whole("max_length", max_length, 1, MOST)
        if self_extend and (context_shift or draft or cache_reuse or cache_dir):
            raise InvalidArgument(
                "self-extend cannot be combined with a shift, a draft, cache_reuse or cache_dir"
            )
        if draft is not None and not isinstance(draft, Draft):
            raise InvalidArgument(f"draft must be a Lookup, DraftModel or Lookahead, not {draft!r}")
        if on_progress is not None and not callable(on_progress):
            raise InvalidArgument(f"on_progress must be a function, not {on_progress!r}")
        if self_extend and not (isinstance(self_extend, Sequence) and len(self_extend) == 2):
            raise InvalidArgument(f"self_extend must be (factor, width), not {self_extend!r}")
        self._draft = _usable(draft, ctx) if draft else None

        n_checkpoints = whole("n_checkpoints", n_checkpoints, 0, MOST)
        # The caller's own code can raise, and so can a warning. Both wait for the end of a step.
        self._notices: list[Callable[[], None]] = []
        notify = self._notices.append
        warn_once = cache(lambda message: notify(partial(warnings.warn, message, stacklevel=2)))
        disk = None
        if cache_dir is not None:
            limit = whole("cache_dir_bytes", cache_dir_bytes, 0, MOST)
            disk = DiskCache(ctx, checked_path("cache_dir", cache_dir), limit, warn_once)
        self._reuse = Slots(ctx, n_checkpoints, self._cache_reuse, self_extend, disk, warn_once)
        self._slots = self._reuse.all
        self._waiting: list[Job] = []
        self._running: dict[Job, Slot] = {}  # the oldest first
        self._crowded = False  # nobody joins until somebody leaves
        self._n_batches = self._n_shares = 0  # so far; a share is one job's part of a batch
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
        prompt_logprobs: int | None = None,
        cache_prompt: bool = True,
        **sampling: Any,
    ) -> Completion:
        """Continue a text, or a list of token ids.

        n_predict: the most tokens to write; -1 for no limit, and -2 until the context is full.
        stop: strings that end the text, and are left out of it.
        logprobs: record each token's log-probability, and this many of the likeliest.
        parse_special: read <|im_end|> and the like in the prompt as special tokens.
        prompt_cache: a session file to save the prompt's state in. Its state is reused if the same
            model and settings computed it.
        json_schema, regex, grammar: what the text must fit; a grammar is in llama.cpp's GBNF.
        logits_processor: a function from the tokens so far and the logits to other logits, in
            which -inf forbids a token. It comes before sampling, and must not use this generator.
        prompt_logprobs: like `logprobs`, for the prompt. All of it is then decoded, cached or not.
        cache_prompt: reuse tokens that are cached. It changes only the time taken.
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
        options |= {"logits_processor": logits_processor, "prompt_logprobs": prompt_logprobs}
        options |= {"prompt_cache": prompt_cache, "cache_prompt": cache_prompt}
        keep = len(tokens) if self._keep < 0 else self._keep
        job = self._job_for(Prompt(tokens, keep), n_predict, **options)
        completion = Completion(job, self._step)
        self._enqueue(job)
        return completion

    def save_conversations(self) -> None:
        """Write what is still in memory to `cache_dir`. Call it before the program ends."""
        with self._working():
            self._reuse.save_all()

    def _job_for(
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
        prompt_logprobs: int | None = None,
        cache_prompt: bool = True,
        **sampling: Any,
    ) -> Job:
        model, known = self.ctx.model, [each.name for each in fields(Sampler)]
        if not (tokens := prompt.tokens):
            raise InvalidArgument("the prompt is empty, and this model has no token to begin with")
        for id in min(tokens), max(tokens):
            whole("a token id", id, 0, model.n_vocab - 1)
        for name in sampling.keys() - known:
            raise InvalidArgument(f"there is no option {name!r}; sampling has {', '.join(known)}")
        sampler = sampler_for(model.metadata, sampling)
        whole("a token id in logit_bias", max(sampler.logit_bias, default=0), 0, model.n_vocab - 1)
        if prompt_cache is not None and self._extends:
            raise InvalidArgument("a prompt cache cannot hold self-extend's positions")
        with suppress(TypeError, ValueError, OverflowError):  # `whole` names what this cannot read
            logprobs = int(logprobs)  # type: ignore[arg-type]
        if logits_processor is not None and not callable(logits_processor):
            raise InvalidArgument(f"logits_processor must be a function, not {logits_processor!r}")
        if prompt_logprobs is not None:
            prompt_logprobs = whole("prompt_logprobs", prompt_logprobs, 0, MOST)
        tokenizer = model.tokenizer if model._has_vocabulary else None
        return Job(
            tokens,
            # Models park spare attention on the first token, and babble without it.
            keep=max(1, min(prompt.keep, len(tokens))),
            n_predict=self._most_to_write(whole("n_predict", n_predict, -2, MOST), len(tokens)),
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
            pinned=prompt.pinned,
            latest=prompt.latest,
            warns_of_shifts=prompt.warns_of_shifts,
            logits_processor=logits_processor,
            n_prompt_logprobs=prompt_logprobs,
            reuses=bool(cache_prompt),
        )

    def _enqueue(self, job: Job) -> None:
        self._waiting.append(job)  # without the lock, which another thread may hold for a long step

    @property
    def _is_busy(self) -> bool:
        return bool(self._running or self._waiting)

    def _most_to_write(self, n_predict: int, n_prompt: int) -> int:
        if n_predict == -2:
            n_predict = max(self._slots[0].capacity - n_prompt, 0)
        if self._max_length is None:
            return n_predict
        if (room := self._max_length - n_prompt) < (n_predict != 0):
            raise CacheFull(
                f"the prompt has {n_prompt} tokens, and with its answer may have {self._max_length}"
            )
        return room if n_predict < 0 else min(n_predict, room)

    def _step(self, wanted: Job | None = None) -> None:
        """Take one step for all running jobs. `wanted` is one that somebody is waiting for."""
        with self._working():
            self._admit(wanted)
            self._advance()

    @contextmanager
    def _working(self) -> Iterator[None]:
        # Stopped halfway, a slot might not know what its sequence holds. The forward pass, which
        # takes nearly all of the time, lets signals through again.
        with self._lock, uninterrupted():
            yield
            notices, self._notices[:] = list(self._notices), []
        for notice in notices:
            notice()

    def _advance(self) -> None:
        for job, slot in self._running.items():
            with _failing_alone(job):
                self._make_room(job, slot)
                slot.suit(len(job.tokens))
                self._save_prompt(job, slot)
        active = {job: slot for job, slot in self._running.items() if not job.finish_reason}
        if self._draft and len(active) == 1:
            ((job, slot),) = active.items()
            with _failing_alone(job):
                if speculate(job, slot, self._draft, self._reuse.idle):
                    return
        try:
            self._decode(active)
        except CacheFull as error:
            self._relieve(list(active), error)

    def _decode(self, active: dict[Job, Slot]) -> None:
        if not (shares := shares_of(active, self.ctx)):
            return
        drafts = drafts_beside(shares, self._draft) if self._draft and len(active) > 1 else {}
        try:
            logits = self.ctx.decode(_batch_of(shares, drafts))
        except CacheFull:
            if not drafts:
                raise
            drafts, logits = {}, self.ctx.decode(_batch_of(shares, {}))
        self._n_batches, self._n_shares = self._n_batches + 1, self._n_shares + len(shares)

        for job, slot, tokens, outputs, pauses in shares:
            if draft := drafts.get(job):
                rows, logits = logits[: 1 + len(draft)], logits[1 + len(draft) :]
                with _failing_alone(job):
                    check_draft(job, slot, draft, rows)
                continue
            n_rows = {"none": 0, "last": 1, "all": len(tokens)}[outputs]
            rows, logits = logits[:n_rows], logits[n_rows:]
            slot.tokens += tokens
            if pauses:
                slot.pause()
            if not job.output:
                job.n_decoded += len(tokens)
                if self._on_progress:
                    progress = self._on_progress, job, len(slot.tokens), len(job.tokens)
                    self._notices.append(partial(_report, *progress))
            with _failing_alone(job):
                if job.is_scoring:
                    job.score(len(slot.tokens) - len(tokens), rows)
                if len(slot.tokens) == len(job.tokens):
                    job.take(rows[-1])

    # --- Joining and leaving

    def _admit(self, wanted: Job | None) -> None:
        for job in [job for job in self._running if job.finish_reason]:
            self._reuse.release(self._running.pop(job))
            self._crowded = False
        # A completion that is open but unread must not keep the one being read waiting.
        for job in sorted(self._waiting, key=lambda job: job is not wanted):
            if job.finish_reason:
                self._waiting.remove(job)
            elif self._reuse.idle and not self._crowded and not self._is_on_its_way(job):
                self._waiting.remove(job)
                with _failing_alone(job):
                    self._start(job)

    def _is_on_its_way(self, job: Job) -> bool:
        """Whether a running job is about to decode the start of this one's prompt."""
        for other, slot in self._running.items() if self._reuse.can_share else ():
            n_shared = 0 if other.output else common_prefix(other.tokens, job.reusable())
            if n_shared > len(slot.tokens):
                other.checkpoints.add(n_shared)
                return True
        return False

    def _start(self, job: Job) -> None:
        self._running[job] = slot = self._reuse.take(job)
        if job.n_reused is None:
            job.times[0] = time.perf_counter()
        self._reuse.fill(slot, job)
        if job.n_reused is None:
            job.n_reused = len(slot.tokens)

    def _save_prompt(self, job: Job, slot: Slot) -> None:
        if job.prompt_cache and len(slot.tokens) == len(job.tokens) - 1:
            path, job.prompt_cache = job.prompt_cache, None
            if slot.is_as_decoded(len(job.tokens)):
                save_prompt(slot, path, job.tokens)

    # --- When there is no room

    def _make_room(self, job: Job, slot: Slot) -> None:
        """Forget the older half of what follows the first `keep` tokens."""
        if (excess := len(job.tokens) - slot.capacity) <= 0:
            return
        if not self._shifts:
            raise CacheFull(f"the context of {slot.capacity} tokens is full: {MAKE_ROOM}")
        if job.pinned and job.pinned.start <= job.keep:  # nothing is left between the two
            job.keep, job.pinned = max(job.keep, job.pinned.stop), range(0)
        if job.keep >= slot.capacity:
            raise CacheFull(
                f"the {job.keep} kept tokens fill the context: keep fewer, or raise n_ctx (-c)"
            )
        n_past = len(job.tokens) - 1 if job.output else len(slot.tokens)
        n = max(excess, (n_past - job.keep + 1) // 2)
        if job.latest > job.keep:
            n = min(n, job.latest - job.keep)
        if job.pinned:
            n = min(n, job.pinned.start - job.keep)
            job.pinned = range(job.pinned.start - n, job.pinned.stop - n)
        if job.warns_of_shifts and not job.n_dropped:
            message = f"the context of {slot.capacity} tokens is full, so the oldest messages are "
            message += "forgotten: raise n_ctx (-c) to keep them"
            self._notices.append(partial(warnings.warn, message, stacklevel=2))
        slot.drop(job.keep, n)
        del job.tokens[job.keep : job.keep + n]
        job.n_dropped, job.latest = job.n_dropped + n, job.latest - n
        job.checkpoints = {at if at <= job.keep else max(at - n, 0) for at in job.checkpoints}
        self._make_room(job, slot)  # pinned tokens may have stood in the way

    def _relieve(self, jobs: list[Job], error: CacheFull) -> None:
        """A unified cache has run out of cells. Idle sequences go first, then the newest job.

        That job waits and is computed again, which changes none of its bits.
        """
        if self._reuse.evict_oldest():
            return
        if len(jobs) > 1:
            self._reuse.release(slot := self._running.pop(jobs[-1]))
            self._reuse.evict(slot)
            self._waiting.insert(0, jobs[-1])
            self._crowded = True
        elif len(self._running) == 1:
            jobs[0].finish("error", error)


def _batch_of(shares: list[Share], drafts: dict[Job, Path]) -> Batch:
    batch = Batch()
    for job, slot, tokens, outputs, _ in shares:
        draft, start = drafts.get(job, ()), slot.position(len(slot.tokens))
        batch.add([*tokens, *draft], start, slot.seq, "all" if draft else outputs)
    return batch


def _usable(draft: Draft, ctx: Context) -> Draft | None:
    draft._check(ctx)
    if ctx._composite.recurrent and not ctx.n_rs_seq:
        message = "recurrent state cannot take back a wrong draft, so none is used"
        advice = "; set n_rs_seq" if ctx.model._network.rolls_back else ""
        warnings.warn(message + advice, stacklevel=3)
    elif ctx._composite.compressed:
        message = "a compressed cache cannot take back a wrong draft, so none is used"
        warnings.warn(message, stacklevel=3)
    else:
        return draft
    return None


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
