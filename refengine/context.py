"""A model, a memory and threads. Decoding is: batch -> plan -> forward -> commit -> logits."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ._defective_cache import DefectiveCache
from .errors import InvalidArgument, InvalidBatch, StateError
from .interop.transformers_cache import past_key_values
from .kernels.api import kernel_set
from .kernels.jit import Floats, Ints
from .memory.attention_cache import AttentionCache
from .memory.batch import Batch, Outputs, checked_tokens
from .memory.layout import RecurrentShape
from .memory.memory import Leaf, Memory, Plan
from .memory.recurrent_cache import RecurrentCache
from .models.model import Model
from .models.step import Observer, Step
from .options import checked_settings
from .state import transfer
from .state.format import Reader, Saved, encode
from .system.files import atomic_write, read_mapped


class Context:
    """The options are those of llama.h's `llama_context_params`. Use it from one thread at a time.

    n_ctx: cells in the cache, rounded up to a multiple of 256 for each stream; 0 for the length
        the model was trained on.
    n_batch: the most tokens in one `decode`.
    n_ubatch: the most tokens that pass through the model at once.
    n_seq_max: sequence ids run from 0 to one less than this.
    kv_unified: whether sequences share one stream of cells, or each have n_ctx / n_seq_max.
    swa_full: whether layers with a sliding window get a full-size cache.
    type_k, type_v: how keys and values are stored.
    flash_attn: upstream stores V transposed without it. Our attention is the same either way.
    kernels: "fast", or "spec" for the plain definitions. The logits are the same.
    quirks: names of upstream's defects to reproduce, or "upstream" for all of them.
    """

    def __init__(
        self,
        model: Model,
        n_ctx: int = 512,
        n_batch: int = 2048,
        n_ubatch: int = 512,
        n_seq_max: int = 1,
        kv_unified: bool = False,
        swa_full: bool = True,
        type_k: str = "f16",
        type_v: str = "f16",
        flash_attn: bool = True,
        n_threads: int | None = None,
        kernels: str = "fast",
        quirks: str | Iterable[str] = (),
    ) -> None:
        if not isinstance(model, Model):
            raise InvalidArgument(f"a context needs a Model, from Model.load, not {model!r}")
        sizes = n_ctx, n_batch, n_ubatch, n_seq_max, kv_unified, swa_full
        settings = checked_settings(model.n_ctx_train, *sizes, type_k, type_v, flash_attn, quirks)
        self.model, self.n_batch, self.n_ubatch = model, int(n_batch), settings.n_ubatch
        self.n_seq_max = settings.n_seq_max
        self.n_ctx_seq = settings.n_ctx_seq  # the cells that one sequence can use
        self.n_ctx = settings.n_ctx_seq * settings.n_streams

        self._kernels = kernel_set(kernels, n_threads)
        self._lock = threading.Lock()
        leaves: dict[str, Leaf] = {}
        for name, shape in model._network.layout.items():
            n_bytes = shape.n_bytes(settings)
            try:
                if isinstance(shape, RecurrentShape):
                    leaves[name] = RecurrentCache(shape, settings)
                else:
                    cache = DefectiveCache if settings.quirks else AttentionCache
                    leaves[name] = cache(shape, settings, self._kernels)
            except MemoryError:
                raise InvalidArgument(f"not enough memory for a cache of {n_bytes} bytes") from None
        self.memory = Memory(leaves, settings, model._spell)

    def decode(
        self,
        tokens: Batch | int | Iterable[int],
        pos: int | Iterable[int] | None = None,
        seq: int | Iterable[int] = 0,
        logits: Outputs = "last",
    ) -> Floats:
        """Add tokens to the memory and return logits [n_outputs, n_vocab], in the batch's order.

        The arguments are those of `Batch.add`. If this raises, nothing has changed.
        """
        if not isinstance(tokens, Batch):
            tokens = Batch().add(tokens, pos, seq, logits)
        elif pos is not None or (seq, logits) != (0, "last"):
            raise InvalidBatch("a Batch carries its own pos, seq and logits")
        return self._decode(tokens)[0]

    def _decode(self, batch: Batch, observer: Observer | None = None) -> tuple[Floats, Plan]:
        if len(batch) > self.n_batch:
            raise InvalidBatch(
                f"{len(batch)} tokens exceed n_batch={self.n_batch}: split them, or raise it"
            )
        memory = self.memory
        with self._lock:  # two callers in one pool of threads would corrupt memory
            for seq in batch._seqs() & set(range(self.n_seq_max)):
                memory._check_nothing_lost(seq)
            tokens = checked_tokens(batch, self.model.n_vocab, self.n_seq_max, memory._pos_range)
            if memory._settings.quirks:
                memory._catch_up()  # upstream does, even if the batch then finds no room
            plan = memory._plan(tokens)

            n_outputs = sum(token.output is not None for token in tokens)
            logits = np.empty((n_outputs, self.model.n_vocab), np.float32)
            with memory._carrying_out(plan):
                for index in range(len(plan.ubatches)):
                    self._run(plan, index, logits, observer)
        return logits, plan

    def _run(self, plan: Plan, index: int, logits: Floats, observer: Observer | None) -> None:
        ubatch, ops = plan.ubatches[index], self._kernels
        ids = np.array([token.id for token in ubatch], np.int32)
        inputs = ids, np.array([token.pos for token in ubatch], np.int32), plan.placements(index)
        x = self._forward(*inputs, observer) if observer else ops.run(self._forward, *inputs)
        wanted = {i: token.output for i, token in enumerate(ubatch) if token.output is not None}
        if wanted:
            logits[list(wanted.values())] = self.model._network.logits(ops, x[list(wanted)])

    def _forward(
        self,
        ids: Ints,
        positions: Ints,
        placements: tuple[Any, ...],
        observer: Observer | None = None,
    ) -> Floats:
        step = Step(self._kernels, self.memory, ids, positions, placements, observer)
        return self.model._network.forward(self._kernels, step)

    def past_key_values(self, seq: int = 0) -> list[tuple[Floats, Floats]]:
        """Each layer's keys and values in transformers' shape, [1, n_head_kv, n_tokens, head_dim],
        and with its pairing for RoPE.
        """
        return past_key_values(self.memory, self.model.architecture, seq)

    # --- Saved state, in upstream's bytes

    def save_state(self, seq: int | None = None, partial: bool = False) -> bytes:
        """One sequence, or with None the whole context. Saving changes nothing.

        partial: only the sliding-window and recurrent leaves, which cannot be rewound.
        """
        return b"".join(self._encoded(seq, partial, tokens=None))

    def load_state(self, state: bytes, seq: int | None = None, partial: bool = False) -> None:
        """Replace a sequence, or the whole context. If this raises, nothing has changed.

        seq: where a saved sequence goes; by default, where it came from.
        partial: whether it was saved so. The bytes do not say.
        """
        if not isinstance(state, bytes | bytearray | memoryview):
            raise StateError(f"a state is bytes, not {type(state).__name__}; see load_state_file")
        self._load(state, seq, partial)

    def save_state_file(
        self, path: str | os.PathLike[str], tokens: Iterable[int] = (), seq: int | None = None
    ) -> None:
        """Write a session file, with the tokens that the state was made from."""
        ids = Batch().add(tokens)._runs[0].ids
        if not all(0 <= id < self.model.n_vocab for id in ids):
            raise InvalidArgument(f"token ids must be from 0 to {self.model.n_vocab - 1}")
        try:
            with atomic_write(Path(path)) as temporary, temporary.open("wb") as file:
                file.writelines(self._encoded(seq, False, ids))
        except OSError as error:
            raise StateError(f"{path}: {error.strerror}") from None

    def load_state_file(self, path: str | os.PathLike[str], seq: int | None = None) -> list[int]:
        """Return the file's tokens. The file of one sequence goes to `seq`, or to 0."""
        try:
            return self._load(read_mapped(Path(path)), seq, False).tokens or []
        except (OSError, StateError) as error:
            raise StateError(f"{path}: {getattr(error, 'strerror', None) or error}") from None

    def _encoded(self, seq: int | None, partial: bool, tokens: list[int] | None) -> Iterable[bytes]:
        seq = None if seq is None or seq == -1 else self.memory._seq(seq)
        with self._lock:
            leaves = transfer.save(self.memory, seq, partial)
        architecture = self.model.architecture if seq is None and not partial else None
        saved = Saved(architecture, -1 if seq is None else seq, tokens, leaves)
        return encode(saved, self.memory._layout)

    def _load(self, state: Any, seq: int | None, partial: bool) -> Saved:
        seq = None if seq is None or seq == -1 else self.memory._seq(seq)
        with self._lock:
            return transfer.load(self.memory, Reader(state), self.model.architecture, seq, partial)
