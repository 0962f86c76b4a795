"""One of the library's contexts."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from refengine.kernels.jit import Floats
from refengine.oracle.formats.protocol import EngineError, Unsupported
from refengine.oracle.formats.scenario import Options

from .binding import Binding
from .launch import Launch

# A token's id, its position, its sequences, and whether its logits are wanted.
Entry = tuple[int, int, Sequence[int], bool]

_PARTIAL = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Weights:
    """A loaded model, which can serve one context after another."""

    def __init__(self, binding: Binding, path: Path, launch: Launch) -> None:
        self.c, params = binding.c, binding.c.llama_model_default_params()
        if not binding.has("llama_get_memory"):
            raise Unsupported("this build is older than the llama_memory_* calls")
        if launch.n_gpu_layers is not None:
            params.n_gpu_layers = launch.n_gpu_layers
        if launch.devices is not None:  # the list is of devices to offload to, so not the CPU
            chosen = [binding.devices()[name] for name in launch.devices if name != "CPU"]
            self._devices = binding.ffi.new("ggml_backend_dev_t[]", [*chosen, binding.ffi.NULL])
            params.devices = self._devices
        binding.errors.clear()
        self.model = self.c.llama_model_load_from_file(os.fsencode(path), params)
        if not self.model:
            raise _refusal(binding, "the model")

    def close(self) -> None:
        self.c.llama_model_free(self.model)


def _refusal(binding: Binding, what: str) -> Exception:
    said = "; ".join(binding.errors)
    if "unknown model architecture" in said:
        return Unsupported("this architecture")
    return EngineError(f"the library refused {what}: {said}")


class Session:
    def __init__(
        self,
        binding: Binding,
        model: Path | Weights,
        options: Options,
        n_threads: int,
        watcher: Any = None,
    ) -> None:
        self.binding, self.c, self.ffi = binding, binding.c, binding.ffi
        with ExitStack() as cleanup:
            if not isinstance(model, Weights):
                model = Weights(binding, model, Launch())
                cleanup.callback(model.close)
            self.model, params = model.model, self._params(options, n_threads)
            if self.c.llama_model_has_encoder(self.model):
                raise Unsupported("a model with an encoder")
            if watcher:
                self._callback = self.ffi.callback("ggml_backend_sched_eval_callback", watcher)
                params.cb_eval = self._callback
            binding.errors.clear()
            self.ctx = self.c.llama_init_from_model(self.model, params)
            if not self.ctx:
                raise _refusal(binding, "the context's options")
            cleanup.callback(self.c.llama_free, self.ctx)
            if not self.c.llama_get_memory(self.ctx):
                raise Unsupported("a model that keeps no cache")
            self._cleanup = cleanup.pop_all()
        self.memory = self.c.llama_get_memory(self.ctx)
        self.n_vocab = self.c.llama_vocab_n_tokens(self.c.llama_model_get_vocab(self.model))

    def _params(self, options: Options, n_threads: int) -> Any:
        params = self.c.llama_context_default_params()
        for name in "n_ctx", "n_batch", "n_ubatch", "n_seq_max", "swa_full":
            setattr(params, name, getattr(options, name))
        if hasattr(params, "kv_unified"):
            params.kv_unified = options.kv_unified
        elif options.n_seq_max > 1 and not options.kv_unified:
            raise Unsupported("a stream for each sequence")
        if hasattr(params, "n_rs_seq"):
            params.n_rs_seq = options.n_rs_seq
        elif options.n_rs_seq:
            raise Unsupported("rollback of recurrent state")
        if hasattr(params, "flash_attn_type"):
            setting = "ENABLED" if options.flash_attn else "DISABLED"
            params.flash_attn_type = getattr(self.c, f"LLAMA_FLASH_ATTN_TYPE_{setting}")
        else:
            params.flash_attn = options.flash_attn
        params.type_k = getattr(self.c, f"GGML_TYPE_{options.type_k.upper()}")
        params.type_v = getattr(self.c, f"GGML_TYPE_{options.type_v.upper()}")
        params.n_threads = params.n_threads_batch = n_threads
        return params

    def close(self) -> None:
        self._cleanup.close()

    def call(self, operation: str, *arguments: int) -> Any:
        """One of the `llama_memory_*` functions."""
        return getattr(self.c, f"llama_memory_{operation}")(self.memory, *arguments)

    def decode(self, entries: Sequence[Entry]) -> tuple[int, Floats]:
        """The return code, and the logits if it is 0."""
        most_seqs = max((len(seqs) for _, _, seqs, _ in entries), default=1)
        batch = self.c.llama_batch_init(len(entries) + 1, 0, most_seqs)
        batch.n_tokens = len(entries)
        for i, (token, pos, seqs, wanted) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = token, pos, wanted
            batch.n_seq_id[i], batch.seq_id[i][0 : len(seqs)] = len(seqs), seqs
        code = self.c.llama_decode(self.ctx, batch)
        self.c.llama_batch_free(batch)
        wanted_rows = [i for i, entry in enumerate(entries) if entry[3] and code == 0]
        logits = np.empty((len(wanted_rows), self.n_vocab), np.float32)
        for row, i in zip(logits, wanted_rows, strict=True):
            self.ffi.memmove(row, self.c.llama_get_logits_ith(self.ctx, i), row.nbytes)
        return code, logits

    def save(self, seq: int | None = None, partial: bool = False) -> bytes:
        name, extra = self._state_calls(seq, partial)
        buffer = bytearray(getattr(self.c, name % "get_size")(self.ctx, *extra))
        target = self.ffi.from_buffer("uint8_t[]", buffer)
        n_written = getattr(self.c, name % "get_data")(self.ctx, target, len(buffer), *extra)
        return bytes(buffer[:n_written])

    def load(self, state: bytes, seq: int | None = None, partial: bool = False) -> bool:
        name, extra = self._state_calls(seq, partial)
        return bool(getattr(self.c, name % "set_data")(self.ctx, state, len(state), *extra))

    def _state_calls(self, seq: int | None, partial: bool) -> tuple[str, tuple[int, ...]]:
        if not partial:
            return ("llama_state_%s", ()) if seq is None else ("llama_state_seq_%s", (seq,))
        if not self.binding.has("llama_state_seq_get_data_ext"):
            raise Unsupported("partial states")
        return "llama_state_seq_%s_ext", (-1 if seq is None else seq, _PARTIAL)
