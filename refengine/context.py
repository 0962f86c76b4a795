"""A model, a memory and threads. Decoding is: batch -> plan -> forward -> commit -> logits."""

import threading
from collections.abc import Iterable
from numbers import Integral

import numpy as np

from .errors import InvalidArgument, InvalidBatch
from .kernels.api import kernel_set
from .kernels.formats import FORMATS, Format
from .kernels.jit import Floats, Ints
from .memory.attention_cache import AttentionCache
from .memory.batch import Batch, Outputs, checked_tokens
from .memory.memory import Memory, Plan, Step
from .memory.storage import LayerStorage, Placement
from .models.model import Model
from .quirks import parse_quirks

CACHE_TYPES = tuple(name for name in FORMATS if name != "q8_1")
MAX_CELLS = 2**24
MAX_SEQUENCES = 256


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
        n_ctx = _option("n_ctx", n_ctx, 0, MAX_CELLS) or min(model.n_ctx_train, MAX_CELLS)
        format_k, format_v = _cache_type("type_k", type_k), _cache_type("type_v", type_v)
        if format_v.quantized and not flash_attn:
            raise InvalidArgument(
                "a quantized type_v needs flash_attn: blocks cannot be transposed"
            )

        self.model = model
        self.n_seq_max = _option("n_seq_max", n_seq_max, 1, MAX_SEQUENCES)
        self.n_batch = _option("n_batch", n_batch, 1, MAX_CELLS)
        n_ubatch = _option("n_ubatch", n_ubatch, 0, MAX_CELLS) or self.n_batch
        self.n_ubatch = min(n_ubatch, self.n_batch, n_ctx)
        n_streams = 1 if kv_unified else self.n_seq_max
        self.n_ctx_seq = _padded(_padded(n_ctx) // n_streams)  # the cells one sequence can use
        self.n_ctx = self.n_ctx_seq * n_streams

        self._kernels = kernel_set(kernels, n_threads)
        self._lock = threading.Lock()
        try:
            layers = {
                layer: LayerStorage(shape, self.n_ctx, format_k, format_v, self._kernels)
                for layer, shape in enumerate(model._network.cache_shapes)
            }
            cache = AttentionCache(n_streams, self.n_ctx_seq, layers, parse_quirks(quirks))
        except MemoryError:
            raise InvalidArgument(f"not enough memory for n_ctx={self.n_ctx}") from None
        self.memory = Memory({"base": cache}, self.n_seq_max, kv_unified)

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

    def _decode(self, batch: Batch) -> tuple[Floats, Plan]:
        if len(batch) > self.n_batch:
            raise InvalidBatch(
                f"{len(batch)} tokens exceed n_batch={self.n_batch}: split them, or raise it"
            )
        memory, network, ops = self.memory, self.model._network, self._kernels
        with self._lock:  # two callers in one pool of threads would corrupt memory
            tokens = checked_tokens(batch, self.model.n_vocab, self.n_seq_max, memory._pos_range)
            plan = memory._plan(tokens, self.n_ubatch)
            memory._catch_up()

            n_outputs = sum(token.output is not None for token in tokens)
            logits = np.empty((n_outputs, self.model.n_vocab), np.float32)
            for index, ubatch in enumerate(plan.ubatches):
                ids = np.array([token.id for token in ubatch], np.int32)
                positions = np.array([token.pos for token in ubatch], np.int32)
                x = ops.run(self._forward, ids, positions, plan.placements(index))
                wanted = {
                    i: token.output for i, token in enumerate(ubatch) if token.output is not None
                }
                if wanted:
                    logits[list(wanted.values())] = network.logits(ops, x[list(wanted)])

            memory._commit(plan)
        return logits, plan

    def _forward(self, ids: Ints, positions: Ints, placements: tuple[Placement, ...]) -> Floats:
        cache = Step(self.memory, placements)
        return self.model._network.forward(self._kernels, ids, positions, cache)


def _padded(n_cells: int) -> int:
    return n_cells + -n_cells % 256


def _option(name: str, value: int, low: int, high: int) -> int:
    if not isinstance(value, Integral) or not low <= value <= high:
        raise InvalidArgument(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return int(value)


def _cache_type(option: str, name: str) -> Format:
    if not isinstance(name, str) or name.lower() not in CACHE_TYPES:
        raise InvalidArgument(f"{option} must be one of {', '.join(CACHE_TYPES)}, not {name!r}")
    return FORMATS[name.lower()]
