"""One of upstream's contexts."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from refengine.kernels.formats import format_named
from refengine.kernels.jit import Floats

from ..scenario import Options
from .child import UpstreamError
from .library import logged_errors, refusal

# A token's id, its position, its sequences, and whether its logits are wanted.
Entry = tuple[int, int, Sequence[int], bool]


class Session:
    def __init__(self, model: Path, options: Options, n_threads: int, watcher: Any = None) -> None:
        logged_errors.clear()
        self.model = llama.llama_model_load_from_file(
            os.fsencode(model), llama.llama_model_default_params()
        )
        if not self.model:
            raise refusal("the model")
        params = llama.llama_context_default_params()
        for name in "n_ctx", "n_batch", "n_ubatch", "n_seq_max", "kv_unified", "swa_full":
            setattr(params, name, getattr(options, name))
        params.type_k = format_named(options.type_k).kind
        params.type_v = format_named(options.type_v).kind
        params.flash_attn_type = int(options.flash_attn)
        params.n_threads = params.n_threads_batch = n_threads
        if watcher:
            params.cb_eval = self._watcher = llama.ggml_backend_sched_eval_callback(watcher)
        self.ctx = llama.llama_init_from_model(self.model, params)
        if not self.ctx:
            llama.llama_model_free(self.model)
            raise refusal("the context's options")
        self.memory = llama.llama_get_memory(self.ctx)
        self.n_vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))

    def close(self) -> None:
        llama.llama_free(self.ctx)
        llama.llama_model_free(self.model)

    def call(self, operation: str, *arguments: int) -> Any:
        """One of the `llama_memory_*` functions."""
        return getattr(llama, f"llama_memory_{operation}")(self.memory, *arguments)

    def decode(self, entries: Sequence[Entry]) -> tuple[int, Floats]:
        """The return code, and the logits if it is 0."""
        if len(entries) > (n_batch := llama.llama_n_batch(self.ctx)):
            raise UpstreamError(f"upstream aborts on a batch of more than {n_batch} tokens")
        most_seqs = max((len(seqs) for _, _, seqs, _ in entries), default=1)
        batch = llama.llama_batch_init(len(entries) + 1, 0, most_seqs)
        batch.n_tokens = len(entries)
        for i, (token, pos, seqs, wanted) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = token, pos, wanted
            batch.n_seq_id[i] = len(seqs)
            for j, seq in enumerate(seqs):
                batch.seq_id[i][j] = seq
        code = llama.llama_decode(self.ctx, batch)
        llama.llama_batch_free(batch)
        wanted_rows = [i for i, entry in enumerate(entries) if entry[3] and code == 0]
        logits = np.empty((len(wanted_rows), self.n_vocab), np.float32)
        for row, i in zip(logits, wanted_rows, strict=True):
            ctypes.memmove(row.ctypes.data, llama.llama_get_logits_ith(self.ctx, i), row.nbytes)
        return code, logits

    def state(self) -> bytes:
        buffer = (ctypes.c_uint8 * llama.llama_state_get_size(self.ctx))()
        n_written = llama.llama_state_get_data(self.ctx, buffer, len(buffer))
        return bytes(buffer)[:n_written]
